// The kernels, compiled once per instruction set with ISA naming it.
#include "csrc_cpu/kernels.h"

#include "csrc_cpu/state.h"

namespace apex_adapt::cpu {
namespace {

// x - x is 0 for a finite x and NaN otherwise, so its bits can be gathered without a branch.
class FiniteCheck {
 public:
  APEX_INLINE void see(Floats x) { bits_ |= (Words)(x - x); }

  APEX_INLINE bool passed() const {
    uint32_t any = 0;
    for (int i = 0; i < kLanes; ++i) any |= bits_[i];
    return any == 0;
  }

 private:
  Words bits_{};
};

bool scale(const Chunk& chunk, float factor) {
  const Array in = chunk.spans[kIn], addend = chunk.spans[kAddend];
  const Array out = chunk.spans[kOut] ? chunk.spans[kOut] : in;
  FiniteCheck check;
  sweep(chunk.length, [&](Lanes lanes) LAMBDA_INLINE {
    const Floats x = scaled(lanes.load(in), factor);
    check.see(x);
    lanes.store(out, addend ? x + lanes.load(addend) : x);
  });
  return check.passed();
}

APEX_INLINE float merge_lanes(Floats x, Norm norm) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total = norm.merge(total, x[i]);
  return total;
}

APEX_INLINE ChunkStats reduce(const Chunk& chunk, Norm norm, float factor) {
  constexpr int64_t kAhead = 1024;  // the processor's own prefetcher stops at each page
  const Array in = chunk.spans[kIn];
  FiniteCheck check;
  Floats totals{};
  sweep(chunk.length, [&](Lanes lanes) LAMBDA_INLINE {
    Lanes{lanes.start + kAhead, kLanes}.prefetch(in);
    const Floats x = lanes.load(in) * factor;
    check.see(x);
    totals = norm.merge(totals, norm.term(x));
  });
  return {merge_lanes(totals, norm), check.passed()};
}

ChunkStats stats(const Chunk& chunk, Norm norm, float factor) {
  // A constant order lets the compiler strip the other norms from the common loop.
  return norm.order == 2 ? reduce(chunk, Norm{2}, factor) : reduce(chunk, norm, factor);
}

void adopt_weights(const Chunk& chunk) {
  const Array param = chunk.spans[kParam], weight = chunk.spans[kWeight];
  sweep(chunk.length,
        [&](Lanes lanes) LAMBDA_INLINE { lanes.store(param, load_param(lanes, param, weight)); });
}

// The rule is copied, so that no store can alias it.
template <class Rule, class Part>
void update(const Part& part, const Rule& shared, float factor) {
  with_state<Rule>(part, [&](const auto& state) LAMBDA_INLINE {
    const Rule rule = shared;
    const float multiplier = factor;
    state.rewrite([&](Floats& p, Floats g, auto& slots)
                      LAMBDA_INLINE { rule(p, g * multiplier, slots); });
  });
}

template <class Rule, class Part>
Sums measure(const Part& part, const Rule& rule, float factor) {
  Sums sums{};
  if constexpr (Rule::kSums > 0) {
    Floats totals[Rule::kSums] = {};
    with_state<Rule>(part, [&](const auto& state) LAMBDA_INLINE {
      state.read([&](auto lanes, Floats p, Floats g, auto& slots) LAMBDA_INLINE {
        Floats terms[Rule::kSums];
        rule.terms(p, g * factor, slots, terms);
        for (int i = 0; i < Rule::kSums; ++i) {
          totals[i] = rule.norm().merge(totals[i], lanes.padded(terms[i]));
        }
      });
    });
    for (int i = 0; i < Rule::kSums; ++i) sums.values[i] = merge_lanes(totals[i], rule.norm());
  }
  return sums;
}

// A constant, so that no code for this instruction set runs as the library loads.
constexpr auto kRuleKernels = Rules::map<RuleKernels>([](auto tag) {
  using Rule = typename decltype(tag)::type;
  RuleKernels<Rule> kernels{{update<Rule, Chunk>, measure<Rule, Chunk>}, {}};
  if constexpr (kTakesNarrow<Rule>) {
    kernels.narrow = {update<Rule, NarrowChunk>, measure<Rule, NarrowChunk>};
  }
  return kernels;
});

}  // namespace

const Kernels ISA = {scale, stats, adopt_weights, kRuleKernels};

}  // namespace apex_adapt::cpu
