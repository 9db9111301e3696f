// The focal loss. A team takes a row. The maths outweighs the loads, so one width serves all
// dtypes.
#include "csrc_common/layers/focal_loss.h"
#include "csrc_cuda/row.cuh"

namespace apex_adapt::cuda {
namespace {

constexpr int kWidth = 4, kPiecesPerThread = 4;

__global__ void __launch_bounds__(kThreads, 4)
    focal_loss_kernel(const FocalLossForward op, Team team) {
  const int64_t row = team.index(blockIdx.x);
  float loss = 0;
  if (row < op.rows) {
    const float label = op.labels[row];
    Share<kWidth>(team, op.counted(row)).each_from(0, [&](Piece piece) {
      const Floats<kWidth> x = read<kWidth>(op.logits + row * op.width, piece);
      each_lane<kWidth>([&](int i) {
        if (piece.has(i)) loss += op.term(x[i], piece.at + i - label).loss;
      });
    });
  }
  team.sum(loss);
  if (row < op.rows && team.rank() == 0) op.loss[row] = loss;
}

__global__ void __launch_bounds__(kThreads, 4)
    focal_loss_backward_kernel(const FocalLossBackward op, Team team) {
  const int64_t row = team.index(blockIdx.x);
  if (row >= op.rows) return;
  const float label = op.labels[row], dloss = op.dloss[row];
  const int counted = op.counted(row);
  Share<kWidth>(team, op.width).each_from(0, [&](Piece piece) {
    const Floats<kWidth> x = read<kWidth>(op.logits + row * op.width, piece);
    const auto dx = lanes<kWidth>([&](int i) {
      const int column = piece.at + i;
      return column < counted ? op.term(x[i], column - label).slope * dloss : 0;
    });
    write(op.dx + row * op.width, piece, dx);
  });
}

template <class Op>
void queue(void (*kernel)(Op, Team), const Call& call) {
  const Op op(call);
  const Team team(op.width, kPiecesPerThread * kWidth);
  launch(kernel, team.blocks_for(op.rows), call, op, team);
}

APEX_LAYER_KERNEL(focal_loss)(const Call& call) { queue(focal_loss_kernel, call); }

APEX_LAYER_KERNEL(focal_loss_backward)(const Call& call) {
  queue(focal_loss_backward_kernel, call);
}

}  // namespace
}  // namespace apex_adapt::cuda
