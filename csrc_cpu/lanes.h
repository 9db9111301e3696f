// Walks a run of elements a register at a time, for the instruction set being compiled.
//
// Storage types are switched on at run time: the branches never change within a run, and cost
// little beside the memory traffic.
#pragma once

#include "csrc_common/table.h"
#include "csrc_cpu/simd.h"

#define LAMBDA_INLINE __attribute__((always_inline))

namespace apex_adapt::cpu {
namespace {

// The place of one register in a run. A tail is padded with zeros and takes the same maths.
struct Lanes {
  int64_t start;
  int count;

  APEX_INLINE Floats load(Array array) const {
    if (array.dtype == Dtype::float32) return read<Floats>(array.data);
    const Halves bits = read<Halves>(array.data);
    return array.dtype == Dtype::float16 ? from_float16(bits) : from_bfloat16(bits);
  }

  APEX_INLINE void store(Array array, Floats x) const {
    if (array.dtype == Dtype::float32) return write(array.data, x);
    write(array.data, array.dtype == Dtype::float16 ? to_float16(x) : to_bfloat16(x));
  }

  APEX_INLINE Floats load(const float* data) const { return read<Floats>(data); }
  APEX_INLINE Words load(const uint8_t* data) const { return widen(read<Bytes>(data)); }
  APEX_INLINE void store(float* data, Floats x) const { write(data, x); }

  // The stored bits of any dtype, in the low end of each lane. An absent array takes no store.
  APEX_INLINE Words load_bits(Array array) const {
    const int64_t size = size_of_any(array.dtype);
    if (size == 4) return read<Words>(array.data);
    return size == 2 ? widen(read<Halves>(array.data)) : widen(read<Bytes>(array.data));
  }

  APEX_INLINE void store_bits(Array array, Words x) const {
    if (!array) return;
    const int64_t size = size_of_any(array.dtype);
    if (size == 4) return write(array.data, x);
    size == 2 ? write(array.data, low_halves(x)) : write(array.data, low_bytes(x));
  }

  // It may reach past the end of the array.
  APEX_INLINE void prefetch(Array array) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(array.data);
    __builtin_prefetch(reinterpret_cast<void*>(address + start * size_of_any(array.dtype)));
  }

  // x, with `padding` in the lanes beyond a tail.
  APEX_INLINE Floats padded(Floats x, float padding = 0) const {
    for (int i = count; i < kLanes; ++i) x[i] = padding;
    return x;
  }

 private:
  template <class Register>
  APEX_INLINE Register read(const void* data) const {
    constexpr int64_t size = sizeof(Register) / kLanes;
    Register x{};
    memcpy(&x, static_cast<const char*>(data) + start * size, count * size);
    return x;
  }

  template <class Register>
  APEX_INLINE void write(void* data, Register x) const {
    constexpr int64_t size = sizeof(Register) / kLanes;
    memcpy(static_cast<char*>(data) + start * size, &x, count * size);
  }
};

template <class Body>
APEX_INLINE void sweep(int64_t length, Body body) {
  int64_t start = 0;
  for (; start + kLanes <= length; start += kLanes) body(Lanes{start, kLanes});
  if (start < length) body(Lanes{start, static_cast<int>(length - start)});
}

// For a body that may see an element twice: the last register overlaps, which beats a tail.
template <class Body>
APEX_INLINE void cover(int64_t length, Body body) {
  if (length < kLanes) return body(Lanes{0, static_cast<int>(length)});
  for (int64_t start = 0; start < length; start += kLanes) {
    body(Lanes{start + kLanes > length ? length - kLanes : start, kLanes});
  }
}

}  // namespace
}  // namespace apex_adapt::cpu
