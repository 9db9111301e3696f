// A group norm with an optional SiLU. If the channels are last, a thread takes a piece of them
// through a band of pixels. Otherwise a team takes a band of one channel. kForResult chooses
// between the first stage and the third, which walk alike.
#include "csrc_common/layers/group_norm.h"
#include "csrc_cuda/columns.cuh"

namespace apex_adapt::cuda {
namespace {

// The 16-byte loads of each tensor that a thread has under way. With the channels last it also
// holds the statistics of each lane, which leaves registers for fewer.
constexpr int kSlotsIfFirst = 4, kSlotsIfLast = 2;

__device__ __forceinline__ float element(Array array, int64_t index, float absent = 0) {
  return array ? span_of(array + index).load(0) : absent;
}

// The first stage of the forward pass has no statistics yet, and takes the element at `first`.
template <bool kForResult, class Op>
__device__ __forceinline__ Channel<float> channel_of(const Op& op, int64_t sample, int index,
                                                     int64_t first) {
  if (!Op::kBackward && !kForResult) return {element(op.x, first)};
  const float weight = element(op.weight, index, 1), bias = element(op.bias, index);
  return op.template channel<kForResult>(sample, index, weight, bias);
}

// A piece of x and of dy, whose loads have been started.
template <int kWidth, class Op>
struct Inputs {
  Packet<kWidth> x, dy;

  __device__ __forceinline__ void start(const Op& op, int64_t row, Piece piece) {
    x = fetch<kWidth>(op.x + row, piece);
    if (Op::kBackward) dy = fetch<kWidth>(op.dy + row, piece);
  }

  // Writes the piece's result, or else calls `add(lane, terms)`.
  template <bool kForResult, class ChannelAt, class Add>
  __device__ __forceinline__ void use(const Op& op, int64_t row, Piece piece, ChannelAt of,
                                      Add add) const {
    const Floats<kWidth> xs = unpack(x, op.x.dtype), dys = unpack(dy, op.x.dtype);
    if constexpr (kForResult) {
      const auto result = lanes<kWidth>([&](int i) { return op.result_of(of(i), xs[i], dys[i]); });
      write(op.result + row, piece, result);
    } else {
      each_lane<kWidth>([&](int i) {
        if (piece.has(i)) add(i, op.terms(of(i), xs[i], dys[i]));
      });
    }
  }
};

template <class Op>
__device__ __forceinline__ void store_sums(const Op& op, int64_t sample, int64_t band, int index,
                                           Pair<float> sums, float first_value) {
  const Pair<float> stored = op.stored(sums, first_value, op.pixels_in(band));
  op.sums(0, sample, band)[index] = stored.first;
  op.sums(1, sample, band)[index] = stored.second;
}

template <int kWidth, bool kForResult, class Op>
__global__ void __launch_bounds__(kThreads, 2) group_norm_channels_last_kernel(const Op op) {
  constexpr int kSlots = kSlotsIfLast;
  const int channels = op.channels, pieces = divide_up(channels, kWidth);
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = thread / pieces;
  if (row >= op.partials.bands) return;
  const int64_t sample = row / op.bands, band = row - sample * op.bands;
  const int64_t first = (sample * op.pixels + band * op.band) * channels;
  const int at = (thread - row * pieces) * kWidth, count = op.pixels_in(band);
  const Piece piece{at, channels - at};

  Channel<float> own[kWidth] = {};
  Pair<float> sums[kWidth] = {};
  each_lane<kWidth>([&](int i) {
    if (piece.has(i)) own[i] = channel_of<kForResult>(op, sample, at + i, first + at + i);
  });
  const auto of = [&](int i) { return own[i]; };
  const auto add = [&](int i, Pair<float> terms) {
    sums[i] = {sums[i].first + terms.first, sums[i].second + terms.second};
  };
#pragma unroll 1
  for (int pixel = 0; pixel < count; pixel += kSlots) {
    Inputs<kWidth, Op> inputs[kSlots];
    const auto start_of = [&](int slot) { return first + int64_t{pixel + slot} * channels; };
    each_lane<kSlots>([&](int slot) {
      if (pixel + slot < count) inputs[slot].start(op, start_of(slot), piece);
    });
    each_lane<kSlots>([&](int slot) {
      if (pixel + slot < count)
        inputs[slot].template use<kForResult>(op, start_of(slot), piece, of, add);
    });
  }
  if (kForResult) return;
  each_lane<kWidth>([&](int i) {
    if (piece.has(i)) store_sums(op, sample, band, at + i, sums[i], own[i].mean);
  });
}

template <int kWidth, bool kForResult, class Op>
__global__ void __launch_bounds__(kThreads, 2)
    group_norm_channels_first_kernel(const Op op, Team team) {
  constexpr int kSlots = kSlotsIfFirst;
  // A 64-bit division is a subroutine of about a hundred instructions.
  const uint32_t at = team.index(blockIdx.x), bands = op.bands, channels = op.channels;
  const uint32_t row = at / bands, band = at - row * bands, sample = row / channels;
  const int64_t first = row * op.pixels + band * op.band;
  const int index = row - sample * channels;
  const bool has_work = sample < op.samples;

  Channel<float> own{};
  Pair<float> sums{};
  if (has_work) {
    own = channel_of<kForResult>(op, sample, index, first);
    const auto of = [&](int) { return own; };
    const auto add = [&](int, Pair<float> terms) {
      sums = {sums.first + terms.first, sums.second + terms.second};
    };
    const Share<kWidth, kSlots> share(team, op.pixels_in(band));
    Inputs<kWidth, Op> inputs[kSlots];
    share.each_held([&](Piece piece) { inputs[piece.slot].start(op, first, piece); });
    share.each_held([&](Piece piece) {
      inputs[piece.slot].template use<kForResult>(op, first, piece, of, add);
    });
  }
  if (kForResult) return;
  team.sum(sums.first, sums.second);
  if (has_work && team.rank() == 0) store_sums(op, sample, band, index, sums, own.mean);
}

// The second stage. A team takes one group of one sample.
template <class Op>
__global__ void __launch_bounds__(kThreads, 2) group_norm_join_kernel(const Op op, Team team) {
  const int64_t at = team.index(blockIdx.x), sample = at / op.groups, group = at % op.groups;
  const bool has_work = sample < op.samples;
  const int per_group = op.per_group, parts = has_work ? op.bands * per_group : 0;
  const auto sum_about = [&](float center) {
    Pair<float> sums{};
    for (int i = team.rank(); i < parts; i += team.size()) {
      const auto part = op.part(sample, group, i / per_group, i % per_group);
      const float weight = Op::kBackward ? element(op.weight, part.channel, 1) : 1;
      const Pair<float> terms = op.group_terms(part, center, weight);
      sums = {sums.first + terms.first, sums.second + terms.second};
    }
    team.sum(sums.first, sums.second);
    return sums;
  };

  const float center = has_work ? op.part(sample, group, 0, 0).first : 0;
  const Pair<float> sums = sum_about(center);
  const bool writes = has_work && team.rank() == 0;
  if constexpr (Op::kBackward) {
    if (writes) op.mean_g[at] = sums.first, op.mean_gh[at] = sums.second;
  } else {
    const float mean = center + sums.first, variance = sum_about(mean).second;
    if (writes) op.finish(at, mean, variance);
  }
}

template <int kWidth, bool kForResult, class Op>
void queue_walk(const Call& call, const Op& op) {
  if (op.channels_last) {
    const int64_t threads = op.partials.bands * divide_up(op.channels, kWidth);
    launch(group_norm_channels_last_kernel<kWidth, kForResult, Op>, divide_up(threads, kThreads),
           call, op);
  } else {
    const Team team(std::min(op.band, op.pixels), kSlotsIfFirst * kWidth);
    if (op.partials.bands * op.channels >> 31) throw std::length_error("x has too many channels");
    const int blocks = team.blocks_for(op.partials.bands * op.channels);
    launch(group_norm_channels_first_kernel<kWidth, kForResult, Op>, blocks, call, op, team);
  }
}

template <int kWidth, class Op>
void queue_stages(const Call& call, Op& op) {
  // With the channels last, a band is short enough for the threads to fill a large GPU.
  constexpr int64_t kThreadsWanted = 1 << 17;
  const int64_t pieces = op.samples * op.pixels * divide_up(op.channels, kWidth);
  op.cut_into_bands(call, op.channels_last ? std::clamp<int64_t>(pieces / kThreadsWanted, 16, 256)
                                           : kThreads * kSlotsIfFirst * kWidth);
  const Team team(op.bands * op.per_group, 4);
  queue_walk<kWidth, false>(call, op);
  launch(group_norm_join_kernel<Op>, team.blocks_for(op.samples * op.groups), call, op, team);
  queue_walk<kWidth, true>(call, op);
}

template <class Op>
Op queue(const Call& call) {
  Op op(call);
  with_width([&](auto width) { queue_stages<width>(call, op); }, op.x);
  return op;
}

APEX_LAYER_KERNEL(group_norm)(const Call& call) { queue<GroupNormForward>(call); }

APEX_LAYER_KERNEL(group_norm_backward)(const Call& call) {
  const auto op = queue<GroupNormBackward>(call);
  if (op.dweight) add_bands(call, op.partials, op.channels, op.dweight, op.dbias);
}

}  // namespace
}  // namespace apex_adapt::cuda
