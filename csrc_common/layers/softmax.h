// The arguments of the scaled, masked and causal softmax. Any size may be 0.
#pragma once

#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

struct SoftmaxForward {
  int64_t rows, keys, heads, queries;
  float scale;
  bool causal;
  Array x;
  const uint8_t* mask;  // null, or non-zero where a key is hidden
  Strides mask_strides{};
  Array y;

  explicit SoftmaxForward(const Call& call) {
    const Argument& scores = call["x"];
    heads = scores.size(1);
    queries = scores.size(2);
    keys = scores.size(3);
    rows = scores.size(0) * heads * queries;
    scale = call["scale"].number;
    causal = call["causal"].integer;
    x = scores.floats(rows * keys);
    mask = call["mask"].strided_bools({scores.size(0), heads, queries, keys}, mask_strides);
    y = call["y"].floats(rows * keys, x.dtype);
  }

  APEX_INLINE const uint8_t* mask_of(int64_t row) const {
    const int64_t matrix = row / queries;
    return mask ? mask + mask_strides(matrix / heads, matrix % heads, row % queries) : nullptr;
  }
};

struct SoftmaxBackward {
  int64_t rows, keys, queries;
  float scale;
  bool causal;
  Array dy, y, dx;

  explicit SoftmaxBackward(const Call& call) {
    rows = call["y"].count_rows();
    queries = call["y"].size(-2);
    keys = call["y"].size(-1);
    scale = call["scale"].number;
    causal = call["causal"].integer;
    y = call["y"].floats(rows * keys);
    dy = call["dy"].floats(rows * keys, y.dtype);
    dx = call["dx"].floats(rows * keys, y.dtype);
  }
};

// How many of a row's leading keys causality leaves in sight.
template <class Softmax>
APEX_INLINE int64_t visible_keys(const Softmax& op, int64_t row) {
  return op.causal && row % op.queries < op.keys ? row % op.queries + 1 : op.keys;
}

}  // namespace
}  // namespace apex_adapt
