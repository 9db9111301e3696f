// The scaled, masked and causal softmax.
#include "csrc_common/layers/softmax.h"

#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

void softmax(SoftmaxForward op, Task task) {
  const Floats hidden = Floats{} - INFINITY;
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array x = op.x + row * op.keys, y = op.y + row * op.keys;
    const int64_t keys = visible_keys(op, row);
    const uint8_t* mask = op.mask_of(row);

    // The scratch row is padded to whole registers with hidden keys.
    Floats peaks = hidden;
    sweep(keys, [&](Lanes at) LAMBDA_INLINE {
      Floats scores = at.padded(at.load(x) * op.scale, -INFINITY);
      if (mask) scores = at.load(mask) != 0 ? hidden : scores;
      peaks = larger(scores, peaks);
      Lanes{at.start, kLanes}.store(task.scratch, scores);
    });
    const float peak = largest(peaks), shift = peak == -INFINITY ? 0 : peak;
    Floats totals{};
    for (Lanes at{0, kLanes}; at.start < keys; at.start += kLanes) {
      at.prefetch(x + op.keys);
      const Floats weights = Math<Floats>::exp(at.load(task.scratch) - shift);
      totals += weights;
      at.store(task.scratch, weights);
    }
    const float mass = total(totals), factor = mass == 0 ? 0 : 1 / mass;
    cover(keys, [&](Lanes at) LAMBDA_INLINE { at.store(y, at.load(task.scratch) * factor); });
    clear(y + keys, op.keys - keys);
  }
}

void softmax_backward(SoftmaxBackward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array dy = op.dy + row * op.keys, y = op.y + row * op.keys, dx = op.dx + row * op.keys;
    const int64_t keys = visible_keys(op, row);
    const float dot = sum(keys, [&](Lanes at) LAMBDA_INLINE { return at.load(dy) * at.load(y); });
    cover(keys, [&](Lanes at) LAMBDA_INLINE {
      at.prefetch(dy + op.keys), at.prefetch(y + op.keys);
      at.store(dx, op.scale * at.load(y) * (at.load(dy) - dot));
    });
    clear(dx + keys, op.keys - keys);
  }
}

APEX_LAYER_KERNEL(softmax)(const Call& call) {
  const SoftmaxForward op(call);
  constexpr int kPadding = 32;  // a register, and a cache line between two threads' rows
  if (op.keys) spread<softmax>(call, op, {op.rows, op.keys, op.y, 0, op.keys + kPadding});
}

APEX_LAYER_KERNEL(softmax_backward)(const Call& call) {
  const SoftmaxBackward op(call);
  if (op.keys) spread<softmax_backward>(call, op, {op.rows, op.keys, op.dx});
}

}  // namespace
}  // namespace apex_adapt::cpu
