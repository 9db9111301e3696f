// The optimizer step on narrow state.
#include "csrc_cuda/narrow_sweep.cuh"
#include "csrc_cuda/rule.cuh"

namespace apex_adapt::cuda {
namespace {

template <class Rule>
struct NarrowExtra {
  uint64_t scales[Rule::kSlots];
  RowPlace place;
  int group;  // an index into the batch's own groups
};

template <class Rule>
struct NarrowGroup : RuleGroup<Rule> {
  float floor;
};

// Rows share their options here, which leaves room for about as many as a batch of wide state has.
constexpr int kLeastGroups = 32;

template <class Rule>
constexpr int kNarrowRows =
    std::min<int>(RuleBatch<Rule>::kCapacity,
                  (kBatchBytes - 8 - kLeastGroups * sizeof(NarrowGroup<Rule>)) /
                      sizeof(typename Batch<RuleColumns<Rule>::kCount, NarrowExtra<Rule>>::Row));

template <class Rule>
using NarrowRows = Batch<RuleColumns<Rule>::kCount, NarrowExtra<Rule>, kNarrowRows<Rule>>;

template <class Rule>
struct NarrowBatch : NarrowRows<Rule> {
  using Group = NarrowGroup<Rule>;
  static constexpr int kMostGroups = (kBatchBytes - sizeof(NarrowRows<Rule>)) / sizeof(Group);
  static_assert(kMostGroups >= kLeastGroups);

  Group groups[kMostGroups];

  __device__ __forceinline__ const Group& group_of(const NarrowExtra<Rule>& row) const {
    return groups[row.group];
  }

  template <class Submit>
  static void pack(const Tables& tables, const Groups& given, Submit submit) {
    const std::vector<RuleGroup<Rule>> all = rule_groups<Rule>(given);
    NarrowBatch batch;
    std::vector<int64_t> held;  // the groups that the batch has
    for (const Table* table : tables) {
      require_fit<Rule>(*table);
      for (int64_t row = 0; row < table->rows; ++row) {
        const int64_t group = table->groups[row];
        int index = std::find(held.begin(), held.end(), group) - held.begin();
        if (batch.size == NarrowBatch::kCapacity || index == kMostGroups) {
          submit(batch);
          batch.size = batch.blocks = index = 0;
          held.clear();
        }
        if (index == static_cast<int>(held.size())) {
          held.push_back(group);
          batch.groups[index] = {all[group], table->floors[group]};
        }
        NarrowExtra<Rule> extra{{}, table->places[row], index};
        for (int i = 0; i < Rule::kSlots; ++i) {
          if (table->scales[i].addresses) extra.scales[i] = table->scales[i].addresses[row];
        }
        batch.append(*table, row, extra);
      }
    }
    submit(batch);
  }
};

// With three slots, a thread needs more registers than two resident blocks would leave it. On 12.0
// so it does for two more rules.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
template <class Rule>
constexpr bool kIsLarge =
    Rule::kSlots > 2 || std::is_same_v<Rule, Lamb> || std::is_same_v<Rule, BertAdam>;
#else
template <class Rule>
constexpr bool kIsLarge = Rule::kSlots > 2;
#endif

template <class Rule>
__global__ void __launch_bounds__(kThreads, kIsLarge<Rule> ? 1 : 2)
    narrow_update_kernel(const NarrowBatch<Rule> __grid_constant__ batch, const float* factor,
                         const float* skip) {
  if (is_set(skip)) return;
  const auto& row = batch.row_of(blockIdx.x);
  const Rule rule = shared_rule<Rule, true>(row, batch.group_of(row));
  const float multiplier = factor ? *factor : 1, floor = batch.group_of(row).floor;
  const uint32_t key = noise::key(row.place, per_row(row, kStep).template as<int>(0));
  each_share<Rule>(row, [&](auto& share) {
    share.rewrite(floor, key,
                  [&](float& p, float g, auto& slots) { rule(p, g * multiplier, slots); });
  });
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, 2)
    narrow_sums_kernel(const NarrowBatch<Rule> __grid_constant__ batch, const float* factor,
                       float* partials) {
  const auto& row = batch.row_of(blockIdx.x);
  const Rule rule = shared_rule<Rule, false>(row, batch.group_of(row));
  const float multiplier = factor ? *factor : 1, floor = batch.group_of(row).floor;
  Sums sums{};
  each_share<Rule>(row, [&](auto& share) {
    share.read(floor, [&](float p, float g, auto& slots) {
      add_terms(rule, p, g * multiplier, slots, sums);
    });
  });
  store_chunk_sums(rule, sums, partials);
}

}  // namespace

void measure_narrow(Stream stream, const std::string& rule, const Tables& tables,
                    const Groups& groups, const float* factor, float* scratch) {
  Rules::with(rule, [&](auto tag) {
    using Rule = typename decltype(tag)::type;
    if constexpr (kTakesNarrow<Rule> && Rule::kSums > 0) {
      NarrowBatch<Rule>::pack(tables, groups, [&](const NarrowBatch<Rule>& batch) {
        launch(narrow_sums_kernel<Rule>, batch.blocks, stream, batch, factor, scratch);
        launch(row_sums_kernel<Rule, NarrowBatch<Rule>>, batch.size, stream, batch, scratch);
      });
    }
  });
}

void update_narrow(Stream stream, const std::string& rule, const Tables& tables,
                   const Groups& groups, const float* factor, const float* skip) {
  Rules::with(rule, [&](auto tag) {
    using Rule = typename decltype(tag)::type;
    if constexpr (kTakesNarrow<Rule>) {
      NarrowBatch<Rule>::pack(tables, groups, [&](const NarrowBatch<Rule>& batch) {
        launch(narrow_update_kernel<Rule>, batch.blocks, stream, batch, factor, skip);
      });
    } else {
      require_fit<Rule>(*tables.front());
    }
  });
}

}  // namespace apex_adapt::cuda
