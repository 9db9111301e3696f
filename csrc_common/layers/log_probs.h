// The arguments and the maths of a label's log-probability and of its row's entropy.
#pragma once

#include <float.h>

#include "csrc_common/layers/soft_cap.h"

namespace apex_adapt {
namespace {

// A log-probability to multiply its probability by: 0 * -inf would be NaN.
template <class T>
APEX_INLINE T floored(T log_p) {
  return log_p < -200.0f ? T{} - 200.0f : log_p;
}

// Sums over every class but the label, which would drown the others in a confident row.
struct OtherClasses {
  float peak;                  // the largest logit so far, the label's included
  float earlier = -INFINITY;   // the largest one before the label
  float mass = 0, moment = 0;  // the sums of exp(d) and of d * exp(d), for d = logit - peak

  APEX_INLINE explicit OtherClasses(float at_label) : peak(fmaxf(at_label, -FLT_MAX)) {}

  APEX_INLINE void raise_peak(float to) {
    if (!(to > peak)) return;
    const float factor = expf(peak - to);
    moment = factor * (moment + mass * floored(peak - to));
    mass *= factor;
    peak = to;
  }
};

struct LogProbs {
  int64_t rows, classes, stride;
  SoftCap capped;
  Array logits;
  const int64_t* labels;
  float *log_prob, *entropy, *lse;

  explicit LogProbs(const Call& call) : capped(call) {
    rows = call["logits"].size(0);
    classes = call["logits"].size(1);
    const Rows spaced = call["logits"].rows(rows, classes);
    logits = spaced.first;
    stride = spaced.stride;
    labels = call["labels"].int64s(rows);
    log_prob = call["log_prob"].float32s(rows);
    entropy = call["entropy"].float32s(rows);
    lse = call["lse"].float32s(rows);
  }
};

struct LogProbsForward : LogProbs {
  float* is_top1;

  explicit LogProbsForward(const Call& call)
      : LogProbs(call), is_top1(call["is_top1"].float32s(rows)) {}

  APEX_INLINE void finish(int64_t row, const OtherClasses& others, float at_label) const {
    const float d = at_label - others.peak, own = expf(d);
    const float log_total = log1pf(others.mass + (own - 1));
    log_prob[row] = d - log_total;
    entropy[row] = log_total - (others.moment + own * floored(d)) / (others.mass + own);
    lse[row] = others.peak + log_total;
    is_top1[row] = d == 0 && at_label > others.earlier;
  }
};

// The logits may be a slice of the classes, so a label may lie outside them.
struct LogProbsBackward : LogProbs {
  const float *dlog_prob, *dentropy;

  explicit LogProbsBackward(const Call& call) : LogProbs(call) {
    dlog_prob = call["dlog_prob"].float32s(rows);
    dentropy = call["dentropy"].float32s(rows);
  }

  // The gradient of a scaled logit is p * (of_p + of_log_p * log(p)), but for the label's.
  struct Slopes {
    float lse, of_p, of_log_p, of_label;

    template <class T>
    APEX_INLINE T at(T log_p, T p) const {
      return p * (of_p + of_log_p * floored(log_p));
    }
  };

  APEX_INLINE Slopes slopes(int64_t row) const {
    const float a = dlog_prob[row] * capped.scale, b = dentropy[row] * capped.scale;
    const float own = log_prob[row], of_entropy = expf(own) * (floored(own) + entropy[row]);
    return {lse[row], -a - b * entropy[row], -b, -a * expm1f(own) - b * of_entropy};
  }
};

}  // namespace
}  // namespace apex_adapt
