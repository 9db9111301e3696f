"""A weight's gradient, added to its accumulator by the matmul."""

from __future__ import annotations

import torch
from torch import Tensor

from apex_adapt.layers import _weight_grad

from .. import _chip
from .._layers import NpuLayers

# torch_npu has this kernel from its 26.1.0 releases on, with torch 2.9 or later.
_WIDENING = "aten::addmm.dtype_out"
_ADDMM_WIDENS = "dtype_out" in torch.ops.aten.addmm.overloads()


@NpuLayers.implements("weight_grad")
def weight_grad(x: Tensor, dy: Tensor, out: Tensor, may_round: bool) -> None:
    if x.dtype is not out.dtype and x.numel() and dy.numel() and _addmm_widens():
        torch.ops.aten.addmm.dtype_out(out, dy.T, x, out.dtype, out=out)
    else:
        _weight_grad.weight_grad.reference(x, dy, out, may_round)


def _addmm_widens() -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        _ADDMM_WIDENS and has_kernel(_WIDENING, "PrivateUse1") and not _chip.is_first_generation()
    )
