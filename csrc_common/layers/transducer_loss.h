// The arguments and the maths of the transducer loss. See layers/_transducer_loss.py for the terms.
//
// Lengths, offsets and labels are checked before the op. Should a wrong one arrive all the same,
// its sequence's loss is NaN, and nothing is read through it.
#pragma once

#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

APEX_INLINE float log_add_exp(float a, float b) {
  if (a == -INFINITY) return b;
  return (a > b ? a : b) + log1pf(expf(-fabsf(a - b)));
}

struct Sequence {
  int frames, states;  // both 0 if its lengths are out of range
  int64_t first_cell;
  int64_t first_row, rows_per_frame;  // of the logits
};

// A place in the lattices, [batch, frames, states].
struct Cell {
  bool is_inside;  // its sequence's lengths
  bool is_last_frame, is_last_state;
  int64_t first_cell;
  int64_t row;  // of the logits, or -1 if they are packed and have none for it
  int label;    // that leads to the next state, or -1
};

struct Transducer {
  int64_t batch, frames, states, cells, rows, classes, blank;
  Array logits;
  const int32_t *labels, *f_len, *y_len;
  const int64_t* offsets;  // where each sequence's rows end, if they are packed
  float *alpha, *beta;

  explicit Transducer(const Call& call) {
    batch = call["beta"].size(0);
    frames = call["beta"].size(1);
    states = call["beta"].size(2);
    cells = batch * frames * states;
    offsets = call["offsets"].int64s(batch);
    rows = call["offsets"].is_given() ? call["logits"].size(0) : cells;
    classes = call["logits"].size(1);
    blank = call["blank"].integer;
    check_range(blank, classes, "blank", "classes");
    logits = call["logits"].floats(rows * classes);
    labels = call["labels"].int32s(batch * (states - 1));
    f_len = call["f_len"].int32s(batch);
    y_len = call["y_len"].int32s(batch);
    alpha = call["alpha"].float32s(cells);
    beta = call["beta"].float32s(cells);
  }

  APEX_INLINE Sequence sequence(int64_t index) const {
    const int64_t first_cell = index * frames * states;
    const Sequence none{0, 0, first_cell, first_cell, states};
    const int length = f_len[index], count = y_len[index];
    if (length < 1 || length > frames || count < 0 || count >= states) return none;
    if (!offsets) return {length, count + 1, first_cell, first_cell, states};
    const int64_t own = int64_t{length} * (count + 1), end = offsets[index];
    if (end < own || end > rows) return none;
    return {length, count + 1, first_cell, end - own, count + 1};
  }

  APEX_INLINE Cell cell(int64_t index) const {
    const int64_t of_batch = index / (frames * states);
    const Sequence of = sequence(of_batch);
    const int64_t t = (index - of.first_cell) / states, u = index - of.first_cell - t * states;
    if (t >= of.frames || u >= of.states) return {false, false, false, 0, offsets ? -1 : index, -1};
    const bool is_last_state = u == of.states - 1;
    const int label = is_last_state ? -1 : labels[of_batch * (states - 1) + u];
    return {true,
            t == of.frames - 1,
            is_last_state,
            of.first_cell,
            of.first_row + t * of.rows_per_frame + u,
            0 <= label && label < classes ? label : -1};
  }
};

struct TransducerForward : Transducer {
  float* loss;
  float *lse, *at_blank, *at_label;  // each cell's log-sum-exp, and two of its logits

  explicit TransducerForward(const Call& call) : Transducer(call) {
    loss = call["loss"].float32s(batch);
    lse = call.scratch(3 * cells);
    at_blank = lse + cells;
    at_label = at_blank + cells;
  }

  // Needs the cells before it, in frames and in states.
  APEX_INLINE void fill_alpha(const Sequence& of, int t, int u) const {
    const int64_t at = of.first_cell + t * states + u;
    const float by_blank = t ? alpha[at - states] + at_blank[at - states] : -INFINITY;
    const float by_label = u ? alpha[at - 1] + at_label[at - 1] : -INFINITY;
    alpha[at] = (t || u ? log_add_exp(by_blank, by_label) : 0) - lse[at];
  }

  // Needs the cells after it.
  APEX_INLINE void fill_beta(const Sequence& of, int t, int u) const {
    const int64_t at = of.first_cell + t * states + u;
    const bool is_last_frame = t == of.frames - 1, is_last_state = u == of.states - 1;
    const float rest = !is_last_frame ? beta[at + states] : is_last_state ? 0 : -INFINITY;
    const float by_label = is_last_state ? -INFINITY : (at_label[at] - lse[at]) + beta[at + 1];
    beta[at] = log_add_exp((at_blank[at] - lse[at]) + rest, by_label);
  }

  APEX_INLINE void finish(int64_t index, const Sequence& of) const {
    loss[index] = of.frames ? -beta[of.first_cell] : NAN;
  }
};

struct TransducerBackward : Transducer {
  const float* dloss;
  Array dx;

  explicit TransducerBackward(const Call& call) : Transducer(call) {
    dloss = call["dloss"].float32s(batch);
    dx = call["dx"].floats(rows * classes, logits.dtype);
  }

  // dx = dloss * (exp(x + any) - exp(x + blank) at the blank - exp(x + label) at the label).
  struct Gradient {
    float dloss, any, blank, label;
  };

  APEX_INLINE Gradient gradient(int64_t at, const Cell& cell) const {
    const float before = alpha[at] - beta[cell.first_cell];
    const float rest = !cell.is_last_frame ? beta[at + states] : cell.is_last_state ? 0 : -INFINITY;
    return {dloss[at / (frames * states)], before + beta[at], before + rest,
            cell.is_last_state ? -INFINITY : before + beta[at + 1]};
  }

  // The gradient of the blank's or the label's logit, x. One column may be both.
  APEX_INLINE float gradient_at(int64_t column, float x, const Gradient& of, int label) const {
    const float by_blank = column == blank ? expf(x + of.blank) : 0;
    const float by_label = column == label ? expf(x + of.label) : 0;
    return of.dloss * (expf(x + of.any) - by_blank - by_label);
  }
};

}  // namespace
}  // namespace apex_adapt
