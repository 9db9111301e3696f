// The arguments and the maths of a group norm with an optional SiLU.
//
// Each direction has three stages. The first takes two sums of each channel over each band of a
// sample's pixels. The second joins those into two numbers per group, and the third writes the
// result. The sums of the backward pass also add up to the parameters' gradients.
#pragma once

#include "csrc_common/activations.h"
#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

template <class T>
struct Pair {
  T first, second;
};

// What the elements of one channel of one sample share. With h the normalized input and g the
// gradient by h, the last two are the group's means of g and of g * h.
template <class T>
struct Channel {
  T mean, rstd, weight, bias, mean_g, mean_gh;
};

template <bool kIsBackward>
struct GroupNorm {
  static constexpr bool kBackward = kIsBackward;

  int64_t samples, channels, pixels, groups, per_group;
  bool has_silu, channels_last;
  Array x, weight, bias, dy{}, result, dweight{}, dbias{};
  float *mean, *rstd;                           // [samples, groups]
  float *mean_g = nullptr, *mean_gh = nullptr;  // likewise
  int64_t band = 0, bands = 0;                  // pixels in a band, and bands in a sample
  Partials partials{};                          // [2, samples * bands, channels]

  explicit GroupNorm(const Call& call) {
    channels_last = call["channels_last"].integer;
    has_silu = call["silu"].integer;
    samples = call["x"].size(0);
    channels = call["x"].size(channels_last ? 2 : 1);
    pixels = call["x"].size(channels_last ? 1 : 2);
    groups = call["groups"].integer;
    const int64_t count = samples * channels * pixels;
    require(count > 0, "x must not be empty");
    require(groups > 0 && channels % groups == 0, "groups must divide the channels");
    require(call["weight"].is_given() == call["bias"].is_given(), "weight and bias go together");
    per_group = channels / groups;
    x = call["x"].floats(count);
    weight = call["weight"].floats(channels);
    bias = call["bias"].floats(channels);
    mean = call["mean"].float32s(samples * groups);
    rstd = call["rstd"].float32s(samples * groups);
    result = call[kBackward ? "dx" : "y"].floats(count, x.dtype);
    if (!kBackward) return;
    dy = call["dy"].floats(count, x.dtype);
    dweight = call["dweight"].floats(channels);
    dbias = call["dbias"].floats(channels);
  }

  void cut_into_bands(const Call& call, int64_t pixels_in_band) {
    band = pixels_in_band;
    bands = (pixels + band - 1) / band;
    const int64_t sums = 2 * samples * bands * channels;
    partials = {samples * bands, call.scratch(sums + 2 * samples * groups)};
    mean_g = partials.data + sums;
    mean_gh = mean_g + samples * groups;
  }

  APEX_INLINE int64_t pixels_in(int64_t band_index) const {
    return band_index == bands - 1 ? pixels - band_index * band : band;
  }

  // One of the two sums, for every channel.
  APEX_INLINE float* sums(int which, int64_t sample, int64_t band_index) const {
    return partials.data + ((which * samples + sample) * bands + band_index) * channels;
  }

  // The means of g are there only once the second stage of the backward pass has run.
  template <bool kForResult>
  APEX_INLINE Channel<float> channel(int64_t sample, int index, float weight, float bias) const {
    const int64_t at = sample * groups + index / static_cast<int>(per_group);
    if (!kBackward || !kForResult) return {mean[at], rstd[at], weight, bias, 0, 0};
    return {mean[at], rstd[at], weight, bias, mean_g[at], mean_gh[at]};
  }

  // The terms of the first stage. Forward, `of.mean` is the band's first value: sums about that
  // lose nothing to a large mean.
  template <class T>
  APEX_INLINE Pair<T> terms(const Channel<T>& of, T x, T dy) const {
    const T centered = x - of.mean;
    if (!kBackward) return {centered, centered * centered};
    const T h = centered * of.rstd, dz = before_silu(of, h, dy);
    return {dz * h, dz};
  }

  // What the first stage stores. Forward, that is the band's mean and its squares about the mean.
  template <class T>
  APEX_INLINE Pair<T> stored(Pair<T> sums, T first_value, float count) const {
    if (kBackward) return sums;
    const T shift = sums.first / count;
    return {first_value + shift, sums.second - sums.first * shift};
  }

  template <class T>
  APEX_INLINE T result_of(const Channel<T>& of, T x, T dy) const {
    const T h = (x - of.mean) * of.rstd;
    if (kBackward)
      return of.rstd * (of.weight * before_silu(of, h, dy) - of.mean_g - h * of.mean_gh);
    const T z = h * of.weight + of.bias;
    return has_silu ? silu(z).value : z;
  }

  // A group has `bands * per_group` pairs of sums.
  struct Part {
    int64_t channel;
    float share, first, second;  // its share of the group's elements; the sums
  };

  APEX_INLINE Part part(int64_t sample, int64_t group, int64_t band_index, int64_t index) const {
    const int64_t channel = group * per_group + index;
    return {channel, static_cast<float>(pixels_in(band_index)) * share_of_one(),
            sums(0, sample, band_index)[channel], sums(1, sample, band_index)[channel]};
  }

  APEX_INLINE float share_of_one() const { return 1 / static_cast<float>(pixels * per_group); }

  // The terms of the second stage. Forward, they add up to the group's mean and variance about
  // `center`, so the stage runs twice. Backward, they add up to the means of g and g * h.
  APEX_INLINE Pair<float> group_terms(const Part& part, float center, float weight) const {
    const float one = share_of_one(), offset = part.first - center;
    if (kBackward) return {weight * part.second * one, weight * part.first * one};
    return {part.share * offset, part.second * one + part.share * offset * offset};
  }

 private:
  template <class T>
  APEX_INLINE T before_silu(const Channel<T>& of, T h, T dy) const {
    return has_silu ? dy * silu(h * of.weight + of.bias).slope : dy;
  }
};

struct GroupNormForward : GroupNorm<false> {
  float eps;

  explicit GroupNormForward(const Call& call) : GroupNorm(call) { eps = call["eps"].number; }

  APEX_INLINE void finish(int64_t at, float group_mean, float variance) const {
    mean[at] = group_mean;
    rstd[at] = 1 / sqrtf((variance < 0 ? 0 : variance) + eps);
  }
};

using GroupNormBackward = GroupNorm<true>;

}  // namespace
}  // namespace apex_adapt
