// The AVX-512 intrinsics of the kernels, as two AVX2 halves or as plain conversions. With this
// header first on the include path, the 16-lane kernels run on a processor without AVX-512.
#pragma once

#include_next <immintrin.h>

union WideFloats {
  __m512 whole;
  __m256 half[2];
};

union WideHalves {
  __m256i whole;
  __m128i half[2];
};

#define EACH_HALF(In, Out, x, operation)                 \
  ({                                                     \
    In in{x};                                            \
    Out out;                                             \
    for (int i = 0; i < 2; ++i) out.half[i] = operation; \
    out.whole;                                           \
  })

#undef _mm512_cvtps_ph
#define _mm512_sqrt_ps(x) EACH_HALF(WideFloats, WideFloats, x, _mm256_sqrt_ps(in.half[i]))
#define _mm512_cvtph_ps(x) EACH_HALF(WideHalves, WideFloats, x, _mm256_cvtph_ps(in.half[i]))
#define _mm512_cvtps_ph(x, mode) \
  EACH_HALF(WideFloats, WideHalves, x, _mm256_cvtps_ph(in.half[i], mode))

#define _mm512_cvtepu8_epi32(x) __builtin_convertvector((__v16qu)x, __v16su)
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((__v16hu)x, __v16su)
#define _mm512_cvtepi32_epi16(x) __builtin_convertvector((__v16su)x, __v16hu)
#define _mm512_cvtepi32_epi8(x) __builtin_convertvector((__v16su)x, __v16qu)
