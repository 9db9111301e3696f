// Activation functions and their derivatives, for a float or a register of them.
#pragma once

#include "csrc_common/portable.h"

namespace apex_adapt {

template <class T>
APEX_INLINE T sigmoid(T z) {
#ifdef __CUDA_ARCH__  // a third of the instructions, for an error below 3e-7
  return __fdividef(1, 1 + __expf(-z));
#else
  return 1.0f / (1.0f + Math<T>::exp(-z));
#endif
}

// A function's value and its derivative at one point.
template <class T>
struct Activated {
  T value, slope;
};

template <class T>
APEX_INLINE Activated<T> silu(T z) {
  const T s = sigmoid(z);
  return {z * s, s + z * s * (1.0f - s)};
}

// z / 2 * (1 + tanh(u)) = z * sigmoid(2 u), with 2 u = z * (kLinear + kCubic * z^2).
template <class T>
APEX_INLINE Activated<T> tanh_gelu(T z) {
  constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
  const T s = sigmoid(z * (kLinear + kCubic * z * z));
  return {z * s, s + z * s * (1.0f - s) * (kLinear + 3 * kCubic * z * z)};
}

// z times the normal distribution function, whose tail is formula 26.2.17 of Abramowitz and
// Stegun's handbook. That is off by less than 1e-7.
template <class T>
APEX_INLINE Activated<T> exact_gelu(T z) {
  const T density = 0.3989422804f * Math<T>::exp(-0.5f * z * z);
  const T t = 1.0f / (1.0f + 0.2316419f * Math<T>::abs(z));
  const T high = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
  const T tail = density * t * (0.319381530f + t * (-0.356563782f + t * high));
  const T below = z < 0 ? tail : 1.0f - tail;
  return {z * below, below + z * density};
}

}  // namespace apex_adapt
