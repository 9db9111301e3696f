// The scaled, masked and causal softmax. Keys that causality hides are written but never read.
#include "csrc_common/layers/softmax.h"
#include "csrc_cuda/row.cuh"

namespace apex_adapt::cuda {
namespace {

// A thread's share of one row of the mask, which has a byte per key.
template <int kWidth>
class Mask {
 public:
  using Bytes = std::conditional_t<kWidth == 8, uint64_t, uint32_t>;

  __device__ __forceinline__ Mask(const uint8_t* row, const Share<kWidth>& share) : row_(row) {
    share.each_held([&](Piece piece) { held_[piece.slot] = load(piece); });
  }

  // Lanes past the row's end count as hidden.
  __device__ __forceinline__ Bytes operator[](Piece piece) const {
    const Bytes beyond = piece.left < kWidth ? ~Bytes{0} << 8 * piece.left : 0;
    return beyond | (piece.is_held() ? held_[piece.slot] : load(piece));
  }

 private:
  __device__ __forceinline__ Bytes load(Piece piece) const {
    if (!row_) return 0;
    const uint8_t* first = row_ + piece.at;
    if (piece.left >= kWidth && reinterpret_cast<uintptr_t>(first) % kWidth == 0) {
      return *reinterpret_cast<const Bytes*>(first);
    }
    Bytes bytes = 0;
    each_lane<kWidth>([&](int i) { bytes |= piece.has(i) ? Bytes{first[i]} << 8 * i : 0; });
    return bytes;
  }

  const uint8_t* row_;
  Bytes held_[kHeld] = {};
};

// Writes `values(piece)` to a row's visible keys, and zeros to the rest.
template <int kWidth, class Values>
__device__ __forceinline__ void write_keys(Array row, const Team& team, int visible, int keys,
                                           Values values) {
  Share<kWidth>(team, keys).each([&](Piece piece) {
    const Piece seen{piece.at, visible - piece.at, piece.slot};
    write(row, piece, seen.left > 0 ? values(seen) : Floats<kWidth>{});
  });
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    softmax_kernel(const SoftmaxForward op, Team team) {
  const int64_t row = team.index(blockIdx.x), start = row * op.keys;
  const int visible = row < op.rows ? visible_keys(op, row) : 0;
  const Share<kWidth> share(team, visible);
  const Row<kWidth> xs(op.x + start, share);
  const Mask<kWidth> mask(op.mask_of(row), share);

  Floats<kWidth> held[kHeld];  // the scores, and later their exponentials
  const auto keep = [&](Piece piece, const Floats<kWidth>& values) {
    if (piece.is_held()) held[piece.slot] = values;
  };
  const auto scores = [&](Piece piece) {
    const auto x = xs[piece];
    const auto hidden = mask[piece];
    return lanes<kWidth>(
        [&](int i) { return hidden >> 8 * i & 255 ? -INFINITY : x[i] * op.scale; });
  };

  float largest = -INFINITY;
  share.each([&](Piece piece) {
    const auto score = scores(piece);
    each_lane<kWidth>([&](int i) { largest = fmaxf(largest, score[i]); });
    keep(piece, score);
  });
  team.max(largest);
  if (largest == -INFINITY) largest = 0;

  const auto exponentials = [&](Piece piece) {
    const auto score = piece.is_held() ? held[piece.slot] : scores(piece);
    return lanes<kWidth>([&](int i) { return quick_exp(score[i] - largest); });
  };
  float total = 0;
  share.each([&](Piece piece) {
    const auto exponential = exponentials(piece);
    each_lane<kWidth>([&](int i) { total += exponential[i]; });
    keep(piece, exponential);
  });
  team.sum(total);
  if (row >= op.rows) return;

  const float factor = total == 0 ? 0 : 1 / total;
  write_keys<kWidth>(op.y + start, team, visible, op.keys, [&](Piece piece) {
    const auto exponential = piece.is_held() ? held[piece.slot] : exponentials(piece);
    return lanes<kWidth>([&](int i) { return exponential[i] * factor; });
  });
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    softmax_backward_kernel(const SoftmaxBackward op, Team team) {
  const int64_t row = team.index(blockIdx.x), start = row * op.keys;
  const int visible = row < op.rows ? visible_keys(op, row) : 0;
  const Share<kWidth> share(team, visible);
  const Row<kWidth> dys(op.dy + start, share), ys(op.y + start, share);

  float projection = 0;
  share.each([&](Piece piece) {
    const auto dy = dys[piece], y = ys[piece];
    each_lane<kWidth>([&](int i) { projection = fmaf(dy[i], y[i], projection); });
  });
  team.sum(projection);
  if (row >= op.rows) return;

  write_keys<kWidth>(op.dx + start, team, visible, op.keys, [&](Piece piece) {
    const auto dy = dys[piece], y = ys[piece];
    return lanes<kWidth>([&](int i) { return op.scale * y[i] * (dy[i] - projection); });
  });
}

APEX_LAYER_KERNEL(softmax)(const Call& call) {
  const SoftmaxForward op(call);
  const auto queue = [&](auto width) {
    const Team team(op.keys, kHeld * width);
    launch(softmax_kernel<width>, team.blocks_for(op.rows), call, op, team);
  };
  with_width(queue, op.x);
}

APEX_LAYER_KERNEL(softmax_backward)(const Call& call) {
  const SoftmaxBackward op(call);
  const auto queue = [&](auto width) {
    const Team team(op.keys, kHeld * width);
    launch(softmax_backward_kernel<width>, team.blocks_for(op.rows), call, op, team);
  };
  with_width(queue, op.y);
}

}  // namespace
}  // namespace apex_adapt::cuda
