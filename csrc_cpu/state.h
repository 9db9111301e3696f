// Brings a chunk's parameter, gradient and slots to a rule as floats, whatever their storage.
//
// `read` calls `body(lanes, p, g, slots)`. `rewrite` calls `body(p, g, slots)`, and then stores
// `p` and `slots`. An absent slot reads as 0.
#pragma once

#include <algorithm>

#include "csrc_cpu/kernels.h"
#include "csrc_cpu/pairs.h"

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

template <class Rule>
class WideState {
  static constexpr int kSlots = Rule::kSlots;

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
      if (!Rule::kWritesParam) return;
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

// It goes group by group, since a slot's scales follow from its group's largest values.
template <class Rule, class Known>
class NarrowState {
  static constexpr int kSlots = Rule::kSlots;

 public:
  APEX_INLINE NarrowState(const NarrowChunk& chunk, Known known) : chunk_(chunk), known_(known) {}

  template <class Body>
  APEX_INLINE void read(Body body) const {
    for (uint32_t index = chunk_.first_group; index < chunk_.end_group; ++index) {
      Group group;
      decode(index, group);
      for (int at = 0; at < group.registers(); ++at) {
        auto& [p, g, slots] = group.values[at];
        body(Pairs::Half{group.extent.length, at}, p, g, slots);
      }
    }
  }

  // A rule waits for its root and its division, so one loop also encodes the group before.
  template <class Body>
  APEX_INLINE void rewrite(Body body) const {
    Group groups[2];
    Group *current = groups, *before = groups + 1;
    before->extent = {0, 0};
    for (uint32_t index = chunk_.first_group; index <= chunk_.end_group; ++index) {
      current->extent = {0, 0};
      if (index < chunk_.end_group) decode(index, *current);
      Largest largest[kSlots];
      const int length = current->extent.length, earlier = before->extent.length;
      int at = 0;
      for (; at < length && at + Pairs::kLength <= earlier; at += Pairs::kLength) {
        apply(body, *current, at, largest);
        encode(*before, at, Pairs::kLength);
      }
      for (; at < length || at < earlier; at += Pairs::kLength) {
        if (at < length) apply(body, *current, at, largest);
        if (at < earlier) encode(*before, at, std::min(earlier - at, Pairs::kLength));
      }
      if (length > 0) choose_codes(index, *current, largest);
      std::swap(current, before);
    }
  }

 private:
  static constexpr int64_t kAhead = 768;  // as in WideState, for smaller elements

  using Largest = LargestBelow<Words>;

  struct Group {
    struct {
      Floats p, g, slots[kSlots];
    } values[kGroup / kLanes];
    Grouping::Extent extent;
    GroupCode codes[kSlots];

    APEX_INLINE int registers() const {
      return (extent.length + Pairs::kLength - 1) / Pairs::kLength * 2;
    }
  };

  APEX_INLINE Array column(int index, Dtype dtype) const {
    return {chunk_.columns[index].data, dtype};
  }

  APEX_INLINE void decode(uint32_t index, Group& group) const {
    const Formats<kSlots> formats = known_.get();
    const Grouping::Extent extent = group.extent = chunk_.groups[index];
    Scales scales[kSlots];
    for (int i = 0; i < kSlots; ++i) {
      scales[i] = Scales::of(formats.slots[i].has_scales() ? chunk_.scales[i][index] : 0);
    }
    const auto decode_pairs = [&](int at, int count) LAMBDA_INLINE {
      const Pairs pairs{extent.start + at, count};
      const auto load = [&](int column_index, Dtype dtype) LAMBDA_INLINE {
        const Array array = column(column_index, dtype);
        if (array) Lanes{pairs.start + kAhead, kLanes}.prefetch(array);
        return pairs.load(array);
      };
      auto* values = group.values + at / kLanes;
      const auto high = load(kParam, formats.param.weight), grad = load(kGrad, formats.grad);
      const auto low = load(kRemainder, formats.param.remainder);
      Pairs::Bits codes[kSlots];
      for (int i = 0; i < kSlots; ++i) codes[i] = load(kFirstSlot + i, formats.slots[i].dtype);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Floats slots[kSlots];
        for (int i = 0; i < kSlots; ++i) {
          slots[i] = formats.slots[i].template decode<Floats>(codes[i][half], scales[i]);
        }
        formats.bound(slots, chunk_.floor);
        for (int i = 0; i < kSlots; ++i) values[half].slots[i] = slots[i];
        values[half].p = formats.param.template decode<Floats>(high[half], low[half]);
        values[half].g = from_bits(grad[half], formats.grad);
      }
    };
    int at = 0;
    for (; at + Pairs::kLength <= extent.length; at += Pairs::kLength) {
      decode_pairs(at, Pairs::kLength);
    }
    if (at < extent.length) decode_pairs(at, extent.length - at);
  }

  template <class Body>
  APEX_INLINE void apply(Body body, Group& group, int at, Largest (&largest)[kSlots]) const {
    const Formats<kSlots> formats = known_.get();
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      auto& [p, g, slots] = group.values[at / kLanes + half];
      body(p, g, slots);
      for (int i = 0; i < kSlots; ++i) {
        const MomentFormat format = formats.slots[i];
        if (format.has_scales()) largest[i].see(format.size_bits<Words>(slots[i]));
      }
    }
  }

  APEX_INLINE void choose_codes(uint32_t index, Group& group, Largest (&largest)[kSlots]) const {
    const Formats<kSlots> formats = known_.get();
    const auto each_scaled = [&](auto visit) LAMBDA_INLINE {
      for (int i = 0; i < kSlots; ++i) {
        if (formats.slots[i].has_scales()) visit(i, formats.slots[i]);
      }
    };
    float most[kSlots] = {};
    Largest rest[kSlots];
    each_scaled([&](int i, MomentFormat format) LAMBDA_INLINE {
      most[i] = largest_lane((Floats)largest[i].bits());
      rest[i] = Largest(format.edge_for(most[i]));
    });
    for (int at = 0; at < group.registers(); ++at) {
      each_scaled([&](int i, MomentFormat format) LAMBDA_INLINE {
        rest[i].see(format.size_bits<Words>(group.values[at].slots[i]));
      });
    }
    each_scaled([&](int i, MomentFormat format) LAMBDA_INLINE {
      group.codes[i] = format.code_for(most[i], largest_lane((Floats)rest[i].bits()));
      chunk_.scales[i][index] = group.codes[i].stored;
    });
  }

  APEX_INLINE void encode(const Group& group, int at, int count) const {
    const Formats<kSlots> formats = known_.get();
    const Pairs pairs{group.extent.start + at, count};
    const uint32_t key = chunk_.key + static_cast<uint32_t>(pairs.start) * noise::kStride;
    Pairs::Bits high, low{}, codes[kSlots];
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const auto& values = group.values[at / kLanes + half];
      const Words drawn = noise::draw((lane_numbers() * 2 + half) * noise::kStride + key);
      formats.param.encode(values.p, noise::for_weight(drawn), high[half], low[half]);
      for (int i = 0; i < kSlots; ++i) {
        codes[i][half] = formats.slots[i].encode(values.slots[i], group.codes[i], drawn, i);
      }
    }
    if (Rule::kWritesParam) {
      pairs.store(column(kParam, formats.param.weight), high);
      pairs.store(column(kRemainder, formats.param.remainder), low);
    }
    for (int i = 0; i < kSlots; ++i) {
      pairs.store(column(kFirstSlot + i, formats.slots[i].dtype), codes[i]);
    }
  }

  const NarrowChunk chunk_;
  const Known known_;
};

template <class Rule, class Visit>
APEX_INLINE void with_state(const Chunk& chunk, Visit visit) {
  const auto is_fp32 = [&](int column) { return chunk.spans[column].dtype == Dtype::float32; };
  if (!is_fp32(kParam) || !is_fp32(kGrad) || chunk.spans[kWeight]) {
    return visit(WideState<Rule>(chunk));
  }
  // Restating the dtypes as constants gives plain fp32 a loop that does not branch on them.
  Chunk plain = chunk;
  plain.spans[kParam].dtype = plain.spans[kGrad].dtype = Dtype::float32;
  plain.spans[kWeight] = {};
  visit(WideState<Rule>(plain));
}

template <class Rule, class Visit>
APEX_INLINE void with_state(const NarrowChunk& chunk, Visit visit) {
  const auto formats = Formats<Rule::kSlots>::of([&](int i) { return chunk.columns[i].dtype; });
  with_formats<Rule>(formats, [&](auto known) LAMBDA_INLINE {
    visit(NarrowState<Rule, decltype(known)>(chunk, known));
  });
}

}  // namespace
}  // namespace apex_adapt::cpu
