// The arguments and the maths of SwiGLU and GeGLU. Any size may be 0.
#pragma once

#include "csrc_common/activations.h"
#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

enum class Gate : int { silu, gelu, exact_gelu };

template <class T>
APEX_INLINE Activated<T> activate(Gate activation, T z) {
  if (activation == Gate::silu) return silu(z);
  return activation == Gate::gelu ? tanh_gelu(z) : exact_gelu(z);
}

struct GateAndUp {
  Rows gate, up;
};

struct Gated {
  int64_t rows, width;
  Gate activation;
  GateAndUp inputs;

  explicit Gated(const Call& call) {
    rows = call["gate"].count_rows();
    width = call["gate"].size(-1) / (call["up"].is_given() ? 1 : 2);
    activation = static_cast<Gate>(call["activation"].choice({"silu", "gelu", "exact_gelu"}));
    inputs = pair_of(call["gate"], call["up"], Dtype::none);
  }

  APEX_INLINE Dtype dtype() const { return inputs.gate.first.dtype; }

  // Two tensors, or the halves of the first.
  GateAndUp pair_of(const Argument& first, const Argument& second, Dtype required) const {
    const Rows gate = first.rows(rows, second.is_given() ? width : 2 * width, required);
    if (second.is_given()) return {gate, second.rows(rows, width, gate.first.dtype)};
    return {gate, {gate.first + width, gate.stride}};
  }
};

struct GatedForward : Gated {
  Array y;

  explicit GatedForward(const Call& call) : Gated(call) {
    y = call["y"].floats(rows * width, dtype());
  }
};

struct GatedBackward : Gated {
  Rows dy;
  GateAndUp gradients;
  Array y;  // forward's result, if that is wanted again

  explicit GatedBackward(const Call& call) : Gated(call) {
    dy = call["dy"].rows(rows, width, dtype());
    gradients = pair_of(call["dgate"], call["dup"], dtype());
    y = call["y"].floats(rows * width, dtype());
  }
};

}  // namespace
}  // namespace apex_adapt
