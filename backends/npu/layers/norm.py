"""LayerNorm and RMSNorm, with or without a residual added first."""

from __future__ import annotations

import torch
from torch import Tensor

from apex_adapt.dispatch import Objection

from .. import _chip
from .._layers import NpuLayers, require_elements


@NpuLayers.implements("norm")
def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
    from_output: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    x, weight, bias = _for_norm(x, dtype, weight, bias, centered)
    if not centered:
        y, rstd = torch.ops.npu.npu_rms_norm(x, weight, eps)
        return y.to(dtype), None, rstd.flatten()
    with torch._C._DisableAutocast():  # which would widen x
        y, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)
    return y.to(dtype), mean.flatten(), rstd.flatten()


@NpuLayers.implements("norm_backward")
def norm_backward(
    dy: Tensor,
    saved: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
    from_output: bool,
    frozen: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if from_output:
        raise Objection("has no kernel for memory_efficient")
    x, gamma, beta = _for_norm(saved, dy.dtype, weight, bias, centered)
    if frozen:  # though RMSNorm's kernel makes its gradient in any case
        weight = bias = None
    dy, rows = dy.to(x.dtype), (*x.shape[:-1], 1)
    if mean is None:
        dx, dweight = torch.ops.npu.npu_rms_norm_backward(dy, x, gamma, rstd.view(rows))
    else:
        wanted = [True, weight is not None, bias is not None]
        dx, dweight, dbias = torch.ops.aten.native_layer_norm_backward(
            dy, x, x.shape[-1:], mean.view(rows), rstd.view(rows), gamma, beta, wanted
        )
    return (
        dx.to(dtype),
        None if weight is None else dweight.to(weight.dtype),
        None if bias is None else dbias.to(bias.dtype),
    )


@NpuLayers.implements("add_norm")
def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The fused kernels take one dtype for all their tensors."""
    _require_rows(x)
    alike = all(t is None or t.dtype is dtype for t in (x, residual, weight))
    if not alike or _chip.is_first_generation():
        total = x + residual
        y, mean, rstd = norm(total, weight, bias, eps, centered, dtype, False)
        return y, total, mean, rstd
    gamma = x.new_ones(x.shape[-1]) if weight is None else weight
    if not centered:
        y, rstd, total = torch.ops.npu.npu_add_rms_norm(x, residual, gamma, eps)
        return y, total, None, rstd.flatten()
    beta = torch.zeros_like(gamma) if bias is None else bias
    y, mean, rstd, total = torch.ops.npu.npu_add_layer_norm(x, residual, gamma, beta, eps, True)
    return y, total, mean.flatten(), rstd.flatten()


@NpuLayers.implements("add_norm_backward")
def add_norm_backward(
    dy: Tensor,
    dsum: Tensor | None,
    saved: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centered: bool,
    frozen: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`npu_add_layer_norm_backward` wants both addends, which would double what is kept."""
    options = (0.0, centered, saved.dtype, False, frozen)
    dx, dweight, dbias = norm_backward(dy, saved, mean, rstd, weight, bias, *options)
    return dx if dsum is None else dx.add_(dsum), dweight, dbias


def _require_rows(x: Tensor) -> None:
    require_elements(x)
    if not 2 <= x.dim() <= 8:
        raise Objection("normalizes only tensors of 2 to 8 dimensions")


def _for_norm(
    x: Tensor, result: torch.dtype, weight: Tensor | None, bias: Tensor | None, centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A kernel answers in x's dtype, and needs a weight of that dtype or fp32.

    On the first generation it would keep its statistics in x's dtype too.
    """
    _require_rows(x)
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    if x.dtype is not result or _chip.is_first_generation():
        x = x.float()
    if weight.dtype is x.dtype:
        return x, weight, bias
    if centered and bias is None:  # torch_npu before 2.7.1.post4 would make one of x's dtype
        bias = torch.zeros_like(weight, dtype=torch.float32)
    return x, weight.float(), None if bias is None else bias.float()
