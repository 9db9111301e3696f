// What the kernels that compute a cross entropy share.
#pragma once

#include "csrc_common/layers/cross_entropy.h"
#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

inline void check_labels(const CrossEntropy& op) {
  for (int64_t row = 0; row < op.rows; ++row) {
    const int64_t label = op.labels[row];
    if (label != op.padding_idx) check_range(label, op.classes, "label", "classes");
  }
}

struct LogitSums {
  float peak = -INFINITY, sum_exp = 0, sum = 0;  // sum_exp is of exp(logit - peak)
};

// The sums of `logit(stored value)`. A row may be larger than the cache, so it is taken a block at
// a time, rescaling the sum so far.
template <class Logit>
APEX_INLINE LogitSums sum_logits(Array row, int64_t classes, Logit logit) {
  constexpr int64_t kBlock = 2048;
  LogitSums sums;
  for (int64_t start = 0; start < classes; start += kBlock) {
    const Array block = row + start;
    const int64_t length = classes - start < kBlock ? classes - start : kBlock;
    Floats peaks = Floats{} + sums.peak;
    sums.sum += sum(length, [&](Lanes at) LAMBDA_INLINE {
      const Floats x = logit(at.load(block));
      peaks = larger(at.padded(x, -INFINITY), peaks);
      return x;
    });
    const float raised = largest(peaks), shift = raised == -INFINITY ? 0 : raised;
    const float of_block = sum(length, [&](Lanes at) LAMBDA_INLINE {
      at.prefetch(block + length);
      return Math<Floats>::exp(logit(at.load(block)) - shift);
    });
    sums.sum_exp = sums.sum_exp * expf(sums.peak - shift) + of_block;
    sums.peak = raised;
  }
  return sums;
}

}  // namespace
}  // namespace apex_adapt::cpu
