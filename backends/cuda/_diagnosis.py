"""Says why the kernels cannot run, and what to do about it."""

from __future__ import annotations

from typing import Any

import torch
from torch import cuda

_OLD_DRIVER = {
    "cudaErrorInsufficientDriver",
    "cudaErrorCallRequiresNewerDriver",
    "cudaErrorUnsupportedPtxVersion",
}
_LARGE_PARAMETERS = 12_010
_NOT_BUILT = {"cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction"}


def missing_gpu(kernels: Any) -> str | None:
    """Why torch has no NVIDIA GPU, or None if it has one. `kernels` may be None."""
    # torch_npu never loads beside a GPU, but its `transfer_to_npu` makes `torch.cuda` claim one.
    npu = getattr(torch, "npu", None)
    if cuda.is_available() and not torch.version.hip and not (npu and npu.is_available()):
        return None
    if torch.version.hip:
        return (
            f"torch {torch.__version__} is a ROCm build, and the cuda backend is for NVIDIA GPUs. "
            "On an AMD GPU, use the `reference` profile, which trains in plain torch."
        )
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch."
    driver = ""
    if kernels is not None:
        driver = f" ({_driver(kernels)}, and torch needs CUDA {torch.version.cuda})"
    return (
        f"torch finds no NVIDIA GPU{driver}. Check that `nvidia-smi` shows one with a recent "
        "driver, and that CUDA_VISIBLE_DEVICES does not hide it."
    )


def old_driver(kernels: Any) -> str | None:
    """The runtime loads the kernels on an older driver too, and only their launch would fail."""
    if kernels.driver_version() >= _LARGE_PARAMETERS:
        return None
    return (
        f"the kernels take 32 KB of parameters, which needs CUDA {_release(_LARGE_PARAMETERS)}, "
        f"but {_driver(kernels)}. Update the driver to release 530 or later."
    )


def cause_and_fix(error: Exception, kernels: Any) -> str:
    """For an error of the CUDA runtime on the current device."""
    code = str(error).partition(":")[0]
    if code in _OLD_DRIVER:
        return (
            f"the kernels were built with CUDA {_release(kernels.toolkit_version())}, but "
            f"{_driver(kernels)} ({code}). Update the driver, or set CUDA_HOME to a toolkit that "
            "it supports and reinstall apex-adapt."
        )
    if code in _NOT_BUILT:
        capability = "{}.{}".format(*cuda.get_device_capability())
        return (
            f"the kernels were built for {kernels.architectures}, but this GPU has compute "
            f"capability {capability} ({code}). Reinstall apex-adapt with "
            f"TORCH_CUDA_ARCH_LIST={capability}."
        )
    return (
        f"{error}. The fault may be an earlier kernel's: run again with CUDA_LAUNCH_BLOCKING=1 to "
        "find it. APEX_ADAPT_PROFILE=reference trains without our kernels."
    )


def _driver(kernels: Any) -> str:
    version = kernels.driver_version()
    return f"the driver supports CUDA {_release(version)}" if version else "no driver is installed"


def _release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
