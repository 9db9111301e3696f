// Sums over rows, for the gradient of a weight or a bias. Each block sums the rows that it meets
// into a band of its own, and a second kernel adds up the bands.
#pragma once

#include "csrc_cuda/row.cuh"

namespace apex_adapt::cuda {

constexpr int kStrip = 8192;  // the most columns whose sums one block can keep in registers

// Into how many bands to split the rows, so that each multiprocessor gets one band of one strip.
inline int64_t count_bands(const Call& call, int64_t rows, int64_t width) {
  const int64_t strips = std::max<int64_t>(divide_up(width, kStrip), 1);
  return std::min(rows, std::max<int64_t>(call.place.processors / strips, 1));
}

// The sums of a thread's first kPieces pieces.
template <int kWidth, int kPieces, int kBlock = kThreads>
class ColumnSums {
 public:
  __device__ __forceinline__ void add(int slot, const Floats<kWidth>& values) {
    each_lane<kWidth>([&](int lane) { sums_[slot][lane] += values[lane]; });
  }

  // Adds up the block's teams. Every thread must call.
  __device__ __forceinline__ void store(const Team& team, float* band, int width) const {
    auto& pieces = shared<Floats<kWidth>[kPieces * kBlock]>();
    const int per_team = kPieces * team.size();
    __syncthreads();  // the memory may still be in use
#pragma unroll
    for (int slot = 0; slot < kPieces; ++slot) {
      pieces[team.index_in_block() * per_team + slot * team.size() + team.rank()] = sums_[slot];
    }
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < per_team * kWidth && at < width; at += kBlock) {
      float total = 0;
      for (int i = at / kWidth; i < kPieces * kBlock; i += per_team)
        total += pieces[i][at % kWidth];
      band[at] = total;
    }
  }

 private:
  Floats<kWidth> sums_[kPieces] = {};
};

namespace {

constexpr int kColumnsPerBlock = 16;

__global__ void add_bands_kernel(Partials partials, int width, Array first, Array second) {
  constexpr int kWays = kThreads / kColumnsPerBlock;
  const int strips = divide_up(width, kColumnsPerBlock), which = blockIdx.x / strips;
  const int column = blockIdx.x % strips * kColumnsPerBlock + threadIdx.x % kColumnsPerBlock;
  const float* bands = partials.data + which * partials.bands * width + column;

  float total = 0;
#pragma unroll 8
  for (int64_t band = threadIdx.x / kColumnsPerBlock; column < width && band < partials.bands;
       band += kWays) {
    total += bands[band * width];
  }
  auto& totals = shared<float[kThreads]>();
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= kColumnsPerBlock || column >= width) return;
  for (int way = 1; way < kWays; ++way) total += totals[way * kColumnsPerBlock + threadIdx.x];
  span_of(which ? second : first).store(column, total);
}

void add_bands(const Call& call, Partials partials, int width, Array first, Array second = {}) {
  const int blocks = (second ? 2 : 1) * divide_up(width, kColumnsPerBlock);
  launch(add_bands_kernel, blocks, call, partials, width, first, second);
}

}  // namespace
}  // namespace apex_adapt::cuda
