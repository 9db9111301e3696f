// What the kernels of an update rule share: its batch, and building the rule for a row.
#pragma once

#include "csrc_cuda/batch.cuh"
#include "csrc_cuda/reduce.cuh"

namespace apex_adapt::cuda {

template <class Rule>
struct RuleGroup {
  typename Rule::Options options;
  const float* lr;
};

template <class Rule, int kColumns = RuleColumns<Rule>::kCount>
using RuleBatch = Batch<kColumns, RuleGroup<Rule>>;

template <class Rule>
std::vector<RuleGroup<Rule>> rule_groups(const Groups& given) {
  std::vector<RuleGroup<Rule>> groups;
  for (const Group& group : given) {
    groups.push_back({from_numbers<typename Rule::Options>(group.options), group.lr});
  }
  return groups;
}

template <class Rule, int kColumns = RuleColumns<Rule>::kCount, class Submit>
void pack_rule(const Tables& tables, const Groups& given, Submit submit) {
  RuleBatch<Rule, kColumns>::pack(tables, submit, rule_groups<Rule>(given).data());
}

__device__ __forceinline__ bool is_set(const float* flag) { return flag && *flag != 0; }

// A column that holds a few numbers per row.
template <class Row>
__device__ __forceinline__ Span per_row(const Row& row, int column) {
  return {row.addresses[column], row.dtype(column)};
}

template <class Rule, bool kMeasured, class Row>
__device__ __forceinline__ Rule rule_of(const Row& row, const RuleGroup<Rule>& group) {
  using Columns = RuleColumns<Rule>;
  typename Rule::Options options = group.options;
  if (group.lr) options.lr = *group.lr;
  PerTensor tensor;
  const Span step = per_row(row, kStep);
  if (step.present) tensor.step = step.as<int>(0);
  if constexpr (kMeasured && Rule::kSums > 0) {
    const Span sums = per_row(row, Columns::kSums);
    for (int i = 0; i < Rule::kSums; ++i) tensor.sums.values[i] = sums.as<float>(i);
  }
  if constexpr (kMeasured && Rule::kHasScalar) {
    tensor.scalar = per_row(row, Columns::kScalar).template as<float>(0);
  }
  return Rule(options, tensor);
}

// Bias corrections are fp64 powers, which are slow on most GPUs, so one thread serves the block.
template <class Rule, bool kMeasured, class Row>
__device__ __forceinline__ Rule shared_rule(const Row& row, const RuleGroup<Rule>& group) {
  Rule& rule = shared<Rule>();
  if (threadIdx.x == 0) rule = rule_of<Rule, kMeasured>(row, group);
  __syncthreads();
  return rule;
}

template <int kColumns>
__device__ __forceinline__ void follow_weight(const Chunk<kColumns>& chunk, float (&x)[kColumns]) {
  const Span weight = chunk.spans[kWeight];
  if (weight.present) x[kParam] = adopt(x[kParam], rounded(x[kParam], weight.dtype), x[kWeight]);
}

template <class Rule>
__device__ __forceinline__ void add_terms(const Rule& rule, float p, float g,
                                          float (&slots)[Rule::kSlots], Sums& sums) {
  float terms[Rule::kSums];
  rule.terms(p, g, slots, terms);
  for (int i = 0; i < Rule::kSums; ++i) {
    sums.values[i] = rule.norm().merge(sums.values[i], terms[i]);
  }
}

// The two passes over one element, whose values are in `x`.
template <class Rule, int kColumns>
__device__ __forceinline__ void add_terms(const Rule& rule, float factor,
                                          const Chunk<kColumns>& chunk, float (&x)[kColumns],
                                          Sums& sums) {
  float slots[Rule::kSlots];
  for (int i = 0; i < Rule::kSlots; ++i) slots[i] = x[kFirstSlot + i];
  follow_weight(chunk, x);
  add_terms(rule, x[kParam], x[kGrad] * factor, slots, sums);
}

template <class Rule, int kColumns>
__device__ __forceinline__ void apply(const Rule& rule, float factor, const Chunk<kColumns>& chunk,
                                      float (&x)[kColumns]) {
  float slots[Rule::kSlots];
  for (int i = 0; i < Rule::kSlots; ++i) slots[i] = x[kFirstSlot + i];
  follow_weight(chunk, x);
  rule(x[kParam], x[kGrad] * factor, slots);
  x[kWeight] = x[kParam];
  for (int i = 0; i < Rule::kSlots; ++i) x[kFirstSlot + i] = slots[i];
}

// Every thread of the block must call it.
template <class Rule>
__device__ __forceinline__ void store_chunk_sums(const Rule& rule, const Sums& sums,
                                                 float* partials) {
  for (int i = 0; i < Rule::kSums; ++i) {
    const float total = merge_block(sums.values[i], rule.norm());
    if (threadIdx.x == 0) partials[blockIdx.x * Rule::kSums + i] = total;
    __syncthreads();
  }
}

template <class Rule, class Rows>
__global__ void row_sums_kernel(const Rows __grid_constant__ batch, const float* partials) {
  const auto& row = batch.rows[blockIdx.x];
  const Norm norm = Rule(batch.group_of(row).options, {}).norm();
  for (int i = 0; i < Rule::kSums; ++i) {
    double total = 0;
    for (int64_t chunk = threadIdx.x; chunk < chunks_in(row.length); chunk += kThreads) {
      total = norm.merge<double>(total, partials[(row.first_block + chunk) * Rule::kSums + i]);
    }
    total = merge_block(total, norm);
    if (threadIdx.x == 0) per_row(row, RuleColumns<Rule>::kSums).store(i, total);
    __syncthreads();
  }
}

template <class Rule>
constexpr unsigned kSlotSet = ((1u << Rule::kSlots) - 1) << kFirstSlot;
template <class Rule>
constexpr unsigned kUpdated =
    (Rule::kWritesParam ? kColumnSet<kParam, kWeight> : 0) | kSlotSet<Rule>;
template <class Rule>
constexpr unsigned kRead = kColumnSet<kParam, kWeight, kGrad> | kSlotSet<Rule>;

// narrow.cu, for tables that have places.
void measure_narrow(Stream, const std::string& rule, const Tables&, const Groups&,
                    const float* factor, float* scratch);
void update_narrow(Stream, const std::string& rule, const Tables&, const Groups&,
                   const float* factor, const float* skip);

// adamp.cu. `scratch` has room for `adamp_scratch` floats.
int64_t adamp_scratch(const Tables&);
void adamp(Stream, const Tables&, const Groups&, const float* factor, const float* skip,
           float* scratch);

}  // namespace apex_adapt::cuda
