// AdamP, whose sums are per channel. A warp takes a tile, and goes through it piece by piece.
#include "csrc_common/channels.h"
#include "csrc_cuda/reduce.cuh"
#include "csrc_cuda/rule.cuh"

namespace apex_adapt::cuda {
namespace {

constexpr int kWarps = kThreads / kWarp;
constexpr int64_t kTile = kChunk / kWarps;
constexpr int kWidths = RuleColumns<AdamP>::kWidths, kPieces = kWidths + 1, kColumns = kPieces + 1;

using AdamPBatch = RuleBatch<AdamP, kColumns>;
using RowChannels = Channels<kTile>;

__device__ __forceinline__ RowChannels channels_of(const AdamPBatch::Row& row) {
  return {row.length, static_cast<int64_t>(row.addresses[kWidths]),
          static_cast<Sums*>(__cvta_global_to_generic(row.addresses[kPieces]))};
}

__device__ __forceinline__ int64_t tile_of(const AdamPBatch::Row& row) {
  return int64_t{blockIdx.x - row.first_block} * kWarps + threadIdx.x / kWarp;
}

// The warp's threads share `length` elements of its tile.
template <unsigned kWrites, class Body>
__device__ __forceinline__ void sweep_piece(const Chunk<kColumns>& chunk, int start, int length,
                                            Body body) {
  const int first = threadIdx.x / kWarp * kTile + start;
  for (int at = first + threadIdx.x % kWarp; at < first + length; at += kWarp) {
    float x[kColumns] = {};
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if ((kRead<AdamP> >> i & 1) && chunk.spans[i].present) x[i] = chunk.spans[i].load(at);
    }
    body(x);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if ((kWrites >> i & 1) && chunk.spans[i].present) chunk.spans[i].store(at, x[i]);
    }
  }
}

__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    adamp_sums_kernel(const AdamPBatch __grid_constant__ batch, const float* factor) {
  const auto& row = batch.row_of(blockIdx.x);
  const RowChannels channels = channels_of(row);
  if (channels.width == 0) return;

  const AdamP rule = shared_rule<AdamP, false>(row, batch.group_of(row));
  const auto chunk = row.chunk(blockIdx.x);
  const float multiplier = factor ? *factor : 1;
  channels.each_piece(tile_of(row), [&](int64_t piece, int start, int length) {
    Sums sums{};
    sweep_piece<0>(chunk, start, length,
                   [&](auto& x) { add_terms(rule, multiplier, chunk, x, sums); });
    for (float& sum : sums.values) sum = merge_warp(sum, Norm{2});
    if (threadIdx.x % kWarp == 0) channels.pieces[piece] = sums;
  });
}

// One block per row.
__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    adamp_decide_kernel(const AdamPBatch __grid_constant__ batch) {
  const auto& row = batch.rows[blockIdx.x];
  const RowChannels channels = channels_of(row);
  if (channels.width == 0) return;

  const AdamP rule = shared_rule<AdamP, false>(row, batch.group_of(row));
  const auto mine = channels.survey(rule, threadIdx.x, kThreads);
  auto& all = shared<RowChannels::Survey>();
  const auto merge = [](float value, Norm norm, float& result) {
    value = merge_block(value, norm);
    if (threadIdx.x == 0) result = value;
    __syncthreads();
  };
  for (int i = 0; i < kMaxSums; ++i) merge(mine.total.values[i], Norm{2}, all.total.values[i]);
  merge(mine.largest_cosine, Norm{INFINITY}, all.largest_cosine);
  channels.decide(rule, all, threadIdx.x, kThreads);
}

__global__ void __launch_bounds__(kThreads, kResidentIfLarge)
    adamp_update_kernel(const AdamPBatch __grid_constant__ batch, const float* factor,
                        const float* skip) {
  if (is_set(skip)) return;
  const auto& row = batch.row_of(blockIdx.x);
  AdamP rule = shared_rule<AdamP, false>(row, batch.group_of(row));
  const auto chunk = row.chunk(blockIdx.x);
  const float multiplier = factor ? *factor : 1;

  RowChannels channels = channels_of(row);
  const bool is_vector = channels.width == 0;
  if (is_vector) channels.width = channels.length;
  channels.each_piece(tile_of(row), [&](int64_t piece, int start, int length) {
    if (!is_vector) rule.keep = channels.pieces[piece].values[0];
    sweep_piece<kUpdated<AdamP>>(chunk, start, length,
                                 [&](auto& x) { apply(rule, multiplier, chunk, x); });
  });
}

int64_t floats_for(const Table& table, int64_t row) {
  const int64_t width = table.columns[kWidths].addresses[row];
  return RowChannels{table.lengths[row], width, nullptr}.count_pieces() * kMaxSums;
}

}  // namespace

int64_t adamp_scratch(const Tables& tables) {
  int64_t floats = 0;
  for (const Table* table : tables) {
    for (int64_t row = 0; row < table->rows; ++row) floats += floats_for(*table, row);
  }
  return floats;
}

void adamp(Stream stream, const Tables& tables, const Groups& groups, const float* factor,
           const float* skip, float* scratch) {
  for (const Table* given : tables) {
    std::vector<uint64_t> pieces;
    for (int64_t row = 0; row < given->rows; scratch += floats_for(*given, row++)) {
      pieces.push_back(reinterpret_cast<uint64_t>(scratch));
    }
    Table table = *given;
    table.columns[kPieces] = {pieces.data(), Dtype::float32};
    pack_rule<AdamP, kColumns>({&table}, groups, [&](const AdamPBatch& batch) {
      launch(adamp_sums_kernel, batch.blocks, stream, batch, factor);
      launch(adamp_decide_kernel, batch.size, stream, batch);
      launch(adamp_update_kernel, batch.blocks, stream, batch, factor, skip);
    });
  }
}

}  // namespace apex_adapt::cuda
