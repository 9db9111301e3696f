"""A weight's gradient, added to its accumulator by the matmul."""

from __future__ import annotations

from torch import Tensor

from apex_adapt.layers import _weight_grad

from .._layers import NpuLayers, addmm_widens, wide_matmul


@NpuLayers.implements("weight_grad")
def weight_grad(x: Tensor, dy: Tensor, out: Tensor, may_round: bool) -> None:
    if x.dtype is not out.dtype and x.numel() and dy.numel() and addmm_widens():
        wide_matmul(dy.T, x, out, 1)
    else:
        _weight_grad.weight_grad.reference(x, dy, out, may_round)
