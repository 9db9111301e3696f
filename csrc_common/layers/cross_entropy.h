// The arguments and the maths of cross entropy. Any size may be 0.
#pragma once

#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

struct CrossEntropy {
  int64_t rows, classes, stride;  // the stride is that of the rows of `logits`
  float smoothing;
  int64_t padding_idx;
  Array logits;
  const int64_t* labels;

  explicit CrossEntropy(const Call& call) {
    rows = call["logits"].size(0);
    classes = call["logits"].size(1);
    smoothing = call["smoothing"].number;
    padding_idx = call["padding_idx"].integer;
    const Rows spaced = call["logits"].rows(rows, classes);
    logits = spaced.first;
    stride = spaced.stride;
    labels = call["labels"].int64s(rows);
  }

  // From a row's largest logit, log(sum(exp(x - largest))), sum(x), and the label's logit.
  APEX_INLINE float loss_of(float largest, float log_sum, float sum, float at_label) const {
    const float plain = (largest - at_label) + log_sum;
    const float uniform = (largest - sum / classes) + log_sum;
    return smoothing == 0 ? plain : (1 - smoothing) * plain + smoothing * uniform;
  }
};

struct CrossEntropyForward : CrossEntropy {
  float* loss;
  float* lse;

  explicit CrossEntropyForward(const Call& call) : CrossEntropy(call) {
    logits = call["logits"].floats(rows * classes);  // These rows must be contiguous.
    loss = call["loss"].float32s(rows);
    lse = call["lse"].float32s(rows);
  }

  APEX_INLINE void finish(int64_t row, float largest, float sum_exp, float sum, float at) const {
    const float log_sum = logf(sum_exp);
    loss[row] = loss_of(largest, log_sum, sum, at);
    lse[row] = largest + log_sum;
  }
};

// Its labels are to compare with, not to index by: they are not checked again.
struct CrossEntropyBackward : CrossEntropy {
  const float* dloss;
  const float* lse;
  Array dx;

  explicit CrossEntropyBackward(const Call& call) : CrossEntropy(call) {
    logits = call["logits"].floats(rows * classes);  // These rows must be contiguous.
    dloss = call["dloss"].float32s(rows);
    lse = call["lse"].float32s(rows);
    dx = call["dx"].floats(rows * classes, logits.dtype);
  }
};

}  // namespace
}  // namespace apex_adapt
