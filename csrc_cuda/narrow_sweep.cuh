// The traversal of narrow state. A warp takes one group at a time, and each of its threads eight
// neighbouring elements, so a group's largest value is found by shuffles alone.
#pragma once

#include "csrc_common/narrow.h"
#include "csrc_cuda/reduce.cuh"
#include "csrc_cuda/rule.cuh"
#include "csrc_cuda/storage.cuh"

namespace apex_adapt::cuda {

constexpr int kEach = kGroup / kWarp;

// One thread's stored values of one column, each in the low bits of a word.
class Codes {
 public:
  __device__ __forceinline__ Codes() {}
  __device__ __forceinline__ Codes(uint64_t row_address, Dtype dtype, int64_t start)
      : size_(dtype == Dtype::none ? 0 : size_of_any(dtype)),
        address_(row_address + start * size_) {}

  __device__ __forceinline__ uint32_t& operator[](int index) { return words_[index]; }

  __device__ __forceinline__ bool is_aligned() const {
    return size_ == 0 || address_ % (size_ == 1 ? 8 : 16) == 0;
  }

  // `unpack` is a step of its own, so that a thread can start all its loads before it waits.
  __device__ __forceinline__ void load_packed() {
    if (size_ == 1) {
      const uint2 bits = at<uint2>(0);
      words_[0] = bits.x, words_[1] = bits.y;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i >= size_ / 2) continue;
      const uint4 bits = at<uint4>(i);
      uint32_t* words = words_ + 4 * i;
      words[0] = bits.x, words[1] = bits.y, words[2] = bits.z, words[3] = bits.w;
    }
  }

  __device__ __forceinline__ void unpack() {
    if (size_ == 1) unpack<8>();
    if (size_ == 2) unpack<16>();
  }

  __device__ __forceinline__ void store_packed() {
    if (size_ == 1) {
      pack<8>();
      __stwb(&at<uint2>(0), uint2{words_[0], words_[1]});
    }
    if (size_ == 2) pack<16>();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t* words = words_ + 4 * i;
      if (i < size_ / 2) __stwb(&at<uint4>(i), uint4{words[0], words[1], words[2], words[3]});
    }
  }

  // Element by element, where they are unaligned or fewer than eight. The rest stay 0.
  __device__ __forceinline__ void load_first(int count) {
    each_of(count, [&](int i, auto& stored) { words_[i] = stored; });
  }

  __device__ __forceinline__ void store_first(int count) {
    each_of(count, [&](int i, auto& stored) { stored = words_[i]; });
  }

 private:
  template <class T>
  __device__ __forceinline__ T& at(int index) const {
    return static_cast<T*>(__cvta_global_to_generic(address_))[index];
  }

  template <int kBits>
  __device__ __forceinline__ void unpack() {
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) {
      words_[i] = words_[i * kBits / 32] >> i * kBits % 32 & ((1u << kBits) - 1);
    }
  }

  template <int kBits>
  __device__ __forceinline__ void pack() {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int shift = i * kBits % 32;
      const uint32_t bits = (words_[i] & ((1u << kBits) - 1)) << shift;
      words_[i * kBits / 32] = shift == 0 ? bits : words_[i * kBits / 32] | bits;
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_of(int count, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i < count && size_ == 1) visit(i, at<uint8_t>(i));
      if (i < count && size_ == 2) visit(i, at<uint16_t>(i));
      if (i < count && size_ == 4) visit(i, at<uint32_t>(i));
    }
  }

  int size_ = 0;
  uint64_t address_ = 0;
  uint32_t words_[kEach] = {};
};

// From the bits of floats that are neither negative nor NaN.
__device__ __forceinline__ float largest_in_warp(uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  bits = __reduce_max_sync(~0u, bits);
#else
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    bits = larger(bits, __shfl_xor_sync(~0u, bits, distance));
  }
#endif
  return __uint_as_float(bits);
}

// One thread's share of a group, as floats.
template <class Rule, class Row>
class NarrowShare {
  static constexpr int kSlots = Rule::kSlots;

 public:
  __device__ __forceinline__ NarrowShare(const Row& row, Formats<kSlots> formats, uint32_t group,
                                         Grouping::Extent extent)
      : row_(row), formats_(formats), group_(group) {
    const int offset = threadIdx.x % kWarp * kEach;
    start_ = extent.start + offset, count_ = extent.length - offset;
    codes_[kParam] = {row.addresses[kParam], formats.param.weight, start_};
    codes_[kRemainder] = {row.addresses[kRemainder], formats.param.remainder, start_};
    codes_[kGrad] = {row.addresses[kGrad], formats.grad, start_};
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      codes_[kFirstSlot + i] = {row.addresses[kFirstSlot + i], formats.slots[i].dtype, start_};
      scales_[i] = Scales::of(formats.slots[i].has_scales() ? scale_of(i) : 0);
    }
    packed_ = count_ >= kEach;
    each_column([&](Codes& codes) { packed_ &= codes.is_aligned(); });
    if (packed_) {
      each_column([](Codes& codes) { codes.load_packed(); });
      each_column([](Codes& codes) { codes.unpack(); });
    } else {
      each_column([&](Codes& codes) { codes.load_first(count_); });
    }
  }

  // Calls `body(p, g, slots)` for each element.
  template <class Body>
  __device__ __forceinline__ void read(float floor, Body body) {
#pragma unroll
    for (int at = 0; at < kEach; ++at) {
      float p, g, slots[kSlots];
      decode(at, floor, p, g, slots);
      if (at < count_) body(p, g, slots);
    }
  }

  // The same, and it stores what `body` leaves in `p` and `slots`. The whole warp must call it.
  template <class Body>
  __device__ __forceinline__ void rewrite(float floor, uint32_t key, Body body) {
    float slots[kEach][kSlots];
    uint32_t draws[kEach];
#pragma unroll
    for (int at = 0; at < kEach; ++at) {
      float p, g;
      decode(at, floor, p, g, slots[at]);
      body(p, g, slots[at]);
      draws[at] = noise::draw(key + (static_cast<uint32_t>(start_) + at) * noise::kStride);
      formats_.param.encode(p, noise::for_weight(draws[at]), codes_[kParam][at],
                            codes_[kRemainder][at]);
    }
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const MomentFormat format = formats_.slots[i];
      const auto largest_below = [&](float bound) {
        LargestBelow<uint32_t> largest(bound);  // what lies past the end is zero
#pragma unroll
        for (int at = 0; at < kEach; ++at) {
          largest.see(format.size_bits<uint32_t>(slots[at][i]));
        }
        return largest_in_warp(largest.bits());
      };
      GroupCode code{};
      if (format.has_scales()) {
        const float largest = largest_below(INFINITY);
        code = format.code_for(largest, largest_below(format.edge_for(largest)));
        __syncwarp();  // Every thread has loaded the old scale. A shuffle orders no memory access.
        if (threadIdx.x % kWarp == 0) scale_of(i) = code.stored;
      }
#pragma unroll
      for (int at = 0; at < kEach; ++at) {
        codes_[kFirstSlot + i][at] = format.encode(slots[at][i], code, draws[at], i);
      }
    }
    if (packed_) {
      each_column<kUpdated<Rule>>([](Codes& codes) { codes.store_packed(); });
    } else {
      each_column<kUpdated<Rule>>([&](Codes& codes) { codes.store_first(count_); });
    }
  }

 private:
  __device__ __forceinline__ float& scale_of(int slot) const {
    return static_cast<float*>(__cvta_global_to_generic(row_.scales[slot]))[group_];
  }

  __device__ __forceinline__ void decode(int at, float floor, float& p, float& g,
                                         float (&slots)[kSlots]) {
    p = formats_.param.template decode<float>(codes_[kParam][at], codes_[kRemainder][at]);
    const uint32_t grad = codes_[kGrad][at];
    g = formats_.grad == Dtype::float32 ? __uint_as_float(grad) : widen(grad, formats_.grad);
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      slots[i] = formats_.slots[i].template decode<float>(codes_[kFirstSlot + i][at], scales_[i]);
    }
    formats_.bound(slots, floor);
  }

  template <unsigned kColumns = kRead<Rule>, class Visit>
  __device__ __forceinline__ void each_column(Visit visit) {
#pragma unroll
    for (int i = 0; i < kFirstSlot + kSlots; ++i) {
      if (kColumns >> i & 1) visit(codes_[i]);
    }
  }

  const Row& row_;
  const Formats<kSlots> formats_;
  const uint32_t group_;
  int64_t start_;
  int count_;  // it may be below 0 or above kEach
  bool packed_;
  Codes codes_[kFirstSlot + kSlots];
  Scales scales_[kSlots];
};

// Gives `visit` this thread's share of each group that starts in the block's chunk.
template <class Rule, class Row, class Visit>
__device__ __forceinline__ void each_share(const Row& row, Visit visit) {
  const Grouping groups(row.length, row.place.width);
  const int64_t start = (static_cast<int>(blockIdx.x) - row.first_block) * kChunk;
  const uint32_t first = groups.before(start), end = groups.before(start + kChunk);
  const auto formats = Formats<Rule::kSlots>::of([&](int column) { return row.dtype(column); });
  with_formats<Rule>(formats, [&](auto known) {
#pragma unroll 1
    for (uint32_t group = first + threadIdx.x / kWarp; group < end; group += kThreads / kWarp) {
      NarrowShare<Rule, Row> share(row, known.get(), group, groups[group]);
      visit(share);
    }
  });
}

}  // namespace apex_adapt::cuda
