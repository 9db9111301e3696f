// Moves narrow elements two registers at a time: the even elements in one, the odd in the other.
//
// Two neighbours then share a lane in memory, so masks and shifts do the work of shuffles.
#pragma once

#include "csrc_cpu/lanes.h"

namespace apex_adapt::cpu {
namespace {

// The place of two registers in a run. A tail is padded with zeros.
struct Pairs {
  static constexpr int kLength = 2 * kLanes;

  int64_t start;
  int count;

  // Stored values, each in the low end of its lane.
  struct Bits {
    Words halves[2];

    APEX_INLINE Words& operator[](int half) { return halves[half]; }
    APEX_INLINE Words operator[](int half) const { return halves[half]; }
  };

  // Register number `index` of a run of `length` elements.
  struct Half {
    int length, index;

    APEX_INLINE Floats padded(Floats x) const {
      const uint32_t first = index / 2 * kLength + index % 2;
      return lane_numbers() * 2 + first < static_cast<uint32_t>(length) ? x : Floats{};
    }
  };

  // An absent array reads as zeros, and takes no store.
  APEX_INLINE Bits load(Array array) const {
    if (!array) return {};
    const int64_t size = size_of_any(array.dtype);
    if (size == 1) {
      const Words both = widen(read<Halves>(array));
      return {both & 0xff, both >> 8};
    }
    if (size == 2) {
      const Words both = read<Words>(array);
      return {both & 0xffff, both >> 16};
    }
    const InOrder all = read<InOrder>(array);
    uint32_t parted[2][kLanes];
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) parted[0][i] = all.at[2 * i], parted[1][i] = all.at[2 * i + 1];
    Bits result;
    memcpy(&result, parted, sizeof result);
    return result;
  }

  // It drops whatever a lane has above the stored bits.
  APEX_INLINE void store(Array array, Bits x) const {
    if (!array) return;
    const int64_t size = size_of_any(array.dtype);
    if (size == 1) return write(array, low_halves((x[0] & 0xff) | x[1] << 8));
    if (size == 2) return write(array, (x[0] & 0xffff) | x[1] << 16);
    uint32_t parted[2][kLanes];
    memcpy(parted, &x, sizeof x);
    InOrder all;
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) all.at[2 * i] = parted[0][i], all.at[2 * i + 1] = parted[1][i];
    write(array, all);
  }

 private:
  struct InOrder {
    uint32_t at[kLength];
  };

  template <class Registers>
  APEX_INLINE Registers read(Array array) const {
    constexpr int64_t size = sizeof(Registers) / kLength;
    Registers x{};
    memcpy(&x, static_cast<const char*>(array.data) + start * size, count * size);
    return x;
  }

  template <class Registers>
  APEX_INLINE void write(Array array, Registers x) const {
    constexpr int64_t size = sizeof(Registers) / kLength;
    memcpy(static_cast<char*>(array.data) + start * size, &x, count * size);
  }
};

APEX_INLINE Floats from_bits(Words bits, Dtype dtype) {
  if (dtype == Dtype::float16) return from_float16(low_halves(bits));
  return (Floats)(dtype == Dtype::bfloat16 ? bits << 16 : bits);
}

}  // namespace
}  // namespace apex_adapt::cpu
