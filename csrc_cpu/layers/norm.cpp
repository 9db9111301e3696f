// LayerNorm and RMSNorm.
#include "csrc_common/layers/norm.h"

#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

// A norm does so little per element that switching on dtypes would take a third of its time. So it
// is compiled again for the cases where all its arrays are `kOnly`; Dtype::none is any other mix.
template <Dtype kOnly>
APEX_INLINE Array known(Array array) {
  return {array.data, kOnly == Dtype::none ? array.dtype : kOnly};
}

template <class... Arrays>
APEX_INLINE bool all_are(Dtype dtype, Arrays... arrays) {
  return (... && (!arrays || arrays.dtype == dtype));
}

struct Moments {
  float mean, variance;
};

// E[d^2] - E[d]^2 cancels unless d is measured from near the mean. Zero is usually near enough; if
// not, the pass is repeated from the mean that it found.
APEX_INLINE Moments moments(Array x, int64_t width, bool centered) {
  Moments result{};
  for (int pass = 0; pass < 3; ++pass) {
    Floats distances{}, squares{};
    sweep(width, [&](Lanes at) LAMBDA_INLINE {
      const Floats distance = at.padded(at.load(x) - result.mean);
      distances += distance;
      squares += distance * distance;
    });
    const float offset = centered ? total(distances) / width : 0;
    result = {result.mean + offset, total(squares) / width - offset * offset};
    if (offset * offset <= result.variance) break;
  }
  return {result.mean, result.variance < 0 ? 0 : result.variance};
}

template <Dtype kOnly>
void norm_as(NormForward op, Task task) {
  const int64_t width = op.width;
  for (int64_t row = task.first; row < task.last; ++row) {
    Array x = known<kOnly>(op.x) + row * width;
    const Array y = known<kOnly>(op.y) + row * width;
    if (op.residual) {
      const Array residual = known<kOnly>(op.residual) + row * width;
      const Array sum = known<kOnly>(op.sum) + row * width;
      cover(width, [&](Lanes at) LAMBDA_INLINE { at.store(sum, at.load(x) + at.load(residual)); });
      x = sum;
    }
    const Moments of_x = moments(x, width, op.mean);
    const float rstd = op.rstd[row] = 1 / sqrtf(of_x.variance + op.eps);
    if (op.mean) op.mean[row] = of_x.mean;
    cover(width, [&](Lanes at) LAMBDA_INLINE {
      at.prefetch(x + width), at.prefetch(y + width);
      Floats value = (at.load(x) - of_x.mean) * rstd;
      if (op.weight) value *= at.load(known<kOnly>(op.weight));
      at.store(y, op.bias ? value + at.load(known<kOnly>(op.bias)) : value);
    });
  }
}

template <Dtype kOnly>
void norm_backward_as(NormBackward op, Task task) {
  const int64_t width = op.width;
  float* dweight = op.dweight ? start_band(op.partials, 0, task, width) : nullptr;
  float* dbias = op.dbias ? start_band(op.partials, 1, task, width) : nullptr;
  for (int64_t row = task.first; row < task.last; ++row) {
    const Array dy = known<kOnly>(op.dy) + row * width, dx = known<kOnly>(op.dx) + row * width;
    const Array saved = known<kOnly>(op.saved) + row * width;
    const float mean = op.mean ? op.mean[row] : 0, rstd = op.rstd[row];
    const auto weight = [&](Lanes at) LAMBDA_INLINE {
      return op.weight ? at.load(known<kOnly>(op.weight)) : Floats{} + 1;
    };
    const auto normalized = [&](Lanes at, Floats w) LAMBDA_INLINE {
      const Floats value = at.load(saved);
      if (!op.from_output) return (value - mean) * rstd;
      if (!op.weight) return value;
      return op.recover(value, w, op.bias ? at.load(known<kOnly>(op.bias)) : Floats{});
    };

    Floats sum_dh{}, sum_dh_h{};
    sweep(width, [&](Lanes at) LAMBDA_INLINE {
      at.prefetch(dx);
      const Floats g = at.load(dy), w = weight(at), h = at.padded(normalized(at, w));
      sum_dh += g * w;
      sum_dh_h += g * w * h;
      if (dweight) at.store(dweight, at.load(dweight) + g * h);
      if (dbias) at.store(dbias, at.load(dbias) + g);
    });
    const float shift = op.centered ? total(sum_dh) / width : 0, slope = total(sum_dh_h) / width;
    cover(width, [&](Lanes at) LAMBDA_INLINE {
      at.prefetch(dy + width), at.prefetch(saved + width);
      const Floats w = weight(at);
      const Floats value = (at.load(dy) * w - shift - normalized(at, w) * slope) * rstd;
      at.store(dx, op.dsum ? value + at.load(known<kOnly>(op.dsum) + row * width) : value);
    });
  }
}

void norm(NormForward op, Task task) {
  const auto only = [&](Dtype dtype) {
    return all_are(dtype, op.x, op.residual, op.sum, op.weight, op.bias, op.y);
  };
  if (only(Dtype::float32)) return norm_as<Dtype::float32>(op, task);
  if (only(Dtype::bfloat16)) return norm_as<Dtype::bfloat16>(op, task);
  norm_as<Dtype::none>(op, task);
}

void norm_backward(NormBackward op, Task task) {
  const auto only = [&](Dtype dtype) {
    return all_are(dtype, op.dy, op.dsum, op.saved, op.weight, op.bias, op.dx);
  };
  if (only(Dtype::float32)) return norm_backward_as<Dtype::float32>(op, task);
  if (only(Dtype::bfloat16)) return norm_backward_as<Dtype::bfloat16>(op, task);
  norm_backward_as<Dtype::none>(op, task);
}

void forward(const Call& call, const NormForward& op) {
  spread<norm>(call, op, {op.rows, op.width, op.y});
}

void backward(const Call& call, NormBackward op) {
  op.partials = partials_for(call, op.count_sums(), op.rows, op.width);
  spread<norm_backward>(call, op, {op.rows, op.width, op.dx, op.partials.bands});
  add_bands(call, op.partials, 0, op.width, op.dweight);
  add_bands(call, op.partials, 1, op.width, op.dbias);
}

APEX_LAYER_KERNEL(norm)(const Call& call) { forward(call, {call, false}); }
APEX_LAYER_KERNEL(add_norm)(const Call& call) { forward(call, {call, true}); }
APEX_LAYER_KERNEL(norm_backward)(const Call& call) { backward(call, {call, false}); }
APEX_LAYER_KERNEL(add_norm_backward)(const Call& call) { backward(call, {call, true}); }

}  // namespace
}  // namespace apex_adapt::cpu
