// Bias and activation.
#include "csrc_common/layers/bias_act.h"

#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

void bias_act(BiasActForward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array x = op.x + row * op.width, y = op.y + row * op.width;
    cover(op.width, [&](Lanes at) LAMBDA_INLINE {
      at.store(y, activate(op.activation, at.load(x) + at.load(op.bias)));
    });
  }
}

void bias_act_backward(BiasActBackward op, Task task) {
  const int64_t width = op.width;
  float* dbias = start_band(op.partials, 0, task, width);
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array dy = op.dy + row * width, saved = op.saved + row * width, dx = op.dx + row * width;
    sweep(width, [&](Lanes at) LAMBDA_INLINE {
      const Floats g =
          activate_backward(op.activation, at.load(dy), at.load(saved), at.load(op.bias));
      at.store(dx, g);
      at.store(dbias, at.load(dbias) + g);
    });
  }
}

APEX_LAYER_KERNEL(bias_act)(const Call& call) {
  const BiasActForward op(call);
  spread<bias_act>(call, op, {op.rows, op.width, op.y});
}

APEX_LAYER_KERNEL(bias_act_backward)(const Call& call) {
  BiasActBackward op(call);
  op.partials = partials_for(call, 1, op.rows, op.width);
  spread<bias_act_backward>(call, op, {op.rows, op.width, op.dx, op.partials.bands});
  add_bands(call, op.partials, 0, op.width, op.dbias);
}

}  // namespace
}  // namespace apex_adapt::cpu
