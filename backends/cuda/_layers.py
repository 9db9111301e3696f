"""What the layer ops need on a GPU, beyond what all compiled kernels share."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable

import torch
from torch import Tensor, cuda

from apex_adapt.dispatch._layer_contract import Kernel, layer_ops

from .._native_layers import NativeLayers

_RMS_NORM_IS_FUSED = hasattr(torch.ops.aten, "_fused_rms_norm_backward")


class CudaLayers(NativeLayers):
    _launch: Callable[..., None]
    row_alignment = 16

    def is_capturing(self, device: torch.device) -> bool:
        return cuda.is_current_stream_capturing()

    def wide_matmul(self, dtype: torch.dtype, device: torch.device) -> Kernel | None:
        return _wide_matmul if _has_wide_matmul(dtype, device) else None

    def torch_is_faster_below(self, layer: str, dtype: torch.dtype) -> int:
        """Below this, our kernels save the GPU far less time than Python costs the host."""
        return 2**22 if layer != "rms_norm" or _RMS_NORM_IS_FUSED else 0

    def _launch_layer(self, op: str, device: torch.device, *call: Any) -> None:
        self._launch(op, device, _multiprocessors(device), *call)


@CudaLayers.implements("weight_grad")
def _weight_grad(x: Tensor, dy: Tensor, out: Tensor, may_round: bool) -> None:
    if x.dtype is not out.dtype and _has_wide_matmul(x.dtype, x.device):
        _wide_matmul(dy.T, x, out, 1)
    else:
        layer_ops()["weight_grad"].reference(x, dy, out, may_round)


def _wide_matmul(a: Tensor, b: Tensor, out: Tensor, beta: int) -> None:
    torch.ops.aten.addmm.dtype_out(out, a, b, out.dtype, beta=beta, out=out)


@lru_cache(maxsize=None)
def _has_wide_matmul(dtype: torch.dtype, device: torch.device) -> bool:
    """It came in torch 2.8, and in bf16 needs Ampere. Some builds refuse its fp32 sum."""
    if dtype is torch.bfloat16 and cuda.get_device_capability(device) < (8, 0):
        return False
    x = torch.zeros(8, 8, dtype=dtype, device=device)
    try:
        _wide_matmul(x, x, x.float(), 1)
    except (AttributeError, RuntimeError):
        return False
    return True


@lru_cache(maxsize=None)
def _multiprocessors(device: torch.device) -> int:
    return cuda.get_device_properties(device).multi_processor_count
