"""The layer ops on torch_npu's fused kernels: whichever the modules of `layers` register.

The bindings check almost none of CANN's limits, so each op objects to what lies outside them.
"""

from __future__ import annotations

import importlib
import math
import pkgutil
from functools import lru_cache

import torch
from torch import Tensor

from apex_adapt.dispatch import LayerOp, LayerOps, Objection
from apex_adapt.dispatch._layer_contract import Kernel

from . import _chip, layers

# torch_npu has this kernel from its 26.1.0 releases on, with torch 2.9 or later.
_WIDENING = "aten::addmm.dtype_out"
_TORCH_WIDENS = "dtype_out" in torch.ops.aten.addmm.overloads()


class NpuLayers(LayerOps):
    def layer_kernel(self, op: LayerOp) -> Kernel | None:
        _import_layers()
        return super().layer_kernel(op)

    def torch_is_faster_below(self, layer: str, dtype: torch.dtype) -> float:
        """With no kernel for a bias and a GELU, the bias is best left in the product."""
        return math.inf if layer == "gelu_mlp" else 0

    def wide_matmul(self, dtype: torch.dtype, device: torch.device) -> Kernel | None:
        return wide_matmul if addmm_widens() else None


def addmm_widens() -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        _TORCH_WIDENS and has_kernel(_WIDENING, "PrivateUse1") and not _chip.is_first_generation()
    )


def wide_matmul(a: Tensor, b: Tensor, out: Tensor, beta: float) -> None:
    torch.ops.aten.addmm.dtype_out(out, a, b, out.dtype, beta=beta, out=out)


@lru_cache(maxsize=None)
def _import_layers() -> None:
    for module in pkgutil.iter_modules(layers.__path__, f"{layers.__name__}."):
        importlib.import_module(module.name)


def require_elements(x: Tensor) -> None:
    if x.dtype is torch.float64:
        raise Objection(f"has no kernel for {x.dtype}")
    if not x.numel():
        raise Objection("has no kernel for an empty tensor")
