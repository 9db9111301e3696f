// LayerNorm and RMSNorm.
#include "csrc_common/layers/norm.h"
#include "csrc_cuda/columns.cuh"

namespace apex_adapt::cuda {
namespace {

// Forward: a team reads its row once, and makes every pass over registers.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, 4) norm_kernel(const NormForward op, Team team) {
  const int64_t row = team.index(blockIdx.x), start = row * op.width;
  const Share<kWidth> share(team, row < op.rows ? op.width : 0);
  if (op.residual) {  // each thread then reads its own sums back, rounded, from the cache
    const Row<kWidth> xs(op.x + start, share), residuals(op.residual + start, share);
    share.each([&](Piece piece) {
      const auto x = xs[piece], residual = residuals[piece];
      write(op.sum + start, piece, lanes<kWidth>([&](int i) { return x[i] + residual[i]; }));
    });
  }
  const Row<kWidth> xs((op.residual ? op.sum : op.x) + start, share);
  const float width = op.width;

  float mean = 0;
  if (op.mean) {
    share.each([&](Piece piece) {
      const auto x = xs[piece];
      each_lane<kWidth>([&](int i) { mean += x[i]; });
    });
    team.sum(mean);
    mean /= width;
  }

  // The deviations' own sum is what rounding took from the mean, which matters if that is large.
  float residue = 0, squares = 0;
  share.each([&](Piece piece) {
    const auto x = xs[piece];
    each_lane<kWidth>([&](int i) {
      const float deviation = piece.has(i) ? x[i] - mean : 0;
      residue += deviation;
      squares = fmaf(deviation, deviation, squares);
    });
  });
  team.sum(residue, squares);
  residue = op.mean ? residue / width : 0;
  const float variance = squares / width - residue * residue;
  const float rstd = 1 / sqrtf((variance < 0 ? 0 : variance) + op.eps), shift = -residue * rstd;

  if (row < op.rows && team.rank() == 0) {
    if (op.mean) op.mean[row] = mean + residue;
    op.rstd[row] = rstd;
  }
  share.each([&](Piece piece) {
    const auto x = xs[piece], w = read<kWidth>(op.weight, piece, 1);
    const auto b = read<kWidth>(op.bias, piece);
    write(op.y + start, piece,
          lanes<kWidth>([&](int i) { return fmaf(fmaf(x[i] - mean, rstd, shift), w[i], b[i]); }));
  });
}

// Backward makes one pass over memory. A block stays for many rows of one strip of columns, with
// the parameters' gradients in registers.
//
// dx needs two sums over its whole row. Where that is wider than a strip, a kernel of their own
// comes first, which costs a second read.
constexpr int kBlock = 512, kEach = kStrip / kBlock;

struct RowSums {
  float plain = 0, projected = 0;  // of dy * weight, and of that times the normalized input

  __device__ __forceinline__ void add(float dh, float h) {
    plain += dh;
    projected = fmaf(dh, h, projected);
  }
};

__device__ __forceinline__ RowSums* row_sums_of(const NormBackward& op) {
  const int64_t after_columns = op.count_sums() * op.partials.bands * op.width;
  return reinterpret_cast<RowSums*>(op.partials.data + after_columns);
}

// The loads for one row's columns from `first` on. Past the row's end, dy is 0 and h is finite.
template <int kWidth, int kSlots>
struct Inputs {
  Share<kWidth, kSlots> share;
  Row<kWidth, kSlots> dy, saved;
  float mean = 0, rstd = 0;

  __device__ __forceinline__ Inputs(const NormBackward& op, const Team& team, int64_t row,
                                    int first)
      : share(team, row < op.rows ? op.width - first : 0),
        dy(op.dy + (row * op.width + first), share),
        saved(op.saved + (row * op.width + first), share) {
    if (row >= op.rows) return;
    if (op.mean && !op.from_output) mean = op.mean[row];
    rstd = op.rstd[row];
  }

  __device__ __forceinline__ Floats<kWidth> h(const NormBackward& op, int first, Piece piece,
                                              const Floats<kWidth>& w) const {
    const auto x = saved[piece];
    if (!op.from_output) return lanes<kWidth>([&](int i) { return (x[i] - mean) * rstd; });
    const auto b = read<kWidth>(op.bias + first, piece);
    return lanes<kWidth>([&](int i) { return piece.has(i) ? op.recover(x[i], w[i], b[i]) : 0; });
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    wide_rows_kernel(const NormBackward op, Team team) {
  constexpr int kSlots = 2;
  RowSums sums;
#pragma unroll 1
  for (int first = 0; first < op.width; first += kThreads * kSlots * kWidth) {
    const Inputs<kWidth, kSlots> in(op, team, blockIdx.x, first);
    in.share.each_held([&](Piece piece) {
      const auto w = read<kWidth>(op.weight + first, piece, 1);
      const auto dy = in.dy[piece], h = in.h(op, first, piece, w);
      each_lane<kWidth>([&](int i) { sums.add(dy[i] * w[i], h[i]); });
    });
  }
  team.sum(sums.plain, sums.projected);
  if (threadIdx.x == 0) row_sums_of(op)[blockIdx.x] = sums;
}

template <int kWidth, bool kAddsResidual>
__global__ void __launch_bounds__(kBlock, 1)
    norm_backward_kernel(const NormBackward op, Team team, float per_column) {
  constexpr int kSlots = kEach / kWidth;
  constexpr bool kLoadsAhead = kWidth == 8;  // wider elements leave no registers for that
  const int bands = op.partials.bands, band = blockIdx.x % bands;
  const int first = blockIdx.x / bands * kStrip, stride = bands * team.per_block();

  // Each thread has its own slots here. The memory is that of ColumnSums, which comes later.
  auto& weights = shared<Floats<kWidth>[kSlots * kBlock]>();
  Share<kWidth, kSlots>(team, op.width - first).each_held([&](Piece piece) {
    weights[piece.slot * kBlock + threadIdx.x] = read<kWidth>(op.weight + first, piece, 1);
  });

  ColumnSums<kWidth, kSlots, kBlock> dweight, dbias;
  Inputs<kWidth, kSlots> in(op, team, team.index(band), first);
#pragma unroll 1
  for (int64_t top = band * team.per_block(); top < op.rows; top += stride) {
    const int64_t row = top + team.index_in_block();
    if (!kLoadsAhead) in = {op, team, row, first};
    const auto share = in.share;
    const float rstd = in.rstd;
    Floats<kWidth> h[kSlots], dh[kSlots];
    RowSums sums;
    share.each_held([&](Piece piece) {
      const int k = piece.slot;
      const auto dy = in.dy[piece], w = weights[k * kBlock + threadIdx.x];
      h[k] = in.h(op, first, piece, w);
      dh[k] = lanes<kWidth>([&](int i) { return dy[i] * w[i]; });
      each_lane<kWidth>([&](int i) { sums.add(dh[k][i], h[k][i]); });
      dweight.add(k, lanes<kWidth>([&](int i) { return dy[i] * h[k][i]; }));
      dbias.add(k, dy);
    });
    if (kLoadsAhead) in = {op, team, row + stride, first};

    if (op.width > kStrip) {
      sums = row_sums_of(op)[row];
    } else {
      team.sum(sums.plain, sums.projected);
    }
    const float shift = op.centered ? -sums.plain * per_column : 0;
    const float slope = -sums.projected * per_column;
    share.each_held([&](Piece piece) {
      const int k = piece.slot;
      const int64_t start = row * op.width + first;
      auto dx = lanes<kWidth>([&](int i) { return rstd * fmaf(h[k][i], slope, dh[k][i] + shift); });
      if (kAddsResidual) {
        const auto dsum = unpack(fetch<kWidth>(op.dsum + start, piece), op.dsum.dtype);
        each_lane<kWidth>([&](int i) { dx[i] += dsum[i]; });
      }
      write(op.dx + start, piece, dx);
    });
  }

  float* partials = op.partials.data + band * op.width + first;
  if (op.dweight) dweight.store(team, partials, op.width - first);
  if (op.dbias) dbias.store(team, partials + bands * op.width, op.width - first);
}

void forward(const Call& call, const NormForward& op) {
  const auto queue = [&](auto width) {
    const Team team(op.width, kHeld * width);
    launch(norm_kernel<width>, team.blocks_for(op.rows), call, op, team);
  };
  with_width(queue, op.x, op.residual, op.sum, op.y);
}

void backward(const Call& call, NormBackward op) {
  const int64_t bands = count_bands(call, op.rows, op.width);
  op.partials = {bands, call.scratch(op.count_sums() * bands * op.width + 2 * op.rows)};
  const auto queue = [&](auto width) {
    const int strips = divide_up(op.width, kStrip);
    if (strips > 1) launch(wide_rows_kernel<width>, op.rows, call, op, Team(op.width, width));
    const Grid grid(op.partials.bands * strips, kBlock);
    const auto kernel =
        op.dsum ? norm_backward_kernel<width, true> : norm_backward_kernel<width, false>;
    launch(kernel, grid, call, op, Team(op.width, kEach, kBlock), 1.0f / op.width);
  };
  with_width(queue, op.dy, op.dsum, op.saved, op.dx);
  if (op.dweight) add_bands(call, op.partials, op.width, op.dweight, op.dbias);
}

APEX_LAYER_KERNEL(norm)(const Call& call) { forward(call, {call, false}); }
APEX_LAYER_KERNEL(add_norm)(const Call& call) { forward(call, {call, true}); }
APEX_LAYER_KERNEL(norm_backward)(const Call& call) { backward(call, {call, false}); }
APEX_LAYER_KERNEL(add_norm_backward)(const Call& call) { backward(call, {call, true}); }

}  // namespace
}  // namespace apex_adapt::cuda
