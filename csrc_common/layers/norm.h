// The arguments of LayerNorm and RMSNorm, with or without a residual added first.
#pragma once

#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

struct NormForward {
  int64_t rows, width;
  float eps;
  Array x, weight, bias, y;
  Array residual{}, sum{};  // if they are there, sum = x + residual is what is normalized
  float* mean;              // null for RMSNorm
  float* rstd;

  NormForward(const Call& call, bool adds) {
    rows = call["x"].count_rows();
    width = call["x"].size(-1);
    eps = call["eps"].number;
    x = call["x"].floats(rows * width);
    weight = call["weight"].floats(width);
    bias = call["bias"].floats(width);
    y = call["y"].floats(rows * width);
    mean = call["mean"].float32s(rows);
    rstd = call["rstd"].float32s(rows);
    if (adds) {
      residual = call["residual"].floats(rows * width);
      sum = call["sum"].floats(rows * width);
    }
  }
};

struct NormBackward {
  int64_t rows, width;
  float eps = 0;
  bool centered, from_output = false;
  Array dy, saved, weight, bias;
  Array dsum{};       // added to dx
  const float* mean;  // null stands for zeros
  const float* rstd;
  Array dx, dweight, dbias;
  Partials partials{};  // dweight's, then dbias's

  NormBackward(const Call& call, bool adds) {
    rows = call["dy"].count_rows();
    width = call["dy"].size(-1);
    centered = call["centered"].integer;
    dy = call["dy"].floats(rows * width);
    saved = call["saved"].floats(rows * width);
    weight = call["weight"].floats(width);
    bias = call["bias"].floats(width);
    mean = call["mean"].float32s(rows);
    rstd = call["rstd"].float32s(rows);
    dx = call["dx"].floats(rows * width);
    dweight = call["dweight"].floats(width);
    dbias = call["dbias"].floats(width);
    require(dweight || !dbias, "a bias comes only with a weight");
    if (adds) {
      dsum = call["dsum"].floats(rows * width);
    } else {
      eps = call["eps"].number;
      from_output = call["from_output"].integer;
    }
  }

  APEX_INLINE int count_sums() const { return bool{dweight} + bool{dbias}; }

  // The normalized input, from y. An absent weight is 1, and an absent bias 0.
  template <class T>
  APEX_INLINE T recover(T y, T w, T b) const {
    const T floor = T{} + eps;
    return (y - b) / (w < 0 ? (w < -floor ? w : -floor) : (w > floor ? w : floor));
  }
};

}  // namespace
}  // namespace apex_adapt
