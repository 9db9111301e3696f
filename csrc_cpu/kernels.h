// What one instruction set provides: single-threaded kernels over one chunk of one row.
#pragma once

#include "csrc_common/narrow.h"
#include "csrc_common/norm.h"
#include "csrc_common/rules.h"
#include "csrc_common/table.h"

namespace apex_adapt::cpu {

struct Chunk {
  int64_t length;
  Array spans[kMaxColumns];

  APEX_INLINE Chunk slice(int64_t start, int64_t count) const {
    Chunk result = *this;
    result.length = count;
    for (Array& span : result.spans) {
      if (span) span = span + start;
    }
    return result;
  }
};

// The groups that start in one chunk of a row with narrow state. Addresses are the whole row's.
struct NarrowChunk {
  Grouping groups;
  uint32_t first_group, end_group;
  uint32_t key;  // the counter of the row's first element
  float floor;
  Array columns[kMaxColumns];
  float* scales[kMaxSlots];
};

struct ChunkStats {
  float total;  // the merged terms of a Norm
  bool finite;
};

template <class Rule, class Part>
struct PassKernels {
  void (*update)(const Part&, const Rule&, float factor);
  Sums (*measure)(const Part&, const Rule&, float factor);
};

template <class Rule>
struct RuleKernels : PassKernels<Rule, Chunk> {
  PassKernels<Rule, NarrowChunk> narrow;
};

struct Kernels {
  bool (*scale)(const Chunk&, float factor);  // returns whether every product is finite
  ChunkStats (*stats)(const Chunk&, Norm, float factor);
  void (*adopt_weights)(const Chunk&);
  Rules::Map<RuleKernels> rules;
};

// kernels.cpp defines one of these each time it is compiled.
extern const Kernels avx512, avx2, neon, scalar;

}  // namespace apex_adapt::cpu
