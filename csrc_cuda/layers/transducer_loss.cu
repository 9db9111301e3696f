// The transducer loss. A team takes the logits of a cell, and a block one lattice of a sequence.
#include "csrc_common/layers/transducer_loss.h"
#include "csrc_cuda/logits.cuh"

namespace apex_adapt::cuda {
namespace {

constexpr int kWidth = 4;  // serves every dtype, for half the code of two widths

__device__ __forceinline__ Cell cell_of(const Transducer& op, int64_t at) {
  return at < op.cells ? op.cell(at) : Cell{false, false, false, 0, -1, -1};
}

__device__ __forceinline__ float logit(const Transducer& op, const Cell& cell, int64_t column) {
  return span_of(op.logits + (cell.row * op.classes + column)).load(0);
}

__global__ void __launch_bounds__(kThreads, 4)
    transducer_logits_kernel(const TransducerForward op, Team team) {
  const int64_t at = team.index(blockIdx.x);
  const Cell cell = cell_of(op, at);
  const auto as_stored = [](float x) { return x; };
  const LogitSums of = sum_logits<kWidth>(op, team, cell.row, cell.is_inside, as_stored);

  if (at >= op.cells || team.rank() != 0) return;
  op.alpha[at] = op.beta[at] = 0;
  if (!cell.is_inside) return;
  op.lse[at] = of.peak + logf(of.sum_exp);
  op.at_blank[at] = logit(op, cell, op.blank);
  op.at_label[at] = cell.label < 0 ? NAN : logit(op, cell, cell.label);
}

// The cells of an anti-diagonal depend only on the one before, so the threads share them out.
__global__ void __launch_bounds__(kThreads) transducer_lattices_kernel(const TransducerForward op) {
  const int64_t index = blockIdx.x / 2;
  const bool is_beta = blockIdx.x % 2;
  const Sequence of = op.sequence(index);
  for (int diagonal = 0; diagonal < of.frames + of.states - 1; ++diagonal) {
    for (int u = threadIdx.x; u < of.states && u <= diagonal; u += kThreads) {
      const int t = diagonal - u;
      if (t >= of.frames) continue;
      if (is_beta) {
        op.fill_beta(of, of.frames - 1 - t, of.states - 1 - u);
      } else {
        op.fill_alpha(of, t, u);
      }
    }
    __syncthreads();
  }
  if (is_beta && threadIdx.x == 0) op.finish(index, of);
}

__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    transducer_backward_kernel(const TransducerBackward op, Team team) {
  const int64_t at = team.index(blockIdx.x);
  const Cell cell = cell_of(op, at);
  if (cell.row < 0) return;
  const Array dx = op.dx + cell.row * op.classes;
  if (!cell.is_inside) {
    Share<kWidth>(team, op.classes).each_from(0, [&](Piece piece) {
      write(dx, piece, Floats<kWidth>{});
    });
    return;
  }

  const TransducerBackward::Gradient of = op.gradient(at, cell);
  const int blank = op.blank, label = cell.label < 0 ? blank : cell.label;
  const float at_blank = op.gradient_at(blank, logit(op, cell, blank), of, cell.label);
  const float at_label = op.gradient_at(label, logit(op, cell, label), of, cell.label);
  stream<kWidth>(op, team, cell.row, [&](int first, Piece piece, const Floats<kWidth>& x) {
    const auto gradients = lanes<kWidth>([&](int i) {
      const int column = first + piece.at + i;
      const float elsewhere = of.dloss * quick_exp(x[i] + of.any);
      return column == blank ? at_blank : column == label ? at_label : elsewhere;
    });
    write(dx + first, piece, gradients);
  });
}

APEX_LAYER_KERNEL(transducer_loss)(const Call& call) {
  const TransducerForward op(call);
  const Team team(op.classes, kHeld * kWidth);
  launch(transducer_logits_kernel, team.blocks_for(op.cells), call, op, team);
  launch(transducer_lattices_kernel, 2 * op.batch, call, op);
}

APEX_LAYER_KERNEL(transducer_loss_backward)(const Call& call) {
  const TransducerBackward op(call);
  const Team team(op.classes, kHeld * kWidth);
  launch(transducer_backward_kernel, team.blocks_for(op.cells), call, op, team);
}

}  // namespace
}  // namespace apex_adapt::cuda
