// The arguments and the maths of the rotary embedding, of one tensor or of queries and keys.
#pragma once

#include "csrc_common/call.h"

namespace apex_adapt {
namespace {

// One tensor to rotate and its result. The strides are of tokens, samples and heads.
struct Heads {
  int64_t count = 0;
  Array x{}, y{};
  Strides x_strides{}, y_strides{};
};

struct Rotary {
  int64_t tokens, batch, channels, positions, rotated, parts = 1;
  bool backward;
  Heads queries, keys;       // a single tensor counts as queries
  Array cos, sin;            // without `sin`, `cos` holds the angles
  int64_t table_stride = 0;  // from one sample's tables to the next's
  const int32_t* offsets = nullptr;
  int64_t offset_count = -1;  // unless the sequences are packed

  static Rotary of_one_tensor(const Call& call) {
    Rotary op;
    const Argument& x = call["x"];
    op.tokens = x.size(0), op.batch = x.size(1), op.channels = x.size(3);
    op.parts = call["parts"].integer;
    Heads& heads = op.queries;
    heads.count = x.size(2);
    const Argument::Shape shape = {op.tokens, op.batch, heads.count, op.channels};
    heads.x = x.strided_floats(shape, heads.x_strides);
    heads.y = call["y"].strided_floats(shape, heads.y_strides, heads.x.dtype);
    if (call["offsets"].is_given()) op.offset_count = call["offsets"].numel();
    op.offsets = call["offsets"].int32s(op.offset_count);
    op.read_tables(call, 1);
    return op;
  }

  static Rotary of_queries_and_keys(const Call& call) {
    Rotary op;
    op.batch = call["q"].size(0), op.tokens = call["q"].size(2), op.channels = call["q"].size(3);
    op.queries = op.heads_before_tokens(call["q"], call["q_out"], Dtype::none);
    op.keys = op.heads_before_tokens(call["k"], call["k_out"], op.queries.x.dtype);
    const bool shared = call["cos"].size(0) == 1;
    op.read_tables(call, shared ? 1 : op.batch);
    op.table_stride = shared ? 0 : op.positions * op.rotated;
    return op;
  }

  APEX_INLINE bool is_packed() const { return offset_count >= 0; }

  // Whether offset `i` is as it must be: they rise from 0 to the number of tokens.
  APEX_INLINE bool is_in_order(int64_t i) const {
    const bool rises = i == 0 ? offsets[0] == 0 : offsets[i] >= offsets[i - 1];
    return rises && (i + 1 < offset_count || offsets[i] == tokens);
  }

  // The token's row in the tables. It is never negative, but may be `positions` or more.
  APEX_INLINE int64_t position(int64_t token) const {
    int64_t start = 0;
    for (int64_t low = 0, high = offset_count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (offsets[middle] <= token) {
        start = offsets[middle];
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return token - start;
  }

  // Turns a channel of a first half together with its partner in the second.
  template <class T>
  APEX_INLINE void turn(T& a, T& b, T cos_a, T sin_a, T cos_b, T sin_b) const {
    const T turned = a * cos_a + b * (backward ? sin_b : -sin_a);
    b = b * cos_b + a * (backward ? -sin_a : sin_b);
    a = turned;
  }

 private:
  Heads heads_before_tokens(const Argument& x, const Argument& y, Dtype dtype) const {
    const auto by_token = [](Strides of) { return Strides{of.third, of.first, of.second}; };
    Heads heads{x.size(1)};
    const Argument::Shape shape = {batch, heads.count, tokens, channels};
    heads.x = x.strided_floats(shape, heads.x_strides, dtype);
    heads.y = y.strided_floats(shape, heads.y_strides, heads.x.dtype);
    heads.x_strides = by_token(heads.x_strides);
    heads.y_strides = by_token(heads.y_strides);
    return heads;
  }

  void read_tables(const Call& call, int64_t samples) {
    backward = call["backward"].integer;
    positions = call["cos"].size(-2);
    rotated = call["cos"].size(-1);
    cos = call["cos"].floats(samples * positions * rotated);
    sin = call["sin"].floats(samples * positions * rotated, cos.dtype);
    require(rotated <= channels && parts > 0 && rotated % (2 * parts) == 0,
            "cannot rotate %ld of %ld channels in %ld part(s)", rotated, channels, parts);
    require(is_packed() || positions >= tokens, "a table of %ld positions cannot serve %ld tokens",
            positions, tokens);
  }
};

}  // namespace
}  // namespace apex_adapt
