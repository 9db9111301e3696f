// Rotary embedding. A team takes a few heads of one token, which share a row of the tables.
#include "csrc_common/layers/rotary.h"
#include "csrc_cuda/row.cuh"

namespace apex_adapt::cuda {
namespace {

constexpr int kHeads = 4;

// The teams of one token of one sample: the queries' and then the keys'.
APEX_INLINE int64_t count_groups(const Rotary& op) {
  return divide_up(op.queries.count, kHeads) + divide_up(op.keys.count, kHeads);
}

template <int kWidth>
struct Turns {
  Floats<kWidth> cos, sin;

  __device__ __forceinline__ Turns(const Rotary& op, int64_t start, Piece piece)
      : cos(read<kWidth>(op.cos + start, piece)), sin(read<kWidth>(op.sin + start, piece)) {
    if (op.sin) return;
    // sincosf would reduce a large angle through local memory.
    each_lane<kWidth>([&](int i) {
      const double turns = cos[i] * (0.5 / M_PI);
      sincospif(2 * static_cast<float>(turns - rint(turns)), &sin[i], &cos[i]);
    });
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 2) rotary_kernel(const Rotary op, Team team) {
  const int64_t groups = count_groups(op), index = team.index(blockIdx.x);
  const int64_t vector = index / groups, token = vector / op.batch;
  if (token >= op.tokens) return;
  if (index == 0) {
#pragma unroll 1
    for (int64_t i = team.rank(); i < op.offset_count; i += team.size()) {
      if (!op.is_in_order(i)) return fail("cu_seqlens must rise from 0 to the number of tokens");
    }
  }
  const int64_t sample = vector - token * op.batch, position = op.position(token);
  if (position >= op.positions) return fail("a sequence is longer than the rotary table");
  const int64_t table = sample * op.table_stride + position * op.rotated;

  const int64_t group = index - vector * groups, of_queries = divide_up(op.queries.count, kHeads);
  const Heads of = group < of_queries ? op.queries : op.keys;
  const int64_t first = (group < of_queries ? group : group - of_queries) * kHeads;
  const Array x = of.x + of.x_strides(token, sample, first);
  const Array y = of.y + of.y_strides(token, sample, first);
  const int heads = of.count - first < kHeads ? of.count - first : kHeads;
  const int rotated = op.rotated, half = rotated / static_cast<int>(2 * op.parts);

#pragma unroll 1
  for (int low = 0, high = half; low < rotated; low += 2 * half, high += 2 * half) {
    Share<kWidth>(team, half).each_from(0, [&](Piece piece) {
      Packet<kWidth> lows[kHeads], highs[kHeads];
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        if (head >= heads) continue;
        lows[head] = fetch<kWidth>(x + (head * of.x_strides.third + low), piece);
        highs[head] = fetch<kWidth>(x + (head * of.x_strides.third + high), piece);
      }
      const Turns<kWidth> of_a(op, table + low, piece);
      const Turns<kWidth> of_b(op, table + high, piece);
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        if (head >= heads) continue;
        auto a = unpack(lows[head], x.dtype), b = unpack(highs[head], x.dtype);
        each_lane<kWidth>([&](int i) {
          op.turn(a[i], b[i], of_a.cos[i], of_a.sin[i], of_b.cos[i], of_b.sin[i]);
        });
        write(y + (head * of.y_strides.third + low), piece, a);
        write(y + (head * of.y_strides.third + high), piece, b);
      }
    });
  }

#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
    const Array from = x + (head * of.x_strides.third + rotated);
    const Array to = y + (head * of.y_strides.third + rotated);
    Share<kWidth>(team, op.channels - rotated).each_from(0, [&](Piece piece) {
      write(to, piece, unpack(fetch<kWidth>(from, piece), from.dtype));
    });
  }
}

void run(const Call& call, const Rotary& op) {
  const auto queue = [&](auto width) {
    const Team team(divide_up(op.channels, 2 * op.parts), width);
    const int64_t teams = op.tokens * op.batch * count_groups(op);
    launch(rotary_kernel<width>, team.blocks_for(teams), call, op, team);
  };
  with_width(queue, op.queries.x);
}

APEX_LAYER_KERNEL(rotary)(const Call& call) { run(call, Rotary::of_one_tensor(call)); }
APEX_LAYER_KERNEL(rotary_qk)(const Call& call) { run(call, Rotary::of_queries_and_keys(call)); }

}  // namespace
}  // namespace apex_adapt::cuda
