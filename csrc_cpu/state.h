// Brings a chunk's parameter, gradient and slots to a rule as floats, whatever their storage.
//
// `read` calls `body(lanes, p, g, slots)`. `rewrite` calls `body(p, g, slots)`, and then stores
// `p` and `slots`. An absent slot reads as 0.
#pragma once

#include "csrc_cpu/kernels.h"
#include "csrc_cpu/lanes.h"

namespace apex_adapt::cpu {
namespace {

APEX_INLINE Floats rounded(Floats x, Dtype dtype) {
  if (dtype == Dtype::float32) return x;
  return dtype == Dtype::float16 ? from_float16(to_float16(x)) : from_bfloat16(to_bfloat16(x));
}

APEX_INLINE Floats load_param(Lanes lanes, Array param, Array weight) {
  const Floats p = lanes.load(param);
  return weight ? adopt(p, rounded(p, weight.dtype), lanes.load(weight)) : p;
}

template <int kSlots>
class WideState {
 public:
  APEX_INLINE explicit WideState(const Chunk& chunk)
      : length_(chunk.length),
        param_(chunk.spans[kParam]),
        weight_(chunk.spans[kWeight]),
        grad_(chunk.spans[kGrad]) {
    for (int i = 0; i < kSlots; ++i) {
      slots_[i] = static_cast<float*>(chunk.spans[kFirstSlot + i].data);
    }
  }

  template <class Body>
  APEX_INLINE void read(Body body) const {
    sweep(length_, [&](Lanes lanes) LAMBDA_INLINE {
      fetch_ahead(lanes);
      Floats slots[kSlots];
      for (int i = 0; i < kSlots; ++i) slots[i] = slots_[i] ? lanes.load(slots_[i]) : Floats{};
      body(lanes, load_param(lanes, param_, weight_), lanes.load(grad_), slots);
    });
  }

  template <class Body>
  APEX_INLINE void rewrite(Body body) const {
    read([&](Lanes lanes, Floats p, Floats g, auto& slots) LAMBDA_INLINE {
      body(p, g, slots);
      for (int i = 0; i < kSlots; ++i) {
        if (slots_[i]) lanes.store(slots_[i], slots[i]);
      }
      lanes.store(param_, p);
      if (weight_) lanes.store(weight_, p);
    });
  }

 private:
  static constexpr int64_t kAhead = 128;  // how many elements before their use they are fetched

  // The processor's own prefetcher stops at each page. What lies past the chunk is often the next.
  APEX_INLINE void fetch_ahead(Lanes lanes) const {
    const Lanes ahead{lanes.start + kAhead, kLanes};
    ahead.prefetch(param_);
    ahead.prefetch(grad_);
    for (float* slot : slots_) {
      if (slot) ahead.prefetch({slot, Dtype::float32});
    }
  }

  const int64_t length_;
  const Array param_, weight_, grad_;
  float* slots_[kSlots];
};

// It goes group by group, since a slot's scale follows from its group's largest value.
template <int kSlots, class Known>
class NarrowState {
 public:
  APEX_INLINE NarrowState(const NarrowChunk& chunk, Known known) : chunk_(chunk), known_(known) {}

  template <class Body>
  APEX_INLINE void read(Body body) const {
    for (uint32_t group = chunk_.first_group; group < chunk_.end_group; ++group) {
      read_group(group, body);
    }
  }

  template <class Body>
  APEX_INLINE void rewrite(Body body) const {
    for (uint32_t group = chunk_.first_group; group < chunk_.end_group; ++group) {
      rewrite_group(group, body);
    }
  }

 private:
  static constexpr int kRegisters = kGroup / kLanes;
  static constexpr int64_t kAhead = 768;  // as in WideState, for smaller elements

  APEX_INLINE Array column(int index, Dtype dtype) const {
    return {chunk_.columns[index].data, dtype};
  }

  APEX_INLINE void fetch_ahead(int64_t start) const {
    const Formats<kSlots> formats = known_.get();
    const auto fetch = [&](Array array) LAMBDA_INLINE {
      if (array) Lanes{start + kAhead, kLanes}.prefetch(array);
    };
    fetch(column(kParam, formats.param.weight));
    fetch(column(kRemainder, formats.param.remainder));
    fetch(column(kGrad, formats.grad));
    for (int i = 0; i < kSlots; ++i) fetch(column(kFirstSlot + i, formats.slots[i].dtype));
  }

  template <class Body>
  APEX_INLINE void read_group(uint32_t group, Body body) const {
    const Formats<kSlots> formats = known_.get();
    const Array high = column(kParam, formats.param.weight), grad = column(kGrad, formats.grad);
    const Array low = column(kRemainder, formats.param.remainder);
    const Grouping::Extent extent = chunk_.groups[group];
    float scales[kSlots];
    for (int i = 0; i < kSlots; ++i) {
      scales[i] = formats.slots[i].has_scales() ? chunk_.scales[i][group] : 0;
    }
    sweep(extent.length, [&](Lanes within) LAMBDA_INLINE {
      const Lanes lanes{extent.start + within.start, within.count};
      fetch_ahead(lanes.start);
      const auto fetch = [&](Array array)
                             LAMBDA_INLINE { return array ? lanes.load_bits(array) : Words{}; };
      Floats slots[kSlots];
      for (int i = 0; i < kSlots; ++i) {
        const MomentFormat format = formats.slots[i];
        slots[i] = format.decode<Floats>(fetch(column(kFirstSlot + i, format.dtype)), scales[i]);
      }
      formats.bound(slots, chunk_.floor);
      body(lanes, formats.param.template decode<Floats>(fetch(high), fetch(low)), lanes.load(grad),
           slots);
    });
  }

  // Three short loops overlap their latencies better than one long one does.
  template <class Body>
  APEX_INLINE void rewrite_group(uint32_t group, Body body) const {
    const Formats<kSlots> formats = known_.get();
    const Grouping::Extent extent = chunk_.groups[group];
    struct {
      Floats p, g, slots[kSlots];
    } decoded[kRegisters];

    int at = 0;
    read_group(group, [&](Lanes, Floats p, Floats g, auto& slots) LAMBDA_INLINE {
      decoded[at].p = p, decoded[at].g = g;
      for (int i = 0; i < kSlots; ++i) decoded[at].slots[i] = slots[i];
      ++at;
    });

    Floats largest[kSlots] = {};
    sweep(extent.length, [&](Lanes within) LAMBDA_INLINE {
      auto& [p, g, slots] = decoded[within.start / kLanes];
      body(p, g, slots);
      for (int i = 0; i < kSlots; ++i) {
        if (!formats.slots[i].has_scales()) continue;
        largest[i] = MomentFormat::largest(largest[i], within.padded(slots[i]));
      }
    });

    float inverse_scales[kSlots] = {};
    for (int i = 0; i < kSlots; ++i) {
      if (!formats.slots[i].has_scales()) continue;
      const float scale = formats.slots[i].scale_for(largest_lane(largest[i]));
      chunk_.scales[i][group] = scale, inverse_scales[i] = 1 / scale;
    }

    Words counter = (lane_numbers() + static_cast<uint32_t>(extent.start)) * noise::kStride;
    counter += chunk_.key;
    sweep(extent.length, [&](Lanes within) LAMBDA_INLINE {
      const Lanes lanes{extent.start + within.start, within.count};
      const auto& values = decoded[within.start / kLanes];
      const Words drawn = noise::draw(counter);
      counter += kLanes * noise::kStride;
      Words high, low{};
      formats.param.encode(values.p, noise::for_weight(drawn), high, low);
      lanes.store_bits(column(kParam, formats.param.weight), high);
      lanes.store_bits(column(kRemainder, formats.param.remainder), low);
      for (int i = 0; i < kSlots; ++i) {
        const MomentFormat format = formats.slots[i];
        const Words random = noise::for_slot(drawn, i);
        lanes.store_bits(column(kFirstSlot + i, format.dtype),
                         format.encode(values.slots[i], inverse_scales[i], random));
      }
    });
  }

  const NarrowChunk chunk_;
  const Known known_;
};

template <class Rule, class Visit>
APEX_INLINE void with_state(const Chunk& chunk, Visit visit) {
  const auto is_fp32 = [&](int column) { return chunk.spans[column].dtype == Dtype::float32; };
  if (!is_fp32(kParam) || !is_fp32(kGrad) || chunk.spans[kWeight]) {
    return visit(WideState<Rule::kSlots>(chunk));
  }
  // Restating the dtypes as constants gives plain fp32 a loop that does not branch on them.
  Chunk plain = chunk;
  plain.spans[kParam].dtype = plain.spans[kGrad].dtype = Dtype::float32;
  plain.spans[kWeight] = {};
  visit(WideState<Rule::kSlots>(plain));
}

template <class Rule, class Visit>
APEX_INLINE void with_state(const NarrowChunk& chunk, Visit visit) {
  const auto formats = Formats<Rule::kSlots>::of([&](int i) { return chunk.columns[i].dtype; });
  with_formats<Rule>(formats, [&](auto known) LAMBDA_INLINE {
    visit(NarrowState<Rule::kSlots, decltype(known)>(chunk, known));
  });
}

}  // namespace
}  // namespace apex_adapt::cpu
