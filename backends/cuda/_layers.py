"""What the layer ops need on a GPU, beyond what all compiled kernels share."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable

import torch
from torch import Tensor, cuda

from apex_adapt.dispatch._layer_contract import layer_ops

from .._native_layers import NativeLayers

_ADDMM_WIDENS = "dtype_out" in torch.ops.aten.addmm.overloads()  # since torch 2.8
_RMS_NORM_IS_FUSED = hasattr(torch.ops.aten, "_fused_rms_norm_backward")


class CudaLayers(NativeLayers):
    _launch: Callable[..., None]

    def torch_is_faster_below(self, layer: str, dtype: torch.dtype) -> int:
        """Below this, our kernels save the GPU far less time than Python costs the host."""
        return 2**22 if layer != "rms_norm" or _RMS_NORM_IS_FUSED else 0

    def _launch_layer(self, op: str, device: torch.device, *call: Any) -> None:
        self._launch(op, device, _multiprocessors(device), *call)


@CudaLayers.implements("weight_grad")
def _weight_grad(x: Tensor, dy: Tensor, out: Tensor, may_round: bool) -> None:
    if x.dtype is not out.dtype and _ADDMM_WIDENS and x.is_cuda:
        torch.addmm(out, dy.T, x, out_dtype=out.dtype, out=out)
    else:
        layer_ops()["weight_grad"].reference(x, dy, out, may_round)


@lru_cache(maxsize=None)
def _multiprocessors(device: torch.device) -> int:
    return cuda.get_device_properties(device).multi_processor_count
