"""The layer ops on torch_npu's fused kernels: whichever the modules of `layers` register.

The bindings check almost none of CANN's limits, so each op objects to what lies outside them.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import lru_cache

import torch
from torch import Tensor

from apex_adapt.dispatch import LayerOp, LayerOps, Objection
from apex_adapt.dispatch._layer_contract import Kernel

from . import layers


class NpuLayers(LayerOps):
    def layer_kernel(self, op: LayerOp) -> Kernel | None:
        _import_layers()
        return super().layer_kernel(op)


@lru_cache(maxsize=None)
def _import_layers() -> None:
    for module in pkgutil.iter_modules(layers.__path__, f"{layers.__name__}."):
        importlib.import_module(module.name)


def require_elements(x: Tensor) -> None:
    if x.dtype is torch.float64:
        raise Objection(f"has no kernel for {x.dtype}")
    if not x.numel():
        raise Objection("has no kernel for an empty tensor")
