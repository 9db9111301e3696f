// What the kernels in layers/ are written with. Each file there is compiled once per instruction
// set, with ISA naming it, so all its code belongs in an unnamed namespace.
//
// A kernel reads a row from memory once, and again from the cache. A later pass prefetches the next
// row, so that the memory is not idle meanwhile.
#pragma once

#include "csrc_cpu/lanes.h"
#include "csrc_cpu/spread.h"

#define APEX_QUOTED(word) #word
#define APEX_NAME_OF(macro) APEX_QUOTED(macro)

namespace apex_adapt::cpu {
namespace {

constexpr const char* kLayerTarget = APEX_NAME_OF(ISA);

// Runs `kKernel(op, task)` on the threads.
template <auto kKernel, class Op>
void spread(const Call& call, const Op& op, Work work) {
  const auto run = [](const void* op, Task task) { kKernel(*static_cast<const Op*>(op), task); };
  run_tasks(call, work, run, &op);
}

APEX_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Merges the lanes in a tree. A loop over them would keep each row waiting.
template <int kStep = kLanes / 2, class Merge>
APEX_INLINE float fold(Floats x, Merge merge) {
  Floats other;
  for (int i = 0; i < kLanes; ++i) other[i] = x[i ^ kStep];
  if constexpr (kStep > 1) return fold<kStep / 2>(merge(x, other), merge);
  return merge(x, other)[0];
}

APEX_INLINE float total(Floats x) {
  return fold(x, [](Floats a, Floats b) LAMBDA_INLINE { return a + b; });
}

APEX_INLINE float largest(Floats x) {
  return fold(x, [](Floats a, Floats b) LAMBDA_INLINE { return larger(a, b); });
}

template <class Term>
APEX_INLINE float sum(int64_t length, Term term) {
  Floats totals{};
  sweep(length, [&](Lanes at) LAMBDA_INLINE { totals += at.padded(term(at)); });
  return total(totals);
}

APEX_INLINE void clear(Array array, int64_t length) {
  if (length) memset(array.data, 0, length * size_of(array.dtype));
}

// The task's band of one of the partial sums, cleared.
APEX_INLINE float* start_band(Partials partials, int sum, Task task, int64_t width) {
  float* band = partials.data + (sum * partials.bands + task.band) * width;
  clear({band, Dtype::float32}, width);
  return band;
}

// The second stage of a sum over rows. Its "rows" are the columns.
struct ColumnSums {
  int64_t width;
  Partials partials;
  Array sums;
};

inline void column_sums(ColumnSums op, Task task) {
  float* totals = op.partials.data + task.first;
  const int64_t length = task.last - task.first;
  for (int64_t band = 1; band < op.partials.bands; ++band) {
    const float* terms = totals + band * op.width;
    sweep(length,
          [&](Lanes at) LAMBDA_INLINE { at.store(totals, at.load(totals) + at.load(terms)); });
  }
  sweep(length, [&](Lanes at) LAMBDA_INLINE { at.store(op.sums + task.first, at.load(totals)); });
}

// Adds up the bands of one of the partial sums into `sums`, if that is there.
inline void add_bands(const Call& call, Partials partials, int sum, int64_t width, Array sums) {
  if (!sums) return;
  partials.data += sum * partials.bands * width;
  spread<column_sums>(call, ColumnSums{width, partials, sums}, {width, partials.bands});
}

}  // namespace
}  // namespace apex_adapt::cpu
