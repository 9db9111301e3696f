// Cross entropy. A team streams through its row once, keeping a running maximum.
#include "csrc_common/layers/cross_entropy.h"
#include "csrc_cuda/logits.cuh"

namespace apex_adapt::cuda {
namespace {

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 4)
    cross_entropy_kernel(const CrossEntropyForward op, Team team) {
  const int64_t row = team.index(blockIdx.x);
  const int64_t label = row < op.rows ? op.labels[row] : op.padding_idx;
  const bool valid = row < op.rows && label >= 0 && label < op.classes;
  const float at_label = valid ? span_of(op.logits + (row * op.classes + label)).load(0) : 0;

  const auto as_stored = [](float x) { return x; };
  const LogitSums of = sum_logits<kWidth>(op, team, row, label != op.padding_idx, as_stored);

  if (row >= op.rows || team.rank() != 0) return;
  if (label == op.padding_idx) {
    op.loss[row] = op.lse[row] = 0;
  } else if (valid) {
    op.finish(row, of.peak, of.sum_exp, of.sum, at_label);
  } else {
    fail_on_label();
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 4)
    cross_entropy_backward_kernel(const CrossEntropyBackward op, Team team) {
  const int64_t row = team.index(blockIdx.x);
  if (row >= op.rows) return;
  const int64_t label = op.labels[row];
  const float dloss = op.dloss[row], lse = op.lse[row];
  const float elsewhere = op.smoothing / op.classes, at_label = elsewhere + (1 - op.smoothing);

  stream<kWidth>(op, team, row, [&](int first, Piece piece, const Floats<kWidth>& x) {
    const int label_lane = label - first - piece.at;
    const auto dx = lanes<kWidth>([&](int i) {
      return dloss * (quick_exp(x[i] - lse) - (i == label_lane ? at_label : elsewhere));
    });
    write(op.dx + (row * op.classes + first), piece,
          label == op.padding_idx ? Floats<kWidth>{} : dx);
  });
}

APEX_LAYER_KERNEL(cross_entropy)(const Call& call) {
  const CrossEntropyForward op(call);
  const auto queue = [&](auto width) {
    const Team team(op.classes, kHeld * width);
    launch(cross_entropy_kernel<width>, team.blocks_for(op.rows), call, op, team);
  };
  with_width(queue, op.logits);
}

APEX_LAYER_KERNEL(cross_entropy_backward)(const Call& call) {
  const CrossEntropyBackward op(call);
  const auto queue = [&](auto width) {
    const Team team(op.classes, kHeld * width);
    launch(cross_entropy_backward_kernel<width>, team.blocks_for(op.rows), call, op, team);
  };
  with_width(queue, op.logits);
}

}  // namespace
}  // namespace apex_adapt::cuda
