// A label's log-probability and its row's entropy, and their gradient in the place of the logits.
#include "csrc_common/layers/log_probs.h"

#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

// Adds a run of classes, a block at a time so that it stays in the cache. Returns its peak.
APEX_INLINE float add_classes(OtherClasses& sums, Array run, int64_t count, SoftCap capped) {
  constexpr int64_t kBlock = 2048;
  Floats peaks = Floats{} - INFINITY;
  for (int64_t start = 0; start < count; start += kBlock) {
    const Array block = run + start;
    const int64_t length = count - start < kBlock ? count - start : kBlock;
    sweep(length, [&](Lanes at) LAMBDA_INLINE {
      peaks = larger(at.padded(capped(at.load(block)), -INFINITY), peaks);
    });
    sums.raise_peak(largest(peaks));
    Floats mass{}, moment{};
    sweep(length, [&](Lanes at) LAMBDA_INLINE {
      at.prefetch(block + length);
      const Floats d = at.padded(capped(at.load(block)) - sums.peak, -INFINITY);
      const Floats exp = Math<Floats>::exp(d);
      mass += exp;
      moment += exp * floored(d);
    });
    sums.mass += total(mass);
    sums.moment += total(moment);
  }
  return largest(peaks);
}

void log_probs(LogProbsForward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array logits = op.logits + row * op.stride;
    const int64_t label = op.labels[row];
    const float at_label = op.capped(Lanes{label, 1}.load(logits))[0];
    OtherClasses others(at_label);
    others.earlier = add_classes(others, logits, label, op.capped);
    add_classes(others, logits + (label + 1), op.classes - (label + 1), op.capped);
    op.finish(row, others, at_label);
  }
}

void log_probs_backward(LogProbsBackward op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array logits = op.logits + row * op.stride;
    const LogProbsBackward::Slopes slopes = op.slopes(row);
    const Lanes label{op.labels[row], 1};
    const bool has_label = 0 <= label.start && label.start < op.classes;
    const Floats at_label = has_label ? op.capped(label.load(logits)) : Floats{};
    sweep(op.classes, [&](Lanes at) LAMBDA_INLINE {
      at.prefetch(logits + op.stride);
      const Floats z = op.capped(at.load(logits)), log_p = z - slopes.lse;
      at.store(logits, op.capped.backward(slopes.at(log_p, Math<Floats>::exp(log_p)), z));
    });
    if (has_label) label.store(logits, op.capped.backward(Floats{} + slopes.of_label, at_label));
  }
}

APEX_LAYER_KERNEL(log_probs)(const Call& call) {
  const LogProbsForward op(call);
  for (int64_t row = 0; row < op.rows; ++row) {
    check_range(op.labels[row], op.classes, "label", "classes");
  }
  spread<log_probs>(call, op, {op.rows, op.classes});
}

APEX_LAYER_KERNEL(log_probs_backward)(const Call& call) {
  const LogProbsBackward op(call);
  spread<log_probs_backward>(call, op, {op.rows, op.classes});
}

}  // namespace
}  // namespace apex_adapt::cpu
