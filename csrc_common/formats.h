// The narrow formats of weights and moments, per element. apex_adapt/dispatch/formats has them
// in torch, bit for bit, and docs/storage.md describes them.
//
// F is float or a SIMD register of floats, and W is as many uint32_t. A W holds a stored value in
// its low bits, with zeros above.
#pragma once

#include <string.h>

#include "csrc_common/table.h"

namespace apex_adapt {

template <class To, class From>
APEX_INLINE To bits_as(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

// Both give `b` if `a` is NaN.
template <class T>
APEX_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
APEX_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Unlike adding it to zero, which would change -0, this compiles to a broadcast alone.
template <class F>
APEX_INLINE F splat(float x) {
  return x - F{};
}

constexpr uint32_t kSignBit = 0x80000000, kBitsOfOne = 0x3f800000;

// The random bits of one tensor in one step. Element i draws `draw(key + i * kStride)`.
namespace noise {

constexpr uint32_t kStride = 0x9e3779b9;

APEX_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

APEX_INLINE uint32_t key(RowPlace place, uint32_t step) {
  return mix(place.stream + mix(step)) + place.first * kStride;
}

// The key already makes each draw uniform and new at each step. One round parts the neighbours.
template <class W>
APEX_INLINE W draw(W counter) {
  const W x = (counter ^ counter >> 16) * 0x21f0aaad;
  return x ^ x >> 15;
}

// The weight and each slot round by 16 bits of the draw. Those windows lead with different bits.
template <class W>
APEX_INLINE W for_weight(W drawn) {
  return drawn & 0xffff;
}

// `kShift` moves them to the left, at no cost.
template <int kShift = 0, class W>
APEX_INLINE W for_slot(W drawn, int slot) {
  return drawn >> (8 * (slot + 1) % 20 - kShift) & 0xffff << kShift;
}

}  // namespace noise

// An extended float is an fp16 or a bf16 with 16 more bits of mantissa. That of bf16 is fp32.
namespace extended {

constexpr uint32_t kRebias = 112u << 23;  // between the exponents of fp32 and fp16
constexpr uint32_t kBitsOfInfinity = (0x7c00 << 13) + kRebias;  // of fp16, rebiased

APEX_INLINE uint32_t infinity(Dtype dtype) { return dtype == Dtype::float16 ? 0x7c00 : 0x7f80; }

// Every NaN becomes the one NaN that no rounding can carry out of.
template <class W, class F>
APEX_INLINE W from_float(F x, Dtype dtype) {
  W bits = bits_as<W>(x);
  if (dtype == Dtype::float16) {
    // fp16's subnormals are moved into the binade below its least normal one.
    const W size = bits & ~kSignBit, moved = bits_as<W>(bits_as<F>(size) * 0.5f + 0x1p-15f);
    const W lifted = smaller(larger(size, moved), W{} + kBitsOfInfinity);
    bits = (lifted - kRebias) << 3 | (bits & kSignBit);
  }
  return x == x ? bits : W{} + 0x7fff0000;
}

template <class F, class W>
APEX_INLINE F to_float(W bits, Dtype dtype) {
  if (dtype != Dtype::float16) return bits_as<F>(bits);
  const W shifted = (bits << 1 >> 4) + kRebias;
  const W finite = smaller(shifted, bits_as<W>((bits_as<F>(shifted) - 0x1p-15f) * 2));
  return bits_as<F>((shifted < kBitsOfInfinity ? finite : shifted + kRebias) | (bits & kSignBit));
}

}  // namespace extended

// A 16-bit weight, and a signed remainder that holds the next 16 or 8 bits, or none.
struct WeightFormat {
  Dtype weight, remainder;

  // A script may have zeroed the weight, so a remainder counts only beside a finite, nonzero one.
  template <class F, class W>
  APEX_INLINE F decode(W high, W low) const {
    if (weight == Dtype::float32) return bits_as<F>(high);
    W bits = high << 16;
    if (remainder != Dtype::none) {
      using Signed = decltype(+(high < low));
      const W top = remainder == Dtype::int8 ? low << 24 : low << 16;
      const W sum = bits + (W)((Signed)top >> 16);
      bits = (high << 17) - 1 < (extended::infinity(weight) << 17) - 1 ? sum : bits;
    }
    return extended::to_float<F>(bits, weight);
  }

  // `low` may have other bits above its own.
  template <class F, class W>
  APEX_INLINE void encode(F x, W random, W& high, W& low) const {
    if (weight == Dtype::float32) {
      high = bits_as<W>(x);
      return;
    }
    W bits = extended::from_float<W>(x, weight);
    if (remainder == Dtype::int8) bits += random & 0xff;
    high = (remainder == Dtype::none ? bits + random : bits + 0x8000) >> 16;
    low = remainder == Dtype::int8 ? bits >> 8 : bits;
  }
};

// What multiplies the upper half of a group's codes, and the lower half. One float stores both. Its
// size is the upper scale, and if it is positive also the lower. If it is negative, its low byte
// is the exponent of the lower, a power of two.
struct Scales {
  float upper, lower;

  static APEX_INLINE Scales of(float stored) {
    const float lower = bits_as<float>((bits_as<uint32_t>(stored) & 0xff) << 23);
    return {fabsf(stored), stored < 0 ? lower : stored};
  }
};

// The largest of some sizes that are below a bound, by their bits. Those wrap round to the top.
template <class W>
class LargestBelow {
 public:
  APEX_INLINE explicit LargestBelow(float bound = INFINITY)
      : bound_(bits_as<uint32_t>(bound)), most_(W{} - bound_) {}

  APEX_INLINE void see(W size) { most_ = larger(size - bound_, most_); }
  APEX_INLINE W bits() const { return most_ + bound_; }

 private:
  uint32_t bound_;
  W most_;
};

// What encodes one group. Sizes below `edge` take the lower half of the codes.
struct GroupCode {
  float stored, edge;
  Scales inverses;
};

// A moment in fp32, in bf16, or as an 8-bit code that a scale of its group multiplies.
//
// A code is the exponent and three mantissa bits of a float, so adding random bits below those
// rounds it without bias. uint8 spans 32 binades up to 1, and keeps the code 0 for an exact zero.
// int8 is a sign, and 16 binades of 1 + |x|, which makes it linear near zero.
//
// The upper scale follows the group's largest size, and the lower one the largest below `edge`. So
// a spike, however large, leaves half the codes to its neighbours. An inf or a NaN counts in
// neither, and saturates.
struct MomentFormat {
  Dtype dtype;

  static constexpr int kDropped = 20;  // bits of mantissa
  static constexpr uint32_t kUnsignedZero = kBitsOfOne - (255u << kDropped);
  static constexpr uint32_t kUnsignedLeast = kUnsignedZero + (1u << kDropped);
  static constexpr uint32_t kSignedMost = kBitsOfOne + (127u << kDropped);
  static constexpr float kLeastScale = 0x1p-94f, kMostScale = 0x1p126f;  // to avoid subnormals

  APEX_INLINE bool has_scales() const { return dtype == Dtype::int8 || dtype == Dtype::uint8; }

  template <class F, class W>
  APEX_INLINE F decode(W code, Scales scales) const {
    const F upper = splat<F>(scales.upper), lower = splat<F>(scales.lower);
    if (dtype == Dtype::uint8) {
      const F value = bits_as<F>((code << kDropped) + kUnsignedZero);
      return code == 0 ? F{} : value * (code < 0x80 ? lower : upper);
    }
    if (dtype == Dtype::int8) {
      const F value = bits_as<F>(((code & 0x7f) << kDropped) + kBitsOfOne) - 1;
      const F size = value * (value < 255 ? lower : upper);
      return bits_as<F>(bits_as<W>(size) | (code << 24 & kSignBit));
    }
    return bits_as<F>(dtype == Dtype::bfloat16 ? code << 16 : code);
  }

  // The bits of sizes are in the order of their values, with NaN above infinity. A negative square
  // is above them all.
  template <class W, class F>
  APEX_INLINE W size_bits(F x) const {
    return dtype == Dtype::uint8 ? bits_as<W>(x) : bits_as<W>(x) & ~kSignBit;
  }

  // A little more than the least size that the upper half of the codes holds.
  APEX_INLINE float edge_for(float largest) const {
    return plain_scale(largest) * (dtype == Dtype::int8 ? 256 : 0x1.21p-16f);
  }

  // `rest` is the largest size below the edge.
  APEX_INLINE GroupCode code_for(float largest, float rest) const {
    const float plain = plain_scale(largest);
    const float twice_needed = rest * (dtype == Dtype::int8 ? 2.f / 239 : 0x1p17f);
    const uint32_t exponent = bits_as<uint32_t>(twice_needed) >> 23,
                   bits = bits_as<uint32_t>(plain);
    const float lower = bits_as<float>(exponent << 23);
    const float both = -bits_as<float>(bits + ((exponent - bits) & 0xff));
    const float stored = (lower > kLeastScale) & (lower < plain) ? both : plain;
    const Scales scales = Scales::of(stored);
    return {stored, edge_for(largest), {1 / scales.upper, 1 / scales.lower}};
  }

  template <class F, class W>
  APEX_INLINE W encode(F x, const GroupCode& group, W drawn, int slot) const {
    if (has_scales()) {
      // The 8 centres the random bits, so an error of a few ulps cannot move a value off its code.
      const W dither = noise::for_slot<kDropped - 16>(drawn, slot) + 8;
      const F upper = splat<F>(group.inverses.upper), lower = splat<F>(group.inverses.lower);
      const F size = bits_as<F>(size_bits<W>(x));
      const F scaled = size * (size < group.edge ? lower : upper);
      if (dtype == Dtype::uint8) {
        const W cut = larger(smaller(bits_as<W>(scaled), W{} + kBitsOfOne), W{} + kUnsignedLeast);
        return x <= 0 ? W{} : (cut + dither - kUnsignedZero) >> kDropped;
      }
      const W cut = smaller(bits_as<W>(scaled + 1), W{} + kSignedMost);
      return (cut + dither - kBitsOfOne) >> kDropped | (bits_as<W>(x) >> 24 & 0x80);
    }
    if (dtype != Dtype::bfloat16) return bits_as<W>(x);
    // What is above zero stays at least bf16's least value. Zero wraps round, and comes back.
    const W bits = larger(extended::from_float<W>(x, dtype) - 1, W{} + 0xffff) + 1;
    return (bits + noise::for_slot(drawn, slot)) >> 16;
  }

 private:
  APEX_INLINE float plain_scale(float largest) const {
    const float scale = dtype == Dtype::int8 ? largest * (1.f / 61439) : largest;
    return smaller(larger(scale, kLeastScale), kMostScale);
  }
};

}  // namespace apex_adapt
