// Spreads a layer's rows over the threads.
#pragma once

#include "csrc_common/call.h"

namespace apex_adapt::cpu {

struct Work {
  int64_t rows, width;
  Array result{};       // if the op fills [rows, width] of one, in order
  int64_t bands = 0;    // an op that sums over rows fixes them, so that threads cannot change a sum
  int64_t scratch = 0;  // how many floats each task needs for itself
};

struct Task {
  int64_t first, last;  // the rows from `first` up to `last`
  int64_t band;         // which of the partial sums they make up
  float* scratch;
};

// Calls `run(context, task)` for tasks that together cover the rows. `run` must not throw.
void run_tasks(const Call&, Work, void (*run)(const void* context, Task), const void* context);

// Room for `sums` sums over the rows of [rows, width], in a number of bands that suits that size.
Partials partials_for(const Call&, int sums, int64_t rows, int64_t width);

}  // namespace apex_adapt::cpu
