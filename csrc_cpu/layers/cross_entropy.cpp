// Cross entropy.
#include "csrc_common/layers/cross_entropy.h"

#include "csrc_cpu/logits.h"

namespace apex_adapt::cpu {
namespace {

void cross_entropy(CrossEntropyForward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    if (op.labels[row] == op.padding_idx) {
      op.loss[row] = op.lse[row] = 0;
      continue;
    }
    const Array logits = op.logits + row * op.classes;
    const LogitSums of = sum_logits(logits, op.classes, [](Floats x) LAMBDA_INLINE { return x; });
    op.finish(row, of.peak, of.sum_exp, of.sum, Lanes{op.labels[row], 1}.load(logits)[0]);
  }
}

void cross_entropy_backward(CrossEntropyBackward op, Task task) {
  const float uniform = op.smoothing / op.classes;
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array logits = op.logits + row * op.classes, dx = op.dx + row * op.classes;
    const int64_t label = op.labels[row];
    if (label == op.padding_idx) {
      clear(dx, op.classes);
      continue;
    }
    const float dloss = op.dloss[row], lse = op.lse[row];
    const auto write = [&](Lanes at, float target) LAMBDA_INLINE {
      at.store(dx, (Math<Floats>::exp(at.load(logits) - lse) - target) * dloss);
    };
    cover(op.classes, [&](Lanes at) LAMBDA_INLINE { write(at, uniform); });
    if (0 <= label && label < op.classes) write({label, 1}, 1 - op.smoothing + uniform);
  }
}

APEX_LAYER_KERNEL(cross_entropy)(const Call& call) {
  const CrossEntropyForward op(call);
  check_labels(op);
  spread<cross_entropy>(call, op, {op.rows, op.classes});
}

APEX_LAYER_KERNEL(cross_entropy_backward)(const Call& call) {
  const CrossEntropyBackward op(call);
  if (op.classes) spread<cross_entropy_backward>(call, op, {op.rows, op.classes, op.dx});
}

}  // namespace
}  // namespace apex_adapt::cpu
