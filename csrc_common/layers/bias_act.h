// The arguments and the maths of a bias and an activation.
#pragma once

#include "csrc_common/activations.h"
#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

enum class Activation : int { relu, sigmoid, gelu, exact_gelu };

inline Activation activation_of(const Call& call) {
  const int choice = call["activation"].choice({"relu", "sigmoid", "gelu", "exact_gelu"});
  return static_cast<Activation>(choice);
}

struct BiasActForward {
  int64_t rows, width;
  Activation activation;
  Array x, bias, y;

  explicit BiasActForward(const Call& call) {
    rows = call["x"].count_rows();
    width = call["x"].size(-1);
    activation = activation_of(call);
    x = call["x"].floats(rows * width);
    bias = call["bias"].floats(width);
    y = call["y"].floats(rows * width, x.dtype);
  }
};

struct BiasActBackward {
  int64_t rows, width;
  Activation activation;
  Array dy, saved, bias, dx, dbias;
  Partials partials{};

  explicit BiasActBackward(const Call& call) {
    rows = call["saved"].count_rows();
    width = call["saved"].size(-1);
    activation = activation_of(call);
    saved = call["saved"].floats(rows * width);
    dy = call["dy"].floats(rows * width, saved.dtype);
    bias = call["bias"].floats(width);
    dx = call["dx"].floats(rows * width, saved.dtype);
    dbias = call["dbias"].floats(width);
  }
};

template <class T>
APEX_INLINE T activate(Activation activation, T z) {
  if (activation == Activation::relu) return z < 0 ? T{} : z;
  if (activation == Activation::sigmoid) return sigmoid(z);
  return activation == Activation::gelu ? tanh_gelu(z).value : exact_gelu(z).value;
}

template <class T>
APEX_INLINE T activate_backward(Activation activation, T dy, T saved, T bias) {
  if (activation == Activation::relu) return saved <= 0 ? T{} : dy;
  if (activation == Activation::sigmoid) return dy * saved * (1.0f - saved);
  if (activation == Activation::gelu) return dy * tanh_gelu(saved + bias).slope;
  return dy * exact_gelu(saved + bias).slope;
}

}  // namespace
}  // namespace apex_adapt
