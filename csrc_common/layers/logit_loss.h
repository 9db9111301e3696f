// The arguments and the maths of the loss of a chunk of logits, which their gradient replaces.
#pragma once

#include "csrc_common/layers/cross_entropy.h"
#include "csrc_common/layers/soft_cap.h"

namespace apex_adapt {
namespace {

struct LogitLoss : CrossEntropy {
  SoftCap capped;
  float z_loss;
  const float* dloss;  // null for no gradient
  float* loss;

  explicit LogitLoss(const Call& call) : CrossEntropy(call), capped(call) {
    z_loss = call["z_loss"].number;
    dloss = call["dloss"].float32s(rows);
    loss = call["loss"].float32s(rows);
  }

  // What the gradient needs of its row.
  struct Totals {
    float loss, largest, of_exp, factor;
  };

  // From the capped logits: the largest, sum(exp(x - largest)), sum(x), and the label's.
  APEX_INLINE Totals finish(int64_t row, float largest, float sum_exp, float sum, float at) const {
    const float log_sum = logf(sum_exp), lse = largest + log_sum;
    return {loss_of(largest, log_sum, sum, at) + z_loss * lse * lse, largest,
            (1 + 2 * z_loss * lse) / sum_exp, dloss ? dloss[row] * capped.scale : 0};
  }

  APEX_INLINE float target(bool is_label) const {
    return smoothing / classes + (is_label ? 1 - smoothing : 0);
  }

  // The gradient of a stored logit, from its capped value z and exp(z - largest). Through lse, the
  // probability of a confident label would round to 1.
  template <class T>
  APEX_INLINE T gradient(const Totals& totals, T z, T exp, float target) const {
    return capped.backward((exp * totals.of_exp - target) * totals.factor, z);
  }
};

}  // namespace
}  // namespace apex_adapt
