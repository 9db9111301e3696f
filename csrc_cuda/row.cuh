// How a team reads and writes a row: in pieces of kWidth neighbouring elements, dealt out in turn.
//
// kWidth is 8 where all of an op's large tensors are 16-bit, and otherwise 4. A piece moves in one
// instruction if it is whole and aligned, and else element by element, so no sum depends on an
// address. Dtypes are run-time values: one uniform branch per piece costs less than the memory
// traffic hides, and keeps an op to two kernels.
#pragma once

#include <type_traits>

#include "csrc_cuda/layer.cuh"
#include "csrc_cuda/storage.cuh"
#include "csrc_cuda/team.cuh"

namespace apex_adapt::cuda {

// The pieces of a row that a thread loads at once and keeps in registers. A block so holds 8,192
// 16-bit elements or 4,096 others, and reads the rest of a longer row again in each pass.
constexpr int kHeld = 4;

// Calls `body` with the kWidth for these tensors, as a type that converts to it.
template <class Body, class... Arrays>
void with_width(Body body, Arrays... arrays) {
  if (((arrays.dtype != Dtype::float32) && ...)) return body(std::integral_constant<int, 8>{});
  body(std::integral_constant<int, 4>{});
}

struct Piece {
  int at, left;   // its first column, and the number of columns from there to the row's end
  int slot = -1;  // where it is held, if it is: a constant once loops are unrolled

  __device__ __forceinline__ bool is_held() const { return slot >= 0; }
  __device__ __forceinline__ bool has(int lane) const { return lane < left; }
};

// One thread's pieces of a row of `length` elements.
template <int kWidth, int kSlots = kHeld>
class Share {
 public:
  __device__ __forceinline__ Share(const Team& team, int length)
      : first_(team.rank() * kWidth), stride_(team.size() * kWidth), length_(length) {}

  template <class Visit>
  __device__ __forceinline__ void each_held(Visit visit) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const int at = first_ + slot * stride_;
      if (at < length_) visit(Piece{at, length_ - at, slot});
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_from(int index, Visit visit) const {
#pragma unroll 1
    for (int at = first_ + index * stride_; at < length_; at += stride_) {
      visit(Piece{at, length_ - at});
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    each_held(visit);
    each_from(kSlots, visit);
  }

 private:
  int first_, stride_, length_;
};

template <int kWidth>
struct alignas(16) Floats {
  float lanes[kWidth];

  __device__ __forceinline__ float& operator[](int lane) { return lanes[lane]; }
  __device__ __forceinline__ float operator[](int lane) const { return lanes[lane]; }
};

template <int kWidth, class Visit>
__device__ __forceinline__ void each_lane(Visit visit) {
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) visit(lane);
}

// The floats `of(0)`, `of(1)` and so on.
template <int kWidth, class Function>
__device__ __forceinline__ Floats<kWidth> lanes(Function of) {
  Floats<kWidth> result;
  each_lane<kWidth>([&](int lane) { result[lane] = of(lane); });
  return result;
}

// Half the instructions of expf. For x up to 0 it is off by at most 2e-7, relative to exp(0).
__device__ __forceinline__ float quick_exp(float x) { return exp2f(x * float{M_LOG2E}); }

// Calls `body` with a dtype that the compiler knows.
template <int kWidth, class Body>
__device__ __forceinline__ void with_known(Dtype dtype, Body body) {
  if (kWidth == 4 && dtype == Dtype::float32) return body(Dtype::float32);
  if (dtype == Dtype::float16) return body(Dtype::float16);
  body(Dtype::bfloat16);
}

__device__ __forceinline__ Span span_of(Array array) {
  return {reinterpret_cast<uint64_t>(array.data), array.dtype};
}

template <int kWidth>
__device__ __forceinline__ Span span_of(Array row, Piece piece) {
  const unsigned size = kWidth == 8 ? 2 : size_of(row.dtype);
  return {span_of(row).address + uint64_t{size} * static_cast<unsigned>(piece.at), row.dtype};
}

// Pieces start at multiples of kWidth, so they are as aligned as their row.
template <int kWidth>
__device__ __forceinline__ bool moves_at_once(Array row, Piece piece) {
  return piece.left >= kWidth && Packet<kWidth>::is_aligned(span_of(row));
}

// Starts a load without waiting for it. Lanes past the row's end are 0.
template <int kWidth>
__device__ __forceinline__ Packet<kWidth> fetch(Array row, Piece piece) {
  const Span span = span_of<kWidth>(row, piece);
  Packet<kWidth> packet;
  if (__builtin_expect(moves_at_once<kWidth>(row, piece), true)) {
    packet.load(span, 0);
  } else {
    packet.load_first(span, piece.left);
  }
  return packet;
}

template <int kWidth>
__device__ __forceinline__ Floats<kWidth> unpack(const Packet<kWidth>& packet, Dtype dtype) {
  Floats<kWidth> result;
  with_known<kWidth>(dtype, [&](Dtype known) {
    result = lanes<kWidth>([&](int lane) { return packet.get(lane, known); });
  });
  return result;
}

template <int kWidth>
__device__ __forceinline__ void write(Array row, Piece piece, const Floats<kWidth>& values) {
  const Span span = span_of<kWidth>(row, piece);
  Packet<kWidth> packet;
  with_known<kWidth>(row.dtype, [&](Dtype known) { packet.set_all(known, values.lanes); });
  if (__builtin_expect(moves_at_once<kWidth>(row, piece), true)) {
    packet.store(span, 0);
  } else {
    packet.store_first(span, piece.left);
  }
}

// For a weight or a table, which may be fp32 whatever kWidth is. An absent one reads as `absent`.
template <int kWidth>
__device__ __forceinline__ Floats<kWidth> read(Array row, Piece piece, float absent = 0) {
  if (!row) return lanes<kWidth>([&](int) { return absent; });
  if (kWidth == 4 || row.dtype != Dtype::float32) {
    return unpack(fetch<kWidth>(row, piece), row.dtype);
  }
  const Array floats{row.data, Dtype::float32};
  const Packet<4> halves[] = {fetch<4>(floats, piece),
                              fetch<4>(floats, {piece.at + 4, piece.left - 4})};
  return lanes<kWidth>([&](int lane) { return halves[lane / 4].get(lane % 4, floats.dtype); });
}

// A thread's share of one row of a large tensor.
template <int kWidth, int kSlots = kHeld>
class Row {
 public:
  __device__ __forceinline__ Row(Array row, const Share<kWidth, kSlots>& share) : row_(row) {
    share.each_held([&](Piece piece) { held_[piece.slot] = fetch<kWidth>(row, piece); });
  }

  __device__ __forceinline__ Floats<kWidth> operator[](Piece piece) const {
    return unpack(piece.is_held() ? held_[piece.slot] : fetch<kWidth>(row_, piece), row_.dtype);
  }

 private:
  Array row_;
  Packet<kWidth> held_[kSlots];
};

}  // namespace apex_adapt::cuda
