"""The group norm, on `npu_group_norm_swish` where that fits, and else on torch's own kernel."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from apex_adapt import _torch

from .. import _chip
from .._layers import NpuLayers, require_elements

_MOST_CHANNELS_IN_A_GROUP = 4000  # of the fused kernel's backward


@NpuLayers.implements("group_norm")
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    planes, gamma, beta = _for_kernels(_as_planes(x, channels_last), weight, bias, groups, silu)
    with _torch.DisableAutocast():
        if _is_fused(len(gamma), groups, silu):
            y, mean, rstd = torch.ops.npu.npu_group_norm_swish(planes, groups, gamma, beta, eps)
        else:
            samples, channels, pixels = planes.shape
            sizes = samples, channels, pixels, groups
            y, mean, rstd = torch.native_group_norm(planes, gamma, beta, *sizes, eps)
            y = F.silu(y, inplace=True) if silu else y
    return _like(x, y, channels_last), mean.float(), rstd.float()


@NpuLayers.implements("group_norm_backward")
def group_norm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    silu: bool,
    channels_last: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    planes, gamma, beta = _for_kernels(_as_planes(x, channels_last), weight, bias, groups, silu)
    dy, mean, rstd = (each.to(planes.dtype) for each in (_as_planes(dy, channels_last), mean, rstd))
    wanted = [True] * 3
    if _is_fused(len(gamma), groups, silu):
        dx, dweight, dbias = torch.ops.npu.npu_group_norm_swish_grad(
            dy, planes, groups, gamma, beta, mean, rstd, wanted
        )
    else:
        if silu:
            centered = planes.unflatten(1, (groups, -1)) - mean[..., None, None]
            normalized = centered.mul_(rstd[..., None, None]).flatten(1, 2)
            dy = torch.ops.aten.silu_backward(dy, normalized.mul_(gamma[:, None]) + beta[:, None])
        dx, dweight, dbias = torch.ops.aten.native_group_norm_backward(
            dy, planes, mean, rstd, gamma, *planes.shape, groups, wanted
        )
    if weight is None or bias is None:
        return _like(x, dx, channels_last), None, None
    return _like(x, dx, channels_last), dweight.to(weight.dtype), dbias.to(bias.dtype)


def _is_fused(channels: int, groups: int, silu: bool) -> bool:
    """The vendor lists the fused kernel for A2 and A3."""
    is_950 = str(_chip.facts()["chip"]).startswith("Ascend950")
    fits = channels // groups <= _MOST_CHANNELS_IN_A_GROUP
    return silu and fits and not (is_950 or _chip.is_first_generation())


def _for_kernels(
    planes: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """A kernel takes one dtype, and rounds its statistics to it, as it does for torch's own norm.

    That dtype is fp32 unless all three tensors have another, and a single kernel does the work.
    """
    require_elements(planes)
    channels = planes.shape[1]
    if weight is None or bias is None:
        planes = planes.float()
        return planes, planes.new_ones(channels), planes.new_zeros(channels)
    is_one_kernel = _is_fused(channels, groups, silu) or not (silu or _chip.is_first_generation())
    if is_one_kernel and planes.dtype is weight.dtype is bias.dtype:
        return planes, weight, bias
    return planes.float(), weight.float(), bias.float()


def _as_planes(x: Tensor, channels_last: bool) -> Tensor:
    return (x.mT if channels_last else x).contiguous()


def _like(x: Tensor, planes: Tensor, channels_last: bool) -> Tensor:
    return (planes.mT if channels_last else planes).to(x.dtype).contiguous()
