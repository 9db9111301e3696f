// Bias and activation. A thread keeps to one piece of columns, and takes kHeld rows at a time.
#include "csrc_common/layers/bias_act.h"
#include "csrc_cuda/columns.cuh"

namespace apex_adapt::cuda {
namespace {

// A block takes one strip of columns, and every so-manyth run of rows: its band.
template <int kWidth>
struct Tile {
  int band, first_column;
  Piece piece;

  static APEX_INLINE int strips(const Team& team, int width) {
    return divide_up(width, team.size() * kWidth);
  }

  __device__ __forceinline__ Tile(const Team& team, int width)
      : band(blockIdx.x / strips(team, width)),
        first_column(blockIdx.x % strips(team, width) * team.size() * kWidth) {
    const int at = first_column + team.rank() * kWidth;
    piece = {at, width - at};
  }
};

// Calls `visit(slot, offset)` for the kHeld rows from `first` on.
template <class Op, class Visit>
__device__ __forceinline__ void each_row(const Op& op, int64_t first, Visit visit) {
#pragma unroll
  for (int slot = 0; slot < kHeld; ++slot) {
    if (first + slot < op.rows) visit(slot, (first + slot) * op.width);
  }
}

// The floats `of(activation, lane)`, with one branch for all the lanes.
template <int kWidth, class Function>
__device__ __forceinline__ Floats<kWidth> lanes_for(Activation activation, Function of) {
  const auto all = [&](Activation known) {
    return lanes<kWidth>([&](int lane) { return of(known, lane); });
  };
  if (activation == Activation::relu) return all(Activation::relu);
  if (activation == Activation::sigmoid) return all(Activation::sigmoid);
  return activation == Activation::gelu ? all(Activation::gelu) : all(Activation::exact_gelu);
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 4) bias_act_kernel(const BiasActForward op, Team team) {
  const Tile<kWidth> tile(team, op.width);
  const Piece piece = tile.piece;
  if (piece.left <= 0) return;

  const int64_t first = team.index(tile.band) * kHeld;
  Packet<kWidth> xs[kHeld];
  each_row(op, first, [&](int slot, int64_t at) { xs[slot] = fetch<kWidth>(op.x + at, piece); });
  const auto bias = read<kWidth>(op.bias, piece);
  each_row(op, first, [&](int slot, int64_t at) {
    const auto x = unpack(xs[slot], op.x.dtype);
    write(op.y + at, piece, lanes_for<kWidth>(op.activation, [&](Activation known, int i) {
            return activate(known, x[i] + bias[i]);
          }));
  });
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    bias_act_backward_kernel(const BiasActBackward op, Team team) {
  const Tile<kWidth> tile(team, op.width);
  const Piece piece = tile.piece;
  const int64_t stride = op.partials.bands * team.per_block() * kHeld;
  const auto bias = read<kWidth>(op.bias, piece);

  ColumnSums<kWidth, 1> dbias;
#pragma unroll 1
  for (int64_t top = tile.band * team.per_block() * kHeld; top < op.rows; top += stride) {
    const int64_t first = top + team.index_in_block() * kHeld;
    Packet<kWidth> dys[kHeld], saved[kHeld];
    each_row(op, first, [&](int slot, int64_t at) {
      dys[slot] = fetch<kWidth>(op.dy + at, piece);
      saved[slot] = fetch<kWidth>(op.saved + at, piece);
    });
    each_row(op, first, [&](int slot, int64_t at) {
      const auto dy = unpack(dys[slot], op.dy.dtype), x = unpack(saved[slot], op.saved.dtype);
      const auto dx = lanes_for<kWidth>(op.activation, [&](Activation known, int i) {
        return activate_backward(known, dy[i], x[i], bias[i]);
      });
      write(op.dx + at, piece, dx);
      dbias.add(0, dx);
    });
  }
  float* band = op.partials.data + tile.band * op.width;
  dbias.store(team, band + tile.first_column, op.width - tile.first_column);
}

APEX_LAYER_KERNEL(bias_act)(const Call& call) {
  const BiasActForward op(call);
  const auto queue = [&](auto width) {
    const Team team(op.width, width, kWarp);
    const int bands = team.blocks_for(divide_up(op.rows, kHeld));
    launch(bias_act_kernel<width>, bands * Tile<width>::strips(team, op.width), call, op, team);
  };
  with_width(queue, op.x);
}

APEX_LAYER_KERNEL(bias_act_backward)(const Call& call) {
  BiasActBackward op(call);
  const int64_t bands = count_bands(call, op.rows, op.width);
  op.partials = {bands, call.scratch(bands * op.width)};
  const auto queue = [&](auto width) {
    const Team team(op.width, width, kWarp / 2);  // there are few bands, so strips must be many
    const int blocks = op.partials.bands * Tile<width>::strips(team, op.width);
    launch(bias_act_backward_kernel<width>, blocks, call, op, team);
  };
  with_width(queue, op.saved);
  add_bands(call, op.partials, op.width, op.dbias);
}

}  // namespace
}  // namespace apex_adapt::cuda
