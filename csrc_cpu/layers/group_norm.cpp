// A group norm with an optional SiLU. A register holds channels if those are last, and else pixels.
#include "csrc_common/layers/group_norm.h"

#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

constexpr int64_t kFieldsOfAChannel = sizeof(Channel<float>) / sizeof(float);

APEX_INLINE float element(Array array, int64_t index, float absent = 0) {
  return array ? Lanes{index, 1}.load(array)[0] : absent;
}

template <bool kForResult, class Op>
Channel<float> channel_of(const Op& op, int64_t sample, int64_t index) {
  const float weight = element(op.weight, index, 1), bias = element(op.bias, index);
  return op.template channel<kForResult>(sample, index, weight, bias);
}

APEX_INLINE Channel<Floats> in_every_lane(Channel<float> of) {
  const Floats zero{};
  return {zero + of.mean, zero + of.rstd,   zero + of.weight,
          zero + of.bias, zero + of.mean_g, zero + of.mean_gh};
}

// All the channels of one sample, field by field in a task's scratch memory.
class Channels {
 public:
  Channels(float* scratch, int64_t count) : fields_(scratch), count_(count) {}

  template <bool kForResult, class Op>
  void select(const Op& op, int64_t sample) {
    if (sample == sample_) return;
    sample_ = sample;
    for (int64_t index = 0; index < count_; ++index) {
      const Channel<float> of = channel_of<kForResult>(op, sample, index);
      const float values[] = {of.mean, of.rstd, of.weight, of.bias, of.mean_g, of.mean_gh};
      for (int field = 0; field < kFieldsOfAChannel; ++field) {
        fields_[field * count_ + index] = values[field];
      }
    }
  }

  APEX_INLINE Channel<Floats> operator[](Lanes at) const {
    const auto field = [&](int index) LAMBDA_INLINE { return at.load(fields_ + index * count_); };
    return {field(0), field(1), field(2), field(3), field(4), field(5)};
  }

 private:
  float* fields_;
  int64_t count_, sample_ = -1;
};

template <class Op>
APEX_INLINE Floats dy_at(const Op& op, int64_t start, Lanes at) {
  return Op::kBackward ? at.load(op.dy + start) : Floats{};
}

// Its rows are the bands.
template <class Op>
void sum_channels_last(Op op, Task task) {
  Channels channels(task.scratch, op.channels);
  for (int64_t row = task.first; row < task.last; ++row) {
    const int64_t sample = row / op.bands, band = row % op.bands, count = op.pixels_in(band);
    const int64_t first = (sample * op.pixels + band * op.band) * op.channels;
    float *firsts = op.sums(0, sample, band), *seconds = op.sums(1, sample, band);
    clear({firsts, Dtype::float32}, op.channels);
    clear({seconds, Dtype::float32}, op.channels);
    if (Op::kBackward) channels.select<false>(op, sample);
    for (int64_t start = first; start < first + count * op.channels; start += op.channels) {
      sweep(op.channels, [&](Lanes at) LAMBDA_INLINE {
        const auto of = Op::kBackward ? channels[at] : Channel<Floats>{at.load(op.x + first)};
        const Pair<Floats> terms = op.terms(of, at.load(op.x + start), dy_at(op, start, at));
        at.store(firsts, at.load(firsts) + terms.first);
        at.store(seconds, at.load(seconds) + terms.second);
      });
    }
    sweep(op.channels, [&](Lanes at) LAMBDA_INLINE {
      const Pair<Floats> sums{at.load(firsts), at.load(seconds)};
      const Pair<Floats> stored = op.stored(sums, at.load(op.x + first), count);
      at.store(firsts, stored.first);
      at.store(seconds, stored.second);
    });
  }
}

// Its rows are the channels of every sample.
template <class Op>
void sum_channels_first(Op op, Task task) {
  for (int64_t row = task.first; row < task.last; ++row) {
    const int64_t sample = row / op.channels, index = row % op.channels;
    for (int64_t band = 0; band < op.bands; ++band) {
      const int64_t start = row * op.pixels + band * op.band, count = op.pixels_in(band);
      const float first_value = element(op.x, start);
      const Channel<Floats> of = in_every_lane(Op::kBackward ? channel_of<false>(op, sample, index)
                                                             : Channel<float>{first_value});
      Pair<Floats> sums{};
      sweep(count, [&](Lanes at) LAMBDA_INLINE {
        const Pair<Floats> terms = op.terms(of, at.load(op.x + start), dy_at(op, start, at));
        sums = {sums.first + at.padded(terms.first), sums.second + at.padded(terms.second)};
      });
      const auto stored = op.stored({total(sums.first), total(sums.second)}, first_value, count);
      op.sums(0, sample, band)[index] = stored.first;
      op.sums(1, sample, band)[index] = stored.second;
    }
  }
}

template <class Op>
Pair<float> sum_group(const Op& op, int64_t at, float center) {
  Pair<double> sums{};
  for (int64_t index = 0; index < op.per_group; ++index) {
    const int64_t sample = at / op.groups, group = at % op.groups;
    const float weight = element(op.weight, group * op.per_group + index, 1);
    for (int64_t band = 0; band < op.bands; ++band) {
      const Pair<float> terms = op.group_terms(op.part(sample, group, band, index), center, weight);
      sums = {sums.first + terms.first, sums.second + terms.second};
    }
  }
  return {static_cast<float>(sums.first), static_cast<float>(sums.second)};
}

// Its rows are the groups of every sample.
template <class Op>
void join_groups(Op op, Task task) {
  for (int64_t at = task.first; at < task.last; ++at) {
    const float center = op.part(at / op.groups, at % op.groups, 0, 0).first;
    const Pair<float> sums = sum_group(op, at, center);
    if constexpr (Op::kBackward) {
      op.mean_g[at] = sums.first;
      op.mean_gh[at] = sums.second;
    } else {
      const float mean = center + sums.first;
      op.finish(at, mean, sum_group(op, at, mean).second);
    }
  }
}

// Its rows are those of the result.
template <class Op>
void write_result(Op op, Task task) {
  const int64_t width = op.channels_last ? op.channels : op.pixels;
  Channels channels(task.scratch, op.channels);
  for (int64_t row = task.first; row < task.last; ++row) {
    const int64_t start = row * width;
    const auto write = [&](Lanes at, const Channel<Floats>& of) LAMBDA_INLINE {
      at.store(op.result + start, op.result_of(of, at.load(op.x + start), dy_at(op, start, at)));
    };
    if (op.channels_last) {
      channels.select<true>(op, row / op.pixels);
      cover(width, [&](Lanes at) LAMBDA_INLINE { write(at, channels[at]); });
    } else {
      const auto of = in_every_lane(channel_of<true>(op, row / op.channels, row % op.channels));
      cover(width, [&](Lanes at) LAMBDA_INLINE { write(at, of); });
    }
  }
}

template <class Op>
Op run_stages(const Call& call) {
  Op op(call);
  const int64_t scratch = kFieldsOfAChannel * op.channels;
  Work result{op.samples * op.channels, op.pixels, op.result, 0, scratch};
  if (op.channels_last) {
    op.cut_into_bands(call, 128);
    spread<sum_channels_last<Op>>(call, op,
                                  {op.partials.bands, op.band * op.channels, {}, 0, scratch});
    result.rows = op.samples * op.pixels;
    result.width = op.channels;
  } else {
    op.cut_into_bands(call, 1024);
    spread<sum_channels_first<Op>>(call, op, {result.rows, result.width});
  }
  spread<join_groups<Op>>(call, op, {op.samples * op.groups, op.bands * op.per_group});
  spread<write_result<Op>>(call, op, result);
  return op;
}

APEX_LAYER_KERNEL(group_norm)(const Call& call) { run_stages<GroupNormForward>(call); }

APEX_LAYER_KERNEL(group_norm_backward)(const Call& call) {
  const auto op = run_stages<GroupNormBackward>(call);
  add_bands(call, op.partials, 0, op.channels, op.dweight);
  add_bands(call, op.partials, 1, op.channels, op.dbias);
}

}  // namespace
}  // namespace apex_adapt::cpu
