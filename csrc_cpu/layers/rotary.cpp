// Rotary embedding. A row is one token of one sample, whose heads share a row of the tables.
#include "csrc_common/layers/rotary.h"

#include "csrc_cpu/layer.h"

namespace apex_adapt::cpu {
namespace {

APEX_INLINE void rotate(const Rotary& op, Array x, Array y, Array cos, Array sin, int64_t half) {
  for (int64_t part = 0; part < op.rotated; part += 2 * half) {
    cover(half, [&](Lanes at) LAMBDA_INLINE {
      const Lanes first{part + at.start, at.count}, second{first.start + half, at.count};
      Floats a = first.load(x), b = second.load(x);
      op.turn(a, b, first.load(cos), first.load(sin), second.load(cos), second.load(sin));
      first.store(y, a), second.store(y, b);
    });
  }
  const int64_t copied = (op.channels - op.rotated) * size_of(x.dtype);
  if (copied) memcpy((y + op.rotated).data, (x + op.rotated).data, copied);
}

void rotary(Rotary op, Task task) {
  const int64_t half = op.rotated / (2 * op.parts);
  // The rows are taken in the order in which the result stores them.
  const bool batch_first = op.queries.y_strides.first < op.queries.y_strides.second;
  for (int64_t row = task.first; row < task.last; ++row) {
    const int64_t token = batch_first ? row % op.tokens : row / op.batch;
    const int64_t sample = batch_first ? row / op.tokens : row % op.batch;
    const int64_t table = sample * op.table_stride + op.position(token) * op.rotated;
    for (const Heads& heads : {op.queries, op.keys}) {
      for (int64_t head = 0; head < heads.count; ++head) {
        const Array x = heads.x + heads.x_strides(token, sample, head);
        const Array y = heads.y + heads.y_strides(token, sample, head);
        rotate(op, x, y, op.cos + table, op.sin + table, half);
      }
    }
  }
}

void run(const Call& call, const Rotary& op) {
  require(bool{op.sin}, "this kernel takes cosines and sines, not angles");
  spread<rotary>(call, op, {op.tokens * op.batch, op.queries.count * op.channels, op.queries.y});
}

APEX_LAYER_KERNEL(rotary)(const Call& call) {
  const Rotary op = Rotary::of_one_tensor(call);
  for (int64_t i = 0; i < op.offset_count; ++i) {
    require(op.is_in_order(i), "cu_seqlens must rise from 0 to the %ld tokens, but entry %ld is %d",
            op.tokens, i, op.offsets[i]);
  }
  for (int64_t token = 0; token < op.tokens; ++token) {
    check_range(op.position(token), op.positions, "position", "rows in the rotary table");
  }
  run(call, op);
}

APEX_LAYER_KERNEL(rotary_qk)(const Call& call) { run(call, Rotary::of_queries_and_keys(call)); }

}  // namespace
}  // namespace apex_adapt::cpu
