"""Why torch_npu is not loaded. It imports neither that nor torch, as both may fail to import."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
from importlib import metadata
from pathlib import Path

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def diagnose() -> str:
    """The first thing that is wrong, and its fix."""
    if importlib.util.find_spec("torch_npu") is None:
        return (
            "torch_npu is not installed. Install the CPU build of torch, and then the torch-npu "
            "of the same version, as docs/ascend.md shows."
        )
    torch, torch_npu = metadata.version("torch"), metadata.version("torch_npu")
    if _release(torch) != _release(torch_npu):
        return (
            f"torch_npu {torch_npu} does not match torch {torch}. Run "
            f"{_install_torch(torch_npu)}, or install torch_npu {_release(torch)}."
        )
    if Path(str(metadata.distribution("torch").locate_file("torch/lib/libtorch_cuda.so"))).exists():
        return (
            f"torch {torch} is a CUDA build, which is PyPI's default on x86-64, and torch_npu "
            f"needs the CPU build. Run {_install_torch(torch_npu)}."
        )
    try:
        ctypes.CDLL("libascendcl.so")
        ctypes.CDLL("libhccl.so")
    except OSError as error:
        return (
            f"CANN cannot be loaded ({error}). Install it, and run "
            "`source /usr/local/Ascend/ascend-toolkit/set_env.sh` before Python starts."
        )
    if os.environ.get(_AUTOLOAD, "1") != "1":
        return f"{_AUTOLOAD} keeps torch from loading torch_npu. Unset it, or import torch_npu."
    return "torch_npu did not load. Run `python -c 'import torch_npu'` to see why."


def _install_torch(torch_npu: str) -> str:
    return (
        f"`pip install --force-reinstall 'torch=={_release(torch_npu)}' "
        "--index-url https://download.pytorch.org/whl/cpu`"
    )


def _release(version: str) -> str:
    """2.7.1 for 2.7.1+cpu, 2.7.1rc1 and 2.7.1.post4."""
    return re.split(r"\.?[^\d.]", version)[0]
