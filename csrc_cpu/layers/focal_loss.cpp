// The focal loss.
#include "csrc_common/layers/focal_loss.h"

#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

APEX_INLINE FocalLoss::Term<Floats> term_at(const FocalLoss& op, int64_t row, Lanes at) {
  Floats lane;
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  const float label_lane = static_cast<float>(op.labels[row]) - static_cast<float>(at.start);
  return op.term(at.load(op.logits + row * op.width), lane - label_lane);
}

void focal_loss(FocalLossForward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    op.loss[row] =
        sum(op.counted(row), [&](Lanes at) LAMBDA_INLINE { return term_at(op, row, at).loss; });
  }
}

void focal_loss_backward(FocalLossBackward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array dx = op.dx + row * op.width;
    const int64_t counted = op.counted(row);
    const float dloss = op.dloss[row];
    cover(counted,
          [&](Lanes at) LAMBDA_INLINE { at.store(dx, term_at(op, row, at).slope * dloss); });
    clear(dx + counted, op.width - counted);
  }
}

APEX_LAYER_KERNEL(focal_loss)(const Call& call) {
  const FocalLossForward op(call);
  spread<focal_loss>(call, op, {op.rows, op.width});
}

APEX_LAYER_KERNEL(focal_loss_backward)(const Call& call) {
  const FocalLossBackward op(call);
  if (op.width) spread<focal_loss_backward>(call, op, {op.rows, op.width, op.dx});
}

}  // namespace
}  // namespace apex_adapt::cpu
