// The loss of a chunk of logits, and their gradient in their place. A team streams through its row
// twice, and each thread overwrites only what it has just read.
#include "csrc_common/layers/logit_loss.h"
#include "csrc_cuda/logits.cuh"

namespace apex_adapt::cuda {
namespace {

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    logit_loss_kernel(const LogitLoss op, Team team) {
  const int64_t row = team.index(blockIdx.x);
  const int64_t label = row < op.rows ? op.labels[row] : op.padding_idx;
  const bool counts = label != op.padding_idx, valid = counts && label >= 0 && label < op.classes;
  const float at_label = valid ? span_of(op.logits + (row * op.stride + label)).load(0) : 0;
  const auto capped = [&](float stored) { return op.capped(stored); };
  const LogitSums of = sum_logits<kWidth>(op, team, row, counts, capped);
  __syncthreads();  // the label's logit must be read before another thread overwrites it
  if (row >= op.rows) return;

  const auto totals = op.finish(row, of.peak, of.sum_exp, of.sum, capped(at_label));
  if (team.rank() == 0) {
    op.loss[row] = counts ? totals.loss : 0;
    if (counts && !valid) return fail_on_label();
  }
  if (!op.dloss) return;
  const float elsewhere = op.target(false), of_label = op.target(true);
  stream<kWidth>(op, team, row, [&](int first, Piece piece, const Floats<kWidth>& stored) {
    const int label_lane = label - first - piece.at;
    const auto dx = lanes<kWidth>([&](int i) {
      const float x = capped(stored[i]), target = i == label_lane ? of_label : elsewhere;
      return op.gradient(totals, x, quick_exp(x - totals.largest), target);
    });
    write(op.logits + (row * op.stride + first), piece, counts ? dx : Floats<kWidth>{});
  });
}

APEX_LAYER_KERNEL(logit_loss)(const Call& call) {
  const LogitLoss op(call);
  const auto queue = [&](auto width) {
    const Team team(op.classes, kHeld * width);
    launch(logit_loss_kernel<width>, team.blocks_for(op.rows), call, op, team);
  };
  with_width(queue, op.logits);
}

}  // namespace
}  // namespace apex_adapt::cuda
