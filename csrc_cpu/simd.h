// A register of floats for the instruction set being compiled, and its 16-bit conversions.
// Arithmetic comes from the compiler's vector types; only what they lack is an intrinsic.
#pragma once

#include <stdint.h>
#include <string.h>

#include "csrc_common/portable.h"

#if defined(ISA_AVX512) || defined(ISA_AVX2)
// GCC 12 warns about the registers that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(ISA_NEON)
#include <arm_neon.h>
#endif

namespace apex_adapt {
namespace {

#if defined(ISA_AVX512)
constexpr int kLanes = 16;
#elif defined(ISA_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

#if defined(ISA_AVX512)

APEX_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
APEX_INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
APEX_INLINE Halves to_float16(Floats x) {
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

#elif defined(ISA_AVX2)

APEX_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
APEX_INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
APEX_INLINE Halves to_float16(Floats x) {
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

#elif defined(ISA_NEON)

APEX_INLINE Floats square_root(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }
APEX_INLINE Floats from_float16(Halves x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
APEX_INLINE Halves to_float16(Floats x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }

#else

APEX_INLINE Floats square_root(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = sqrtf(x[i]);
  return x;
}

// The exponent biases of fp32 and fp16 differ by 112. Below 2^-14 an fp16 counts units of 2^-24,
// which is also the spacing of the floats just above 0.5.
constexpr uint32_t kRebias = 112u << 23, kBitsOfOneHalf = 0x3f000000;

APEX_INLINE Floats from_float16(Halves x) {
  const Words bits = __builtin_convertvector(x, Words), size = bits & 0x7fff;
  const Words normal = (size << 13) + kRebias;
  const Words subnormal = (Words)((Floats)(size + kBitsOfOneHalf) - 0.5f);
  const Words result = size < 0x0400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
  return (Floats)(result | (bits & 0x8000) << 16);
}

APEX_INLINE Halves to_float16(Floats x) {
  const Words bits = (Words)x, size = bits & 0x7fffffff;
  const Floats value = (Floats)size;
  const Words normal = (size - kRebias + 0x0fff + (size >> 13 & 1)) >> 13;
  const Words subnormal = (Words)(value + 0.5f) - kBitsOfOneHalf;
  const Words special = value == value ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words result = value < 0x1p-14f ? subnormal : value < 0x1p16f ? normal : special;
  return __builtin_convertvector(result | (bits >> 16 & 0x8000), Halves);
}

#endif

// GCC's own conversions take several shuffles on x86, and scalar code for bytes. `narrow` needs
// lanes that fit, where `low_halves` and `low_bytes` drop whatever is above.
#if defined(ISA_AVX512)

APEX_INLINE Words widen(Bytes x) { return (Words)_mm512_cvtepu8_epi32((__m128i)x); }
APEX_INLINE Words widen(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
APEX_INLINE Halves narrow(Words x) { return (Halves)_mm512_cvtepi32_epi16((__m512i)x); }
APEX_INLINE Halves low_halves(Words x) { return narrow(x); }
APEX_INLINE Bytes low_bytes(Words x) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)x); }

#elif defined(ISA_AVX2)

APEX_INLINE Words widen(Bytes x) { return (Words)_mm256_cvtepu8_epi32(__m128i{(int64_t)x}); }
APEX_INLINE Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
APEX_INLINE Halves narrow(Words x) {
  const __m256i words = (__m256i)x;
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(words),
                                  _mm256_extracti128_si256(words, 1));
}
APEX_INLINE Halves low_halves(Words x) { return narrow(x & 0xffff); }
APEX_INLINE Bytes low_bytes(Words x) {
  const __m128i halves = (__m128i)narrow(x & 0xff);
  return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
}

#else

APEX_INLINE Words widen(Bytes x) { return __builtin_convertvector(x, Words); }
APEX_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
APEX_INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }
APEX_INLINE Halves low_halves(Words x) { return narrow(x); }
APEX_INLINE Bytes low_bytes(Words x) { return __builtin_convertvector(x, Bytes); }

#endif

APEX_INLINE Words lane_numbers() {
  Words numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// No lane may be negative or NaN. The bits of the others are in the order of their values.
APEX_INLINE float largest_lane(Floats x) {
  uint32_t bits[kLanes], most = 0;
  memcpy(bits, &x, sizeof x);
#pragma omp simd reduction(max : most)
  for (int i = 0; i < kLanes; ++i) most = bits[i] > most ? bits[i] : most;
  float result;
  memcpy(&result, &most, sizeof result);
  return result;
}

APEX_INLINE Floats from_bfloat16(Halves x) { return (Floats)(widen(x) << 16); }

APEX_INLINE Halves to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  const Words to_nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return narrow(x == x ? to_nearest_even : Words{} + 0x7fc0);
}

// e^x = 2^n * e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r: within 3 ulps. The result is
// 0 below e^-87, and inf above e^88.
APEX_INLINE Floats exponential(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves n, biased as an exponent, in the low bits
  const Floats rounded = x * kLog2E + kRounder, n = rounded - kRounder;
  const Floats r = x - n * kLn2High - n * kLn2Low, r2 = r * r;
  const Floats high = (1 / 24.f + r * (1 / 120.f)) + r2 * (1 / 720.f);
  const Floats series = 1 + (r + r2 * ((1 / 2.f + r * (1 / 6.f)) + r2 * high));
  const Floats result = series * (Floats)((Words)rounded << 23);
  return x < -87 ? Floats{} : x > 88 ? Floats{} + INFINITY : result;
}

}  // namespace

template <>
struct Math<Floats> {
  static APEX_INLINE Floats sqrt(Floats x) { return square_root(x); }
  static APEX_INLINE Floats abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
  static APEX_INLINE Floats exp(Floats x) { return exponential(x); }
  static APEX_INLINE Floats pow(Floats x, float y) {
    for (int i = 0; i < kLanes; ++i) x[i] = powf(x[i], y);
    return x;
  }
};

}  // namespace apex_adapt
