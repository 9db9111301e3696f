// The rows of one launch. They travel as a kernel argument, so nothing is uploaded, and a CUDA
// graph captures them with the launch. Each block takes one chunk of one row.
#pragma once

#include <algorithm>

#include "csrc_cuda/launch.cuh"
#include "csrc_cuda/sweep.cuh"

namespace apex_adapt::cuda {

// A kernel's arguments may fill 32,764 bytes. The rest is for those beside the batch.
constexpr int kBatchBytes = 32'640;

APEX_INLINE int64_t chunks_in(int64_t length) { return divide_up(length, kChunk); }

struct NoExtra {};

// A row carries its own dtypes and its own `Extra`, so one launch serves any mix of them.
template <int kColumns, class Extra = NoExtra, int kMostRows = kBatchBytes>
struct Batch {
  struct Row : Extra {
    uint64_t addresses[kColumns];
    int64_t length;
    int first_block;
    uint32_t dtypes;  // four bits a column

    __device__ __forceinline__ Dtype dtype(int column) const {
      return static_cast<Dtype>(dtypes >> 4 * column & 15);
    }

    __device__ __forceinline__ Chunk<kColumns> chunk(int block) const {
      const int64_t start = (block - first_block) * kChunk, left = length - start;
      Chunk<kColumns> result{static_cast<int>(left < kChunk ? left : kChunk), {}};
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        result.spans[i] = {addresses[i] + start * size_of(dtype(i)), dtype(i)};
      }
      return result;
    }
  };
  static constexpr int kCapacity = std::min<int>(kMostRows, kBatchBytes / sizeof(Row));

  int size = 0, blocks = 0;
  Row rows[kCapacity];

  // The last row that starts at or before `block`, which is never an empty one.
  __device__ __forceinline__ const Row& row_of(int block) const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      (rows[middle].first_block <= block ? low : high) = middle;
    }
    return rows[low];
  }

  __device__ __forceinline__ const Extra& group_of(const Row& row) const { return row; }

  // Packs the tables into as few batches as will hold them. `extras` has one entry per group.
  template <class Submit>
  static void pack(const Tables& tables, Submit submit, const Extra* extras = nullptr) {
    Batch batch;
    for (const Table* table : tables) {
      for (int64_t row = 0; row < table->rows; ++row) {
        if (batch.size == kCapacity) {
          submit(batch);
          batch.size = batch.blocks = 0;
        }
        batch.append(*table, row, extras ? extras[table->groups[row]] : Extra{});
      }
    }
    submit(batch);
  }

  void append(const Table& table, int64_t index, const Extra& extra) {
    Row& row = rows[size++] = {extra, {}, table.lengths[index], blocks, 0};
    for (int i = 0; i < kColumns; ++i) {
      const Column& column = table.columns[i];
      if (column.dtype != Dtype::none) row.addresses[i] = column.addresses[index];
      row.dtypes |= static_cast<uint32_t>(column.dtype) << 4 * i;
    }
    blocks += chunks_in(row.length);
  }
};

}  // namespace apex_adapt::cuda
