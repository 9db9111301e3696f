// A label's log-probability and its row's entropy, and their gradient in the place of the logits.
// A team streams through its row once each way.
#include "csrc_common/layers/log_probs.h"
#include "csrc_cuda/logits.cuh"

namespace apex_adapt::cuda {
namespace {

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    log_probs_kernel(const LogProbsForward op, Team team) {
  const int64_t row = team.index(blockIdx.x), label = row < op.rows ? op.labels[row] : -1;
  const bool valid = label >= 0 && label < op.classes;
  const float stored = valid ? span_of(op.logits + (row * op.stride + label)).load(0) : 0;
  const float at_label = op.capped(stored);
  OtherClasses others(at_label);
  if (valid) {
    stream<kWidth>(op, team, row, [&](int first, Piece piece, Floats<kWidth> x) {
      const int label_lane = label - first - piece.at;
      float peak = -INFINITY;
      each_lane<kWidth>([&](int i) {
        x[i] = piece.has(i) && i != label_lane ? op.capped(x[i]) : -INFINITY;
        peak = fmaxf(peak, x[i]);
        if (i < label_lane) others.earlier = fmaxf(others.earlier, x[i]);
      });
      others.raise_peak(peak);
      each_lane<kWidth>([&](int i) {
        const float d = x[i] - others.peak, exp = quick_exp(d);
        others.mass += exp;
        others.moment = fmaf(exp, floored(d), others.moment);
      });
    });
  }
  float peak = others.peak;
  team.max(peak);
  team.max(others.earlier);
  others.raise_peak(peak);
  team.sum(others.mass, others.moment);
  if (row >= op.rows || team.rank() != 0) return;
  if (!valid) return fail_on_label();
  op.finish(row, others, at_label);
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    log_probs_backward_kernel(const LogProbsBackward op, Team team) {
  const int64_t row = team.index(blockIdx.x);
  if (row >= op.rows) return;
  const int label = op.labels[row] >= 0 && op.labels[row] < op.classes ? op.labels[row] : -1;
  const auto slopes = op.slopes(row);
  stream<kWidth>(op, team, row, [&](int first, Piece piece, const Floats<kWidth>& stored) {
    const int label_lane = label - first - piece.at;
    const auto dx = lanes<kWidth>([&](int i) {
      const float z = op.capped(stored[i]), log_p = z - slopes.lse;
      const float slope = i == label_lane ? slopes.of_label : slopes.at(log_p, quick_exp(log_p));
      return op.capped.backward(slope, z);
    });
    write(op.logits + (row * op.stride + first), piece, dx);
  });
}

APEX_LAYER_KERNEL(log_probs)(const Call& call) {
  const LogProbsForward op(call);
  const auto queue = [&](auto width) {
    const Team team(op.classes, kHeld * width);
    launch(log_probs_kernel<width>, team.blocks_for(op.rows), call, op, team);
  };
  with_width(queue, op.logits);
}

APEX_LAYER_KERNEL(log_probs_backward)(const Call& call) {
  const LogProbsBackward op(call);
  const auto queue = [&](auto width) {
    const Team team(op.classes, kHeld * width);
    launch(log_probs_backward_kernel<width>, team.blocks_for(op.rows), call, op, team);
  };
  with_width(queue, op.logits);
}

}  // namespace
}  // namespace apex_adapt::cuda
