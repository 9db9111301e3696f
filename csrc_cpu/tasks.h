// Deals a table out to the threads.
#pragma once

#include <algorithm>
#include <vector>

#include "csrc_cpu/kernels.h"

namespace apex_adapt::cpu {

// A table cut into chunks, each of which is one task for the threads.
class Tasks {
 public:
  Tasks(const Table& table, int threads) : table_(table) {
    int64_t elements = 0;
    for (int64_t row = 0; row < table.rows; ++row) {
      for (int64_t start = 0; start < table.lengths[row]; start += kChunk) {
        places_.push_back({row, start});
      }
      elements += table.lengths[row];
    }
    threads_ = elements > 2 * kChunk ? threads : 1;  // waking the pool has a price
  }

  size_t size() const { return places_.size(); }
  int64_t row(size_t task) const { return places_[task].row; }
  int64_t index_in_row(size_t task) const { return places_[task].start / kChunk; }

  template <class Body>
  void run(Body body) const {
#pragma omp parallel for schedule(guided) num_threads(threads_) if (threads_ > 1)
    for (size_t task = 0; task < size(); ++task) {
      if (task + 1 < size() && places_[task + 1].start == 0) prefetch(chunk(places_[task + 1]));
      body(task, chunk(places_[task]));
    }
  }

 private:
  static constexpr int64_t kRunUp = 384;  // elements

  struct Start {
    int64_t row, start;
  };

  Chunk chunk(Start place) const {
    Chunk result{std::min(kChunk, table_.lengths[place.row] - place.start), {}};
    for (int i = 0; i < kMaxColumns; ++i) {
      const Column& column = table_.columns[i];
      if (column.dtype == Dtype::none) continue;
      const uint64_t address =
          column.addresses[place.row] + place.start * size_of_any(column.dtype);
      result.spans[i] = {reinterpret_cast<void*>(address), column.dtype};
    }
    return result;
  }

  // The processor's own prefetcher needs a run-up, which small tensors are too short to give it.
  static void prefetch(const Chunk& chunk) {
    for (const Array& span : chunk.spans) {
      const int64_t bytes = span ? std::min(chunk.length, kRunUp) * size_of_any(span.dtype) : 0;
      for (int64_t at = 0; at < bytes; at += 64)
        __builtin_prefetch(static_cast<char*>(span.data) + at);
    }
  }

  const Table& table_;
  std::vector<Start> places_;
  int threads_;
};

}  // namespace apex_adapt::cpu
