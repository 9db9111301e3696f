// Included ahead of a .cu file, this lets a C++ compiler build it for the host.
//
// The types and the 16-bit conversions are those of the real CUDA headers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <tuple>

#include "tests/backends/cuda/emulator/scheduler.h"

#undef __launch_bounds__
#undef __grid_constant__
#undef __forceinline__
#define __launch_bounds__(...)
#define __grid_constant__ &  // all threads share the one copy, as on a GPU
#define __forceinline__ inline
#define cudaLaunchKernelEx emulator::launch

namespace emulator {

template <class To, class From>
To bit_cast(From value) {
  To result{};
  memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

template <class... Params, class... Args>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Params...),
                   const Args&... args) {
  static_assert((0 + ... + sizeof(Params)) <= 32764, "a GPU takes no larger arguments");
  const std::tuple<std::decay_t<Params>...> copies(args...);
  return run_grid(*config, [&] { std::apply(kernel, copies); });
}

}  // namespace emulator

using emulator::blockIdx;
using emulator::threadIdx;

inline float __uint_as_float(uint32_t bits) { return emulator::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return emulator::bit_cast<uint32_t>(x); }
inline void* __cvta_global_to_generic(size_t address) { return reinterpret_cast<void*>(address); }

template <class T>
void __stwb(T* place, T value) {
  *place = value;
}

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = sin(M_PI * x), *cosine = cos(M_PI * x);
}

inline void __syncthreads() { emulator::barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote); }
inline void __syncwarp() { emulator::warp_barrier(); }

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  const auto bits = emulator::bit_cast<uint64_t>(value);
  return emulator::bit_cast<T>(emulator::shuffle(lanes, bits, threadIdx.x % 32 ^ distance));
}

namespace apex_adapt::cuda {

// On the heap, where AddressSanitizer knows its bounds.
template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(emulator::shared_memory(&key, sizeof(T)));
}

using emulator::fail;

}  // namespace apex_adapt::cuda
