"""A group norm with the SiLU that diffusion models put after it, in either memory format."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._arguments import check_floats
from ._op import FLOATS, check, declare, empty_like, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial


def fused_group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    act: str | None = None,
) -> Tensor:
    """`F.group_norm` of x [batch, channels, ...], and then a SiLU if `act` is "silu" or "swish".

    The result has x's dtype, whatever the parameters' is, and is channels-last if x is.
    """
    silu = _is_silu(act)
    check_floats("input", x)
    if x.dim() < 2:
        raise ValueError(f"input must be [batch, channels, ...], but has shape {tuple(x.shape)}")
    _check_groups(num_groups, x.shape[1])
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_floats(name, parameter, x)
            if parameter.shape != x.shape[1:2]:
                raise ValueError(
                    f"{name} has shape {tuple(parameter.shape)}, but the input "
                    f"{tuple(x.shape)} has {x.shape[1]} channels"
                )
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    if bias is None and weight is not None:
        bias = torch.zeros_like(weight)

    last = x.movedim(1, -1)
    if x.numel() == 0:  # the parameters still get gradients, of zero
        if weight is None or bias is None:
            return x.clone()
        return (last * weight + bias).movedim(-1, 1).to(x.dtype)
    channels_last = last.is_contiguous() and (x.shape[1] > 1 or not x.is_contiguous())
    batch, channels = x.shape[:2]
    flat = last.reshape(batch, -1, channels) if channels_last else x.reshape(batch, channels, -1)
    y = group_norm(flat, weight, bias, num_groups, eps, silu, channels_last)[0]
    return y.view(last.shape).movedim(-1, 1) if channels_last else y.view(x.shape)


class GroupNorm(nn.GroupNorm):
    """`nn.GroupNorm`, and then a SiLU if `act` is "silu" or "swish". See `fused_group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        _is_silu(act)
        _check_groups(num_groups, num_channels)
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.act = act.lower() if act else act

    def forward(self, input: Tensor) -> Tensor:
        return fused_group_norm(input, self.num_groups, self.weight, self.bias, self.eps, self.act)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act!r}"


def _is_silu(act: str | None) -> bool:
    if act and act.lower() not in ("silu", "swish"):
        raise ValueError(f"act is {act!r}; use 'silu', 'swish' or None")
    return bool(act)


def _check_groups(groups: int, channels: int) -> None:
    if groups < 1 or channels % groups:
        raise ValueError(f"num_groups={groups} must divide the {channels} channels")


def _by_group(x: Tensor, groups: int, channels_last: bool) -> Tensor:
    """As [batch, groups, channels of a group, pixels], in the dtype of the maths."""
    return wide(x.mT if channels_last else x).unflatten(1, (groups, -1))


def _like(x: Tensor, by_group: Tensor, channels_last: bool) -> Tensor:
    flat = by_group.flatten(1, 2).to(x.dtype)
    return (flat.mT if channels_last else flat).contiguous()


def _affine(h: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is None or bias is None:
        return h
    return h * weight.view(*h.shape[1:3], 1) + bias.view(*h.shape[1:3], 1)


def _shapes(x: Tensor, weight: Any, bias: Any, groups: int, *_: Any) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return empty_like(x), *(x.new_empty(x.shape[0], groups, dtype=dtype) for _ in range(2))


@declare(
    "group_norm(Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, bool silu, "
    "bool channels_last) -> (Tensor y, Tensor mean, Tensor rstd)",
    shapes=_shapes,
    flops=12,
)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """x is [batch, channels, pixels] or [batch, pixels, channels], and not empty.

    There are both parameters or neither. The statistics are [batch, groups].
    """
    grouped = _by_group(x, groups, channels_last)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0)
    rstd = (variance + eps).rsqrt()
    z = _affine((grouped - mean[..., None, None]) * rstd[..., None, None], weight, bias)
    return _like(x, F.silu(z) if silu else z, channels_last), mean, rstd


def _gradient_shapes(dy: Tensor, x: Tensor, *rest: Any) -> Any:
    return empty_like(x), *(None if p is None else empty_like(p) for p in rest[2:4])


@declare(
    "group_norm_backward(Tensor dy, Tensor x, Tensor mean, Tensor rstd, Tensor? weight, "
    "Tensor? bias, int groups, bool silu, bool channels_last) "
    "-> (Tensor dx, Tensor dweight, Tensor dbias)",
    shapes=_gradient_shapes,
    flops=30,
)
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
    """The SiLU's input is computed again, so that only x need be kept."""
    mean, rstd = mean[..., None, None], rstd[..., None, None]
    h, dz = (
        (_by_group(x, groups, channels_last) - mean) * rstd,
        _by_group(dy, groups, channels_last),
    )
    if silu:
        z = _affine(h, weight, bias)
        gate = z.sigmoid()
        dz = dz * gate * (1 + z * (1 - gate))
    g = dz if weight is None else dz * weight.view(groups, -1, 1)
    dx = rstd * (g - g.mean((2, 3), keepdim=True) - h * (g * h).mean((2, 3), keepdim=True))
    if weight is None or bias is None:
        return _like(x, dx, channels_last), None, None
    dweight, dbias = (dz * h).sum((0, 3)).flatten(), dz.sum((0, 3)).flatten()
    return _like(x, dx, channels_last), dweight.to(weight.dtype), dbias.to(bias.dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    x, weight, bias, groups, _, silu, channels_last = inputs
    ctx.save_for_backward(x, *output[1:], weight, bias)
    ctx.options = groups, silu, channels_last


def _backward(ctx: Any, dy: Tensor | None, dmean: Tensor | None, drstd: Tensor | None) -> Any:
    x, mean, rstd, *_ = saved = ctx.saved_tensors
    dy = torch.zeros_like(x) if dy is None else dy
    dx, dweight, dbias = group_norm_backward(dy, *saved, *ctx.options)
    if dmean is not None or drstd is not None:  # only in a double backward
        groups, _, channels_last = ctx.options
        centered = _by_group(x, groups, channels_last) - mean[..., None, None]
        dmean, drstd = (torch.zeros_like(mean) if d is None else d for d in (dmean, drstd))
        through = dmean[..., None, None] - (drstd * rstd**3)[..., None, None] * centered
        dx = dx + _like(x, through / centered.shape[2:].numel(), channels_last)
    return dx, dweight, dbias


group_norm.differentiate(_save, _backward)


def _compare(
    trial: Trial, tensors: list[Tensor], groups: int, act: str | None, layout: str, slack: float = 0
) -> None:
    """The first of `tensors` is [batch, pixels, channels] for the layout "channels last"."""
    dim = -1 if layout == "channels last" else 1

    def ours(x: Tensor, weight: Any = None, bias: Any = None) -> Tensor:
        y = fused_group_norm(x.movedim(dim, 1), groups, weight, bias, eps=0.01, act=act)
        trial.require(y.dtype is x.dtype, f"the result is {y.dtype}")
        trial.require(y.movedim(1, dim).is_contiguous(), "the result is not laid out as the input")
        return y.movedim(1, dim)

    def oracle(x: Tensor, weight: Any = None, bias: Any = None) -> Tensor:
        y = F.group_norm(x.movedim(dim, 1).contiguous(), groups, weight, bias, eps=0.01)
        return (F.silu(y) if act else y).movedim(1, dim)

    # Where all tensors have one dtype, a vendor's kernel may keep its statistics in it.
    # In a group of three elements, the gradient magnifies their rounding several times.
    rounding = 4 * trial.rounding(tensors[-1].dtype) if len(tensors) > 1 else 0
    trial.compare(ours, oracle, tensors, slack=slack, gradient_slack=rounding)


_LAYOUTS = ("contiguous", "channels last")


@check(FLOATS, _LAYOUTS)
def _check_group_norm(trial: Trial, dtype: torch.dtype, layout: str) -> None:
    # Either side of a register and of a band, with groups that straddle registers.
    sizes = [(3, 6, 2, 1), (2, 7, 7, 9), (2, 40, 4, 131), (1, 6, 1, 2051), (2, 35, 5, 16)]
    for index, (batch, channels, groups, pixels) in enumerate(sizes):
        trial.restart("offset" if index % 3 == 1 else "aligned")
        shape = (pixels, channels) if layout == "channels last" else (channels, pixels)
        tensors = [trial.random(dtype, batch, *shape, mean=1, std=2)]
        if index != 1:
            kind = torch.float32 if index % 2 else dtype
            tensors += [trial.random(kind, channels, mean=1), trial.random(kind, channels)]
        _compare(trial, tensors, groups, None if index == 4 else "silu", layout)


@check(_LAYOUTS)
def _check_group_norm_far_from_zero(trial: Trial, layout: str) -> None:
    """A variance taken as the mean square less the squared mean would be lost."""
    shape = (300, 4) if layout == "channels last" else (4, 300)
    x = trial.random(torch.float32, 2, *shape, mean=3000)
    _compare(trial, [x], 2, "silu", layout, slack=3000 * torch.finfo(x.dtype).eps)


@check([math.inf, math.nan], needs_inf=True)
def _check_group_norm_passes_an_overflow_on(trial: Trial, value: float) -> None:
    trial.require_overflow_to_show(lambda x: fused_group_norm(x.view(2, 2, -1), 1), value)
    trial.require_overflow_to_show(lambda x: fused_group_norm(x.view(2, -1, 2).mT, 1), value)
