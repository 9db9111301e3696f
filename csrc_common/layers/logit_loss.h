// The arguments and the maths of the loss of a chunk of logits, which their gradient replaces.
#pragma once

#include "csrc_common/activations.h"
#include "csrc_common/layers/cross_entropy.h"

namespace apex_adapt {
namespace {

struct LogitLoss : CrossEntropy {
  float softcap, z_loss, scale;  // a softcap of 0 is none
  float per_softcap;
  const float* dloss;  // null for no gradient
  float* loss;

  explicit LogitLoss(const Call& call) : CrossEntropy(call) {
    softcap = call["softcap"].number;
    per_softcap = softcap ? 1 / softcap : 0;
    z_loss = call["z_loss"].number;
    scale = call["scale"].number;
    dloss = call["dloss"].float32s(rows);
    loss = call["loss"].float32s(rows);
  }

  // What the softmax sees of a stored logit. tanh(x) = 2 sigmoid(2 x) - 1.
  template <class T>
  APEX_INLINE T capped(T stored) const {
    if (softcap == 0) return stored * scale;
    return softcap * (2.0f * sigmoid(stored * (2 * scale * per_softcap)) - 1.0f);
  }

  // What the gradient needs of its row.
  struct Totals {
    float loss, lse, of_softmax, factor;
  };

  // From the capped logits: the largest, sum(exp(x - largest)), sum(x), and the label's.
  APEX_INLINE Totals finish(int64_t row, float largest, float sum_exp, float sum, float at) const {
    const float log_sum = logf(sum_exp), lse = largest + log_sum;
    return {loss_of(largest, log_sum, sum, at) + z_loss * lse * lse, lse, 1 + 2 * z_loss * lse,
            dloss ? dloss[row] * scale : 0};
  }

  APEX_INLINE float target(bool is_label) const {
    return smoothing / classes + (is_label ? 1 - smoothing : 0);
  }

  // The gradient of a stored logit, from its capped value and its probability.
  template <class T>
  APEX_INLINE T gradient(const Totals& totals, T capped, T probability, float target) const {
    const T slope = (probability * totals.of_softmax - target) * totals.factor;
    if (softcap == 0) return slope;
    const T tanh = capped * per_softcap;
    return slope * (1.0f - tanh * tanh);
  }
};

}  // namespace
}  // namespace apex_adapt
