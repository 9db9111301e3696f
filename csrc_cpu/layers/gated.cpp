// SwiGLU and GeGLU.
#include "csrc_common/layers/gated.h"

#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

void gated(GatedForward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array gate = op.inputs.gate[row], up = op.inputs.up[row], y = op.y + row * op.width;
    cover(op.width, [&](Lanes at) LAMBDA_INLINE {
      at.store(y, activate(op.activation, at.load(gate)).value * at.load(up));
    });
  }
}

void gated_backward(GatedBackward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array dy = op.dy[row], gate = op.inputs.gate[row], up = op.inputs.up[row];
    const Array dgate = op.gradients.gate[row], dup = op.gradients.up[row];
    cover(op.width, [&](Lanes at) LAMBDA_INLINE {
      const Floats g = at.load(dy), factor = at.load(up);
      const Activated<Floats> activated = activate(op.activation, at.load(gate));
      at.store(dgate, g * factor * activated.slope);
      at.store(dup, g * activated.value);
      if (op.y) at.store(op.y + row * op.width, activated.value * factor);
    });
  }
}

APEX_LAYER_KERNEL(gated)(const Call& call) {
  const GatedForward op(call);
  if (op.width) spread<gated>(call, op, {op.rows, op.width, op.y});
}

APEX_LAYER_KERNEL(gated_backward)(const Call& call) {
  const GatedBackward op(call);
  const Rows dgate = op.gradients.gate;
  if (op.width) spread<gated_backward>(call, op, {op.rows, dgate.stride, dgate.first});
}

}  // namespace
}  // namespace apex_adapt::cpu
