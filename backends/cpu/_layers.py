"""What the CPU adds to the native layer ops."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from apex_adapt.dispatch import LayerOp
from apex_adapt.dispatch._layer_contract import Kernel

from .._native_layers import NativeLayers

_CPU = torch.device("cpu")  # Comparing with it is quicker than reading a device's type.


class CpuLayers(NativeLayers):
    instruction_set: str

    def torch_is_faster_below(self, layer: str, dtype: torch.dtype) -> int:
        """No 16-bit LayerNorm, since torch would sum the parameters' gradients in 16 bits too."""
        if layer == "gated_mlp":
            return 2**12
        return 2**18 if layer == "layer_norm" and dtype is torch.float32 else 0

    def layer_kernel(self, op: LayerOp) -> Kernel | None:
        kernel = super().layer_kernel(op)
        return partial(_rotate_by_tables, kernel) if kernel and op.name == "rotary" else kernel

    def _maker_of(self, y: Tensor) -> partial[Tensor]:
        """The compiler's allocator skips the dispatcher."""
        allocate = vars(torch._C)["_dynamo"].guards._empty_strided_cpu
        return partial(allocate, tuple(y.shape), y.stride(), y.dtype)

    def _launch_layer(self, op: str, device: torch.device, *call: Any) -> None:
        if device != _CPU and device.type != "cpu":
            raise ValueError(f"the CPU backend cannot run {op} on tensors on {device}")
        getattr(self._kernels, op)(self.instruction_set, torch.get_num_threads(), *call)


def _rotate_by_tables(rotary: Kernel, x: Tensor, cos: Tensor, sin: Any, *rest: Any) -> Tensor:
    if sin is None:  # every head and sample shares them, and no position is beyond its token
        cos, sin = cos[: len(x)].cos(), cos[: len(x)].sin()
    return rotary(x, cos, sin, *rest)
