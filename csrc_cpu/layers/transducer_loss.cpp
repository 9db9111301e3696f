// The transducer loss.
#include "csrc_common/layers/transducer_loss.h"

#include "csrc_cpu/logits.h"

namespace apex_adapt::cpu {
namespace {

APEX_INLINE float element(Array row, int64_t column) { return Lanes{column, 1}.load(row)[0]; }

void read_logits(TransducerForward op, Task task) {
  for (int64_t at = task.first; at < task.last; ++at) {
    const Cell cell = op.cell(at);
    op.alpha[at] = op.beta[at] = 0;
    if (!cell.is_inside) continue;
    const Array logits = op.logits + cell.row * op.classes;
    const LogitSums of = sum_logits(logits, op.classes, [](Floats x) LAMBDA_INLINE { return x; });
    op.lse[at] = of.peak + logf(of.sum_exp);
    op.at_blank[at] = element(logits, op.blank);
    op.at_label[at] = cell.label < 0 ? NAN : element(logits, cell.label);
  }
}

void fill_lattices(TransducerForward op, Task task) {
  for (int64_t index = task.first; index < task.last; ++index) {
    const Sequence of = op.sequence(index);
    for (int t = 0; t < of.frames; ++t) {
      for (int u = 0; u < of.states; ++u) {
        op.fill_alpha(of, t, u);
        op.fill_beta(of, of.frames - 1 - t, of.states - 1 - u);
      }
    }
    op.finish(index, of);
  }
}

void write_gradients(TransducerBackward op, Task task) {
  for (int64_t at = task.first; at < task.last; ++at) {
    const Cell cell = op.cell(at);
    if (cell.row < 0) continue;
    const Array logits = op.logits + cell.row * op.classes, dx = op.dx + cell.row * op.classes;
    if (!cell.is_inside) {
      clear(dx, op.classes);
      continue;
    }
    const TransducerBackward::Gradient of = op.gradient(at, cell);
    cover(op.classes, [&](Lanes lanes) LAMBDA_INLINE {
      lanes.store(dx, Math<Floats>::exp(lanes.load(logits) + of.any) * of.dloss);
    });
    for (const int64_t column : {op.blank, cell.label < 0 ? op.blank : cell.label}) {
      const float gradient = op.gradient_at(column, element(logits, column), of, cell.label);
      Lanes{column, 1}.store(dx, Floats{} + gradient);
    }
  }
}

APEX_LAYER_KERNEL(transducer_loss)(const Call& call) {
  constexpr int64_t kCostOfACell = 32;  // in elements of a plain row
  const TransducerForward op(call);
  spread<read_logits>(call, op, {op.cells, op.classes});
  spread<fill_lattices>(call, op, {op.batch, op.frames * op.states * kCostOfACell});
}

APEX_LAYER_KERNEL(transducer_loss_backward)(const Call& call) {
  const TransducerBackward op(call);
  spread<write_gradients>(call, op, {op.cells, op.classes, op.offsets ? Array{} : op.dx});
}

}  // namespace
}  // namespace apex_adapt::cpu
