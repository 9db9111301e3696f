// What the kernels that compute a cross entropy share.
#pragma once

#include <float.h>

#include "csrc_cuda/row.cuh"

namespace apex_adapt::cuda {

// The rows of the logits are contiguous, unless the op has a `stride`.
template <class Op, class = void>
constexpr bool kIsSpaced = false;
template <class Op>
constexpr bool kIsSpaced<Op, std::void_t<decltype(Op::stride)>> = true;

template <class Op>
__device__ __forceinline__ int64_t row_stride(const Op& op) {
  if constexpr (kIsSpaced<Op>) {
    return op.stride;
  } else {
    return op.classes;
  }
}

// Calls `visit(first column, piece, logits)`, where the piece counts from that column.
//
// A vocabulary is often odd, which would leave most rows unaligned. So a row's first few elements
// go apart, up to a multiple of kWidth from the start of the tensor.
template <int kWidth, class Op, class Visit>
__device__ __forceinline__ void stream(const Op& op, const Team& team, int64_t row, Visit visit) {
  const int64_t start = row * row_stride(op);
  const int classes = op.classes, tile = team.size() * kHeld * kWidth, head = -start & (kWidth - 1);
#pragma unroll 1
  for (int first = 0, next = head ? head : tile; first < classes; first = next, next += tile) {
    const Share<kWidth> share(team, (next < classes ? next : classes) - first);
    const Row<kWidth> logits(op.logits + (start + first), share);
    share.each_held([&](Piece piece) { visit(first, piece, logits[piece]); });
  }
}

struct LogitSums {
  float peak, sum_exp, sum;  // sum_exp is of exp(logit - peak)
};

// The sums of `logit(stored value)`, which must keep 0 as 0. Every thread of the block must call,
// also one that `reads` no row.
template <int kWidth, class Op, class Logit>
__device__ __forceinline__ LogitSums sum_logits(const Op& op, Team& team, int64_t row, bool reads,
                                                Logit logit) {
  float largest = -FLT_MAX, sum_exp = 0, sum = 0;  // not -inf, from which nothing can be taken
  if (reads) {
    stream<kWidth>(op, team, row, [&](int, Piece piece, Floats<kWidth> x) {
      const float before = largest;
      float part = 0, part_exp = 0;
      each_lane<kWidth>([&](int i) {
        x[i] = logit(x[i]);
        part += x[i];
        if (!piece.has(i)) x[i] = -INFINITY;
        largest = fmaxf(largest, x[i]);
      });
      each_lane<kWidth>([&](int i) { part_exp += quick_exp(x[i] - largest); });
      sum_exp = fmaf(sum_exp, quick_exp(before - largest), part_exp);
      sum += part;
    });
  }
  const float own_largest = largest;
  team.max(largest);
  sum_exp *= quick_exp(own_largest - largest);
  team.sum(sum_exp, sum);
  return {largest, sum_exp, sum};
}

__device__ __forceinline__ void fail_on_label() {
  fail("a label of the cross entropy is negative, or not below the number of classes");
}

}  // namespace apex_adapt::cuda
