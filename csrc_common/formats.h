// The narrow formats of weights and moments, per element. apex_adapt/dispatch/formats.py has them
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

template <class W>
APEX_INLINE W for_slot(W drawn, int slot) {
  return drawn >> 8 * (slot + 1) % 20 & 0xffff;
}

}  // namespace noise

// An extended float is an fp16 or a bf16 with 16 more bits of mantissa. That of bf16 is fp32.
namespace extended {

constexpr uint32_t kRebias = 112u << 23;  // between the exponents of fp32 and fp16

APEX_INLINE uint32_t infinity(Dtype dtype) { return dtype == Dtype::float16 ? 0x7c00 : 0x7f80; }

// Every NaN becomes the one NaN that no rounding can carry out of.
template <class W, class F>
APEX_INLINE W from_float(F x, Dtype dtype) {
  W bits = bits_as<W>(x);
  if (dtype == Dtype::float16) {
    // fp16's subnormals are moved into the binade below its least normal one.
    const F size = Math<F>::abs(x);
    const F lifted = smaller(larger(size, size * 0.5f + 0x1p-15f), F{} + 0x1p16f);
    bits = (bits_as<W>(lifted) - kRebias) << 3 | (bits & kSignBit);
  }
  return x == x ? bits : W{} + 0x7fff0000;
}

template <class F, class W>
APEX_INLINE F to_float(W bits, Dtype dtype) {
  if (dtype != Dtype::float16) return bits_as<F>(bits);
  const W shifted = (bits << 1 >> 4) + kRebias;
  const F lifted = bits_as<F>(shifted);
  const W finite = bits_as<W>(smaller(lifted, (lifted - 0x1p-15f) * 2));
  return bits_as<F>((lifted < 0x1p16f ? finite : shifted + kRebias) | (bits & kSignBit));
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
      const W aligned = remainder == Dtype::int8 ? low << 8 : low;
      const W sum = bits + (aligned ^ 0x8000) - 0x8000;
      bits = (high & 0x7fff) - 1 < extended::infinity(weight) - 1 ? sum : bits;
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

// A moment in fp32, in bf16, or as an 8-bit code that its group's scale multiplies.
//
// A code is the exponent and three mantissa bits of a float, so adding random bits below those
// rounds it without bias. uint8 spans 32 binades up to 1, and keeps the code 0 for an exact zero.
// int8 is a sign, and 16 binades of 1 + |x|, which makes it linear near zero.
struct MomentFormat {
  Dtype dtype;

  static constexpr int kDropped = 20;  // bits of mantissa
  static constexpr uint32_t kUnsignedZero = kBitsOfOne - (255u << kDropped);
  static constexpr float kUnsignedLeast = 0x1.4p-32f, kSignedMost = 0x1.ep15f - 1;
  static constexpr float kLeastScale = 0x1p-94f;  // so that nothing decodes as a subnormal

  APEX_INLINE bool has_scales() const { return dtype == Dtype::int8 || dtype == Dtype::uint8; }

  template <class F, class W>
  APEX_INLINE F decode(W code, float scale) const {
    if (dtype == Dtype::uint8) {
      return code == 0 ? F{} : bits_as<F>((code << kDropped) + kUnsignedZero) * scale;
    }
    if (dtype == Dtype::int8) {
      const F size = (bits_as<F>(((code & 0x7f) << kDropped) + kBitsOfOne) - 1) * scale;
      return bits_as<F>(bits_as<W>(size) | (code << 24 & kSignBit));
    }
    return bits_as<F>(dtype == Dtype::bfloat16 ? code << 16 : code);
  }

  // An inf or a NaN must not take the resolution of its whole group, so it is left out here, and
  // saturates below. The element's own weight shows it.
  template <class F>
  static APEX_INLINE F largest(F so_far, F x) {
    const F size = Math<F>::abs(x);
    return larger(size < INFINITY ? size : F{}, so_far);
  }

  APEX_INLINE float scale_for(float largest) const {
    return larger(dtype == Dtype::int8 ? largest * (1 / kSignedMost) : largest, kLeastScale);
  }

  template <class F, class W>
  APEX_INLINE W encode(F x, float inverse_scale, W random) const {
    // The 8 centres the random bits, so an error of a few ulps cannot move a value off its code.
    const W dither = (random << (kDropped - 16)) + 8;
    if (dtype == Dtype::uint8) {
      const F size = larger(smaller(x * inverse_scale, F{} + 1), F{} + kUnsignedLeast);
      return x <= 0 ? W{} : (bits_as<W>(size) + dither - kUnsignedZero) >> kDropped;
    }
    if (dtype == Dtype::int8) {
      const F size = smaller(Math<F>::abs(x) * inverse_scale, F{} + kSignedMost) + 1;
      return (bits_as<W>(size) + dither - kBitsOfOne) >> kDropped | (bits_as<W>(x) >> 24 & 0x80);
    }
    if (dtype != Dtype::bfloat16) return bits_as<W>(x);
    // What is above zero stays at least bf16's least value. Zero wraps round, and comes back.
    const W bits = larger(extended::from_float<W>(x, dtype) - 1, W{} + 0xffff) + 1;
    return (bits + random) >> 16;
  }
};

}  // namespace apex_adapt
