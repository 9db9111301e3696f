// What every file in layers/ needs in order to register its kernels and to queue them.
#pragma once

#include "csrc_common/call.h"
#include "csrc_cuda/launch.cuh"

namespace apex_adapt::cuda {

constexpr const char* kLayerTarget = "cuda";

template <class... Params, class... Args>
void launch(void (*kernel)(Params...), Grid grid, const Call& call, const Args&... args) {
  launch(kernel, grid, Stream{call.place.device, call.place.stream}, args...);
}

}  // namespace apex_adapt::cuda
