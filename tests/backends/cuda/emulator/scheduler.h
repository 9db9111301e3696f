// Runs a grid on the host: block after block, with each thread of a block a fiber.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#include <functional>

namespace emulator {

extern uint3 threadIdx, blockIdx;

// Fails if the grid is beyond a GPU's limits, or if threads wait for others that never come.
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

// Returns whether any thread voted true.
bool barrier(bool vote);
void warp_barrier();
uint64_t shuffle(unsigned lanes, uint64_t value, unsigned source_lane);

// A device-side assertion. Unlike a GPU's, it fails its own launch and leaves later ones working.
void fail(const char* message);

// Every block finds it full of NaN.
void* shared_memory(const void* key, size_t bytes);

// What Python sets and reads, through ctypes.
struct Machine {
  int64_t driver_version = CUDART_VERSION;
  int64_t probe_error = 0, launch_error = 0;       // what the runtime is to answer
  int64_t reverse = 0;                             // run blocks and threads from last to first
  int64_t last_blocks = 0;                         // unless 0, run only so many of a grid's blocks
  int64_t launches = 0, device = -1, stream = -1;  // the last two are those of the latest launch
};

}  // namespace emulator

extern "C" __attribute__((visibility("default"))) emulator::Machine emulated_machine;
