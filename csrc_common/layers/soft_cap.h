// What the softmax sees of a stored logit x: cap * tanh(scale * x / cap), or scale * x.
#pragma once

#include "csrc_common/activations.h"
#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

struct SoftCap {
  float cap, per_cap, scale;  // a cap of 0 is none

  explicit SoftCap(const Call& call) {
    cap = call["softcap"].number;
    per_cap = cap ? 1 / cap : 0;
    scale = call["scale"].number;
  }

  // tanh(u) = 2 sigmoid(2 u) - 1 has an absolute error, which a large cap would multiply. So a
  // small u takes Taylor's series of tanh(u) / u, which is off by less than 6e-8.
  template <class T>
  APEX_INLINE T operator()(T stored) const {
    const T z = stored * scale;
    if (cap == 0) return z;
    const T u = z * per_cap, u2 = u * u;
    const T high = 2 / 15.f + u2 * (-17 / 315.f + u2 * (62 / 2835.f));
    const T near_zero = z * (1.0f + u2 * (-1 / 3.f + u2 * high));
    return u2 < 0.09f ? near_zero : cap * (2.0f * sigmoid(2.0f * u) - 1.0f);
  }

  // The gradient of scale * x, from that of the capped logit.
  template <class T>
  APEX_INLINE T backward(T gradient, T capped) const {
    if (cap == 0) return gradient;
    const T tanh = capped * per_cap;
    return gradient * (1.0f - tanh * tanh);
  }
};

}  // namespace
}  // namespace apex_adapt
