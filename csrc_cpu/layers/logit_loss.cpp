// The loss of a chunk of logits, and their gradient in their place while the row is in the cache.
#include "csrc_common/layers/logit_loss.h"

#include "csrc_cpu/logits.h"

namespace apex_adapt::cpu {
namespace {

void logit_loss(LogitLoss op, Task task) {
  const auto capped = [&](Floats stored) LAMBDA_INLINE { return op.capped(stored); };
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array logits = op.logits + row * op.stride;
    if (op.labels[row] == op.padding_idx) {
      op.loss[row] = 0;
      if (op.dloss) clear(logits, op.classes);
      continue;
    }
    const Lanes label{op.labels[row], 1};
    const Floats at_label = capped(label.load(logits));
    const LogitSums of = sum_logits(logits, op.classes, capped);
    const LogitLoss::Totals totals = op.finish(row, of.peak, of.sum_exp, of.sum, at_label[0]);
    op.loss[row] = totals.loss;
    if (!op.dloss) continue;

    const auto gradient = [&](Floats x, float target) LAMBDA_INLINE {
      return op.gradient(totals, x, Math<Floats>::exp(x - totals.largest), target);
    };
    const float elsewhere = op.target(false);
    sweep(op.classes, [&](Lanes at) LAMBDA_INLINE {
      at.prefetch(logits + op.stride);
      at.store(logits, gradient(capped(at.load(logits)), elsewhere));
    });
    label.store(logits, gradient(at_label, op.target(true)));
  }
}

APEX_LAYER_KERNEL(logit_loss)(const Call& call) {
  const LogitLoss op(call);
  check_labels(op);
  spread<logit_loss>(call, op, {op.rows, op.classes});
}

}  // namespace
}  // namespace apex_adapt::cpu
