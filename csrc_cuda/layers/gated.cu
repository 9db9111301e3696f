// SwiGLU and GeGLU. A team takes one strip of one row, and each thread kSlots pieces of that.
#include "csrc_common/layers/gated.h"
#include "csrc_cuda/row.cuh"

namespace apex_adapt::cuda {
namespace {

constexpr int kSlots = 2;

template <int kWidth>
struct Strip {
  int64_t row;
  int first;  // its first column
  Share<kWidth, kSlots> share;

  static APEX_INLINE int length(const Team& team) { return team.size() * kSlots * kWidth; }

  static APEX_INLINE int64_t per_row(const Gated& op, const Team& team) {
    return divide_up(op.width, length(team));
  }

  __device__ __forceinline__ Strip(const Gated& op, const Team& team)
      : row(team.index(blockIdx.x) / per_row(op, team)),
        first((team.index(blockIdx.x) - row * per_row(op, team)) * length(team)),
        share(team, row < op.rows ? op.width - first : 0) {}

  __device__ __forceinline__ Row<kWidth, kSlots> of(Rows rows) const {
    return {rows[row] + first, share};
  }
};

// Calls `visit(activation, lane)` for each lane, with one branch for all of them.
template <int kWidth, class Visit>
__device__ __forceinline__ void each_lane_for(Gate activation, Visit visit) {
  const auto all = [&](Gate known) { each_lane<kWidth>([&](int lane) { visit(known, lane); }); };
  if (activation == Gate::silu) return all(Gate::silu);
  activation == Gate::gelu ? all(Gate::gelu) : all(Gate::exact_gelu);
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 4) gated_kernel(const GatedForward op, Team team) {
  const Strip<kWidth> strip(op, team);
  const auto gates = strip.of(op.inputs.gate), ups = strip.of(op.inputs.up);
  strip.share.each_held([&](Piece piece) {
    const auto gate = gates[piece];
    auto y = ups[piece];
    each_lane_for<kWidth>(op.activation,
                          [&](Gate known, int i) { y[i] *= activate(known, gate[i]).value; });
    write(op.y + (strip.row * op.width + strip.first), piece, y);
  });
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    gated_backward_kernel(const GatedBackward op, Team team) {
  const Strip<kWidth> strip(op, team);
  const auto dys = strip.of(op.dy), gates = strip.of(op.inputs.gate), ups = strip.of(op.inputs.up);
  strip.share.each_held([&](Piece piece) {
    const auto dy = dys[piece], gate = gates[piece], up = ups[piece];
    Floats<kWidth> dgate, dup, y;
    each_lane_for<kWidth>(op.activation, [&](Gate known, int i) {
      const Activated<float> activated = activate(known, gate[i]);
      dgate[i] = dy[i] * up[i] * activated.slope;
      dup[i] = dy[i] * activated.value;
      y[i] = up[i] * activated.value;
    });
    write(op.gradients.gate[strip.row] + strip.first, piece, dgate);
    write(op.gradients.up[strip.row] + strip.first, piece, dup);
    if (op.y) write(op.y + (strip.row * op.width + strip.first), piece, y);
  });
}

// A small team leaves few threads idle in a row's last strip.
template <int kWidth, class Op>
void queue(void (*kernel)(Op, Team), const Call& call, const Op& op) {
  const Team team(op.width, kSlots * kWidth, kWarp);
  launch(kernel, team.blocks_for(op.rows * Strip<kWidth>::per_row(op, team)), call, op, team);
}

APEX_LAYER_KERNEL(gated)(const Call& call) {
  const GatedForward op(call);
  with_width([&](auto width) { queue<width>(gated_kernel<width>, call, op); }, op.y);
}

APEX_LAYER_KERNEL(gated_backward)(const Call& call) {
  const GatedBackward op(call);
  with_width([&](auto width) { queue<width>(gated_backward_kernel<width>, call, op); },
             op.dy.first);
}

}  // namespace
}  // namespace apex_adapt::cuda
