// The optimizer step. The same kernel templates serve each rule of csrc_common/rules.h but AdamP.
#include <type_traits>

#include "csrc_cuda/reduce.cuh"
#include "csrc_cuda/rule.cuh"

namespace apex_adapt::cuda {
namespace {

using CounterBatch = Batch<1>;

using AdoptBatch = Batch<2>;
using AdoptSweep = Sweep<kColumnSet<kParam, kWeight>, kColumnSet<kParam>, 4, Layout<kFp32, kFp16>,
                         Layout<kFp32, kBf16>>;

// One loop for every mix of dtypes, which it tells apart at run time.
struct AnyLayout {
  template <int kColumns>
  static constexpr int kWidth = 4;

  template <int kColumns>
  static __device__ __forceinline__ bool fits(const Chunk<kColumns>&) {
    return true;
  }

  template <int kColumns>
  static __device__ __forceinline__ Chunk<kColumns> pin(Chunk<kColumns> chunk) {
#pragma unroll
    for (int i = kFirstSlot; i < kColumns; ++i) chunk.spans[i].dtype = kFp32;
    return chunk;
  }
};

template <class Rule>
using SweepPerLayout = Sweep<kRead<Rule>, kUpdated<Rule>, 2,
                             // param, weight, grad
                             Layout<kFp32, kNone, kFp32>,                                // O0, O1
                             Layout<kFp32, kFp16, kFp32>, Layout<kFp32, kBf16, kFp32>,   // O2
                             Layout<kFp32, kFp16, kFp16>, Layout<kFp32, kBf16, kBf16>,   // deferred
                             Layout<kFp16, kNone, kFp16>, Layout<kBf16, kNone, kBf16>>;  // O3

// A loop per layout takes several times as long to compile, so only the common rules get them.
template <class Rule>
using UpdateSweep =
    std::conditional_t<std::is_same_v<Rule, Adam> || std::is_same_v<Rule, Sgd>,
                       SweepPerLayout<Rule>, Sweep<kRead<Rule>, kUpdated<Rule>, 1, AnyLayout>>;

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    update_kernel(const RuleBatch<Rule> __grid_constant__ batch, const float* factor,
                  const float* skip) {
  if (is_set(skip)) return;
  const auto& row = batch.row_of(blockIdx.x);
  const Rule rule = shared_rule<Rule, true>(row, batch.group_of(row));
  const float multiplier = factor ? *factor : 1;
  UpdateSweep<Rule>::run(row.chunk(blockIdx.x),
                         [&](const auto& chunk, auto& x) { apply(rule, multiplier, chunk, x); });
}

// It follows the update, all of whose blocks read the old scalar.
template <class Rule>
__global__ void scalar_kernel(const RuleBatch<Rule> __grid_constant__ batch, const float* skip) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= batch.size || is_set(skip)) return;
  const auto& row = batch.rows[index];
  const Rule rule = rule_of<Rule, true>(row, batch.group_of(row));
  per_row(row, RuleColumns<Rule>::kScalar).store(0, rule.scalar());
}

template <class Rule>
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    chunk_sums_kernel(const RuleBatch<Rule> __grid_constant__ batch, const float* factor,
                      float* partials) {
  const auto& row = batch.row_of(blockIdx.x);
  const Rule rule = shared_rule<Rule, false>(row, batch.group_of(row));
  const float multiplier = factor ? *factor : 1;
  Sums sums{};
  Sweep<kRead<Rule>, kColumnSet<>, 2, AnyLayout>::run(
      row.chunk(blockIdx.x),
      [&](const auto& chunk, auto& x) { add_terms(rule, multiplier, chunk, x, sums); });
  store_chunk_sums(rule, sums, partials);
}

__global__ void __launch_bounds__(kThreads, 4)
    adopt_kernel(const AdoptBatch __grid_constant__ batch) {
  AdoptSweep::run(batch.row_of(blockIdx.x).chunk(blockIdx.x),
                  [](const auto& chunk, auto& x) { follow_weight(chunk, x); });
}

__global__ void count_kernel(const CounterBatch __grid_constant__ batch, const float* skip) {
  const int row = blockIdx.x * kThreads + threadIdx.x;
  if (row < batch.size && !is_set(skip)) ++*reinterpret_cast<int*>(batch.rows[row].addresses[kIn]);
}

Tables those(const Tables& tables, bool narrow) {
  Tables found;
  for (const Table* table : tables) {
    if ((table->places != nullptr) == narrow) found.push_back(table);
  }
  return found;
}

}  // namespace

void count_steps(Stream stream, const Tables& tables, const float* skip) {
  CounterBatch::pack(tables, [&](const CounterBatch& batch) {
    launch(count_kernel, divide_up(batch.size, kThreads), stream, batch, skip);
  });
}

void adopt_weights(Stream stream, const Tables& tables) {
  AdoptBatch::pack(
      tables, [&](const AdoptBatch& batch) { launch(adopt_kernel, batch.blocks, stream, batch); });
}

int64_t scratch_size(const std::string& rule, const Tables& tables) {
  return rule == AdamP::kName ? adamp_scratch(tables) : count_chunks(tables) * kMaxSums;
}

void measure(Stream stream, const std::string& rule, const Tables& given, const Groups& groups,
             const float* factor, float* scratch) {
  const Tables narrow = those(given, true), tables = those(given, false);
  if (!narrow.empty()) measure_narrow(stream, rule, narrow, groups, factor, scratch);
  Rules::with(rule, [&](auto tag) {
    using Rule = typename decltype(tag)::type;
    if constexpr (Rule::kSums > 0 && !Rule::kByChannel) {
      pack_rule<Rule>(tables, groups, [&](const RuleBatch<Rule>& batch) {
        launch(chunk_sums_kernel<Rule>, batch.blocks, stream, batch, factor, scratch);
        launch(row_sums_kernel<Rule, RuleBatch<Rule>>, batch.size, stream, batch, scratch);
      });
    }
  });
}

void update(Stream stream, const std::string& rule, const Tables& given, const Groups& groups,
            const float* factor, const float* skip, float* scratch) {
  const Tables narrow = those(given, true), tables = those(given, false);
  if (!narrow.empty()) update_narrow(stream, rule, narrow, groups, factor, skip);
  Rules::with(rule, [&](auto tag) {
    using Rule = typename decltype(tag)::type;
    if constexpr (Rule::kByChannel) {
      adamp(stream, tables, groups, factor, skip, scratch);
    } else {
      pack_rule<Rule>(tables, groups, [&](const RuleBatch<Rule>& batch) {
        launch(update_kernel<Rule>, batch.blocks, stream, batch, factor, skip);
        if constexpr (Rule::kHasScalar) {
          launch(scalar_kernel<Rule>, divide_up(batch.size, kThreads), stream, batch, skip);
        }
      });
    }
  });
}

}  // namespace apex_adapt::cuda
