// The arguments and the maths of the focal loss. A label is only compared with, never indexed by.
#pragma once

#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

// log(1 + x) for x from 0 to 1, as the series of 2 atanh(x / (2 + x)). It is within 3 ulps.
template <class T>
APEX_INLINE T log_one_plus(T x) {
  const T s = x / (2.0f + x), s2 = s * s;
  const T high = 2 / 7.f + s2 * (2 / 9.f + s2 * (2 / 11.f + s2 * (2 / 13.f)));
  return s * (2.0f + s2 * (2 / 3.f + s2 * (2 / 5.f + s2 * high)));
}

struct FocalLoss {
  static constexpr int64_t kIgnored = -2;

  int64_t rows, width, classes;  // the columns from `classes` to `width` are padding
  float alpha, gamma, smoothing;
  Array logits;
  const int64_t* labels;

  explicit FocalLoss(const Call& call) {
    rows = call["logits"].size(0);
    width = call["logits"].size(1);
    classes = call["classes"].integer;
    require(0 <= classes && classes <= width, "classes must be from 0 to the width of the logits");
    require(classes <= 1 << 24, "there may be at most 2^24 classes, which a float can count");
    alpha = call["alpha"].number;
    gamma = call["gamma"].number;
    smoothing = call["smoothing"].number;
    logits = call["logits"].floats(rows * width);
    labels = call["labels"].int64s(rows);
  }

  // How many of a row's columns have a loss.
  APEX_INLINE int64_t counted(int64_t row) const { return labels[row] == kIgnored ? 0 : classes; }

  template <class T>
  struct Term {
    T loss, slope;
  };

  // Of a logit x whose column is `distance` from the label's. With z = -x for the label and z = x
  // otherwise, p = sigmoid(z) is the probability of being wrong, and both cases have one formula.
  template <class T>
  APEX_INLINE Term<T> term(T x, T distance) const {
    const T zero{}, one = zero + 1.0f, z = distance == 0 ? -x : x;
    const T small = Math<T>::exp(-Math<T>::abs(z)), log_sum = log_one_plus(small);
    const T share = 1.0f / (1.0f + small);
    const T p = (z < 0 ? small : one) * share, not_p = (z < 0 ? one : small) * share;
    const T entropy = (z < 0 ? zero : z) + log_sum - 0.5f * smoothing * z;
    const T focus = Math<T>::exp(gamma * ((z < 0 ? z : zero) - log_sum));  // p to the gamma
    const T weight = (distance == 0 ? zero + alpha : one - alpha) * focus;
    const T slope = weight * (gamma * not_p * entropy + (p - 0.5f * smoothing));
    return {weight * entropy, distance == 0 ? -slope : slope};
  }
};

struct FocalLossForward : FocalLoss {
  float* loss;

  explicit FocalLossForward(const Call& call) : FocalLoss(call) {
    loss = call["loss"].float32s(rows);
  }
};

struct FocalLossBackward : FocalLoss {
  const float* dloss;
  Array dx;

  explicit FocalLossBackward(const Call& call) : FocalLoss(call) {
    dloss = call["dloss"].float32s(rows);
    dx = call["dx"].floats(rows * width, logits.dtype);
  }
};

}  // namespace
}  // namespace apex_adapt
