// This file is never built with a sanitizer. It tells whichever one is loaded about each switch
// of stack, and tells ThreadSanitizer that only a barrier orders the threads of a block. So a race
// is reported whatever the schedule.
#include "tests/backends/cuda/emulator/scheduler.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <map>
#include <vector>

#define WEAK extern "C" __attribute__((weak))
WEAK void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t bytes);
WEAK void __sanitizer_finish_switch_fiber(void* saved, const void** old_stack, size_t* old_bytes);
WEAK void* __tsan_get_current_fiber();
WEAK void* __tsan_create_fiber(unsigned flags);
WEAK void __tsan_switch_to_fiber(void* fiber, unsigned flags);
WEAK void __tsan_acquire(void* token);
WEAK void __tsan_release(void* token);
WEAK void AnnotateIgnoreWritesBegin(const char* file, int line);
WEAK void AnnotateIgnoreWritesEnd(const char* file, int line);

namespace emulator {

uint3 threadIdx, blockIdx;

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kTsanNoSync = 1;
constexpr size_t kStackBytes = 128 << 10, kMaxSharedBytes = 48 << 10;

struct Fiber {
  void* resume[5];  // for __builtin_longjmp, which unlike swapcontext makes no system call
  bool started = false, done = false;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* tsan = nullptr;
};

// Where threads meet. Rounds alternate between two sets of slots, because a thread may arrive for
// the next round before the others have read this one.
struct Meeting {
  unsigned arrived = 0, round = 0;
  uint64_t slots[2][kWarp] = {};
};

Fiber scheduler, fibers[kMaxThreads];
Meeting block_meeting, warp_meetings[kMaxThreads / kWarp];
std::map<const void*, std::vector<char>> shared_arrays;
const std::function<void()>* body;
unsigned block_size;
bool progressed, broke_a_limit, asserted;
char block_start, block_end;  // tokens

void release(void* token) {
  if (__tsan_release) __tsan_release(token);
}

void acquire(void* token) {
  if (__tsan_acquire) __tsan_acquire(token);
}

void fiber_main();

__attribute__((noinline)) void enter(Fiber& to) {
  if (to.started) __builtin_longjmp(to.resume, 1);
  static ucontext_t context;
  to.started = true;
  getcontext(&context);
  context.uc_stack = {const_cast<void*>(to.stack), 0, to.stack_bytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

void finish_switch(void* saved, bool from_scheduler) {
  if (!__sanitizer_finish_switch_fiber) return;
  Fiber ignored, &previous = from_scheduler ? scheduler : ignored;
  __sanitizer_finish_switch_fiber(saved, &previous.stack, &previous.stack_bytes);
}

__attribute__((noinline)) void switch_to(Fiber& to, Fiber& from) {
  void* saved = nullptr;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&saved, to.stack, to.stack_bytes);
  }
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, kTsanNoSync);
  if (__builtin_setjmp(from.resume) == 0) enter(to);
  finish_switch(saved, &from != &scheduler);
}

void yield() { switch_to(scheduler, fibers[threadIdx.x]); }

void fiber_main() {
  finish_switch(nullptr, true);
  for (;;) {
    acquire(&block_start);
    (*body)();
    release(&block_end);
    fibers[threadIdx.x].done = progressed = true;
    yield();
  }
}

void meet(Meeting& meeting, unsigned members) {
  const unsigned round = meeting.round;
  progressed = true;
  if (++meeting.arrived == members) meeting.arrived = 0, ++meeting.round;
  while (meeting.round == round) yield();
}

void prepare(Fiber& fiber) {
  if (!fiber.stack) fiber.stack = malloc(fiber.stack_bytes = kStackBytes);
  if (!fiber.tsan && __tsan_create_fiber) fiber.tsan = __tsan_create_fiber(0);
  fiber.done = false;
}

// False if some threads are stuck. They start afresh next time.
bool run_block() {
  block_meeting = {};
  for (Meeting& meeting : warp_meetings) meeting = {};
  for (unsigned i = 0; i < block_size; ++i) prepare(fibers[i]);
  release(&block_start);
  do {
    progressed = false;
    for (unsigned i = 0; i < block_size; ++i) {
      threadIdx.x = emulated_machine.reverse ? block_size - 1 - i : i;
      if (!fibers[threadIdx.x].done) switch_to(fibers[threadIdx.x], scheduler);
    }
  } while (progressed);
  acquire(&block_end);
  shared_arrays.clear();

  bool finished = true;
  for (unsigned i = 0; i < block_size; ++i) {
    if (!fibers[i].done) finished = fibers[i].started = false;
  }
  return finished;
}

}  // namespace

bool barrier(bool vote) {
  uint64_t& votes = block_meeting.slots[block_meeting.round % 2][0];
  votes = (block_meeting.arrived && votes) || vote;
  release(&votes);
  meet(block_meeting, block_size);
  acquire(&votes);
  return votes;
}

void warp_barrier() {
  Meeting& meeting = warp_meetings[threadIdx.x / kWarp];
  void* token = meeting.slots[meeting.round % 2];
  release(token);
  meet(meeting, kWarp);
  acquire(token);
}

uint64_t shuffle(unsigned lanes, uint64_t value, unsigned source_lane) {
  Meeting& meeting = warp_meetings[threadIdx.x / kWarp];
  uint64_t* slots = meeting.slots[meeting.round % 2];
  slots[threadIdx.x % kWarp] = value;
  meet(meeting, __builtin_popcount(lanes));
  return slots[source_lane];
}

void fail(const char* message) {
  fprintf(stderr, "Assertion `%s` failed.\n", message);
  asserted = true;
}

void* shared_memory(const void* key, size_t bytes) {
  // Allocating is no write by the thread that happens to ask first.
  if (AnnotateIgnoreWritesBegin) AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  void* memory = shared_arrays.try_emplace(key, bytes, '\xff').first->second.data();
  if (AnnotateIgnoreWritesEnd) AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  size_t total = 0;
  for (const auto& entry : shared_arrays) total += entry.second.size();
  broke_a_limit |= total > kMaxSharedBytes;
  return memory;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  Machine& machine = emulated_machine;
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (machine.launch_error) return static_cast<cudaError_t>(machine.launch_error);
  if (grid.x < 1 || grid.x > INT32_MAX || block.x < 1 || block.x > kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  if (grid.y * grid.z * block.y * block.z != 1 || config.dynamicSmemBytes) {
    return cudaErrorNotSupported;
  }
  ++machine.launches;
  machine.stream = reinterpret_cast<intptr_t>(config.stream);

  body = &thread, block_size = block.x, broke_a_limit = asserted = false, scheduler.started = true;
  if (__tsan_get_current_fiber) scheduler.tsan = __tsan_get_current_fiber();
  const int64_t first =
      machine.last_blocks ? std::max<int64_t>(grid.x - machine.last_blocks, 0) : 0;
  for (int64_t i = first; i < grid.x; ++i) {
    blockIdx.x = machine.reverse ? grid.x - 1 - (i - first) : i;
    if (!run_block()) return cudaErrorLaunchTimeout;
  }
  if (asserted) return cudaErrorAssert;
  return broke_a_limit ? cudaErrorLaunchOutOfResources : cudaSuccess;
}

}  // namespace emulator
