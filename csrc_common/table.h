// The segment table: one row per tensor, one column of addresses per role.
#pragma once

#include <stdint.h>

#include "csrc_common/portable.h"

namespace apex_adapt {

enum class Dtype : int { none, float32, float16, bfloat16, int16, int8, uint8 };

// The columns of each op, in the order that the Python side passes them.
enum ScaleColumn { kIn, kOut, kAddend };
enum UpdateColumn { kParam, kWeight, kGrad, kStep, kFirstSlot };
constexpr UpdateColumn kRemainder = kWeight;  // in a narrow table, whose `param` is the weight
constexpr int kMaxColumns = 8, kMaxSlots = kMaxColumns - kFirstSlot;

// Rows are cut into chunks of a fixed size, and sums combine the chunks in order. So a result
// depends on neither the thread count nor the addresses.
constexpr int64_t kChunk = 16384;

struct Column {
  const uint64_t* addresses = nullptr;
  Dtype dtype = Dtype::none;  // none: the op runs without this role

  void drop(int64_t count) {
    if (addresses) addresses += count;
  }
};

// Where a row with narrow state lies in its whole tensor. It mirrors `dispatch.formats.Place`.
struct RowPlace {
  uint32_t width;   // groups of elements that share a scale start afresh after this many
  uint32_t stream;  // of random bits
  uint32_t first;   // the index of the row's first element, modulo 2^32
};

struct Table {
  int64_t rows = 0;
  const int64_t* lengths = nullptr;
  const int64_t* groups = nullptr;  // each row's index into the op's hyperparameter sets
  Column columns[kMaxColumns];

  // Only a table with narrow state has these.
  const RowPlace* places = nullptr;
  const float* floors = nullptr;  // for each hyperparameter set; see Formats::bound
  Column scales[kMaxSlots];

  // Leaves out the first `count` rows.
  void drop(int64_t count) {
    rows -= count, lengths += count, groups += count;
    if (places) places += count;
    for (Column& column : columns) column.drop(count);
    for (Column& column : scales) column.drop(count);
  }
};

// The first is for floats, and spares their loops a test.
APEX_INLINE int64_t size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }
APEX_INLINE int64_t size_of_any(Dtype dtype) { return dtype >= Dtype::int8 ? 1 : size_of(dtype); }

// Floats in any storage. An absent tensor has Dtype::none.
struct Array {
  void* data;
  Dtype dtype;

  APEX_INLINE explicit operator bool() const { return dtype != Dtype::none; }
  APEX_INLINE Array operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * size_of(dtype), dtype};
  }
};

}  // namespace apex_adapt
