"""Rotary embedding, on `npu_rotary_mul` both ways."""

from __future__ import annotations

import torch
from torch import Tensor

from apex_adapt.dispatch import Objection
from apex_adapt.layers._rotary import laid_out, tables_by_token

from .. import _chip
from .._layers import NpuLayers, require_elements


@NpuLayers.implements("rotary")
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor | None,
    offsets: Tensor | None,
    parts: int,
    batch_first: bool,
    backward: bool,
) -> Tensor:
    if parts != 1:
        raise Objection("has no kernel for a 2D rotation")
    _require_limits(x, x.shape[1], x.shape[2], cos.shape[1])
    cos, sin = _tables(*tables_by_token(x, cos, sin, offsets), x.dtype, backward)
    return laid_out(_rotated(x, cos, sin), batch_first)


@NpuLayers.implements("rotary_qk")
def rotary_qk(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, tokens_first: bool, backward: bool
) -> tuple[Tensor, ...]:
    """A launch for each: the vendor's op for both at once overwrites them, and has no backward."""
    for x in (q, k):
        _require_limits(x, x.shape[0], x.shape[1], cos.shape[2])
    cos, sin = _tables(cos, sin, q.dtype, backward)
    if not tokens_first:
        return tuple(_rotated(x, cos[:, None], sin[:, None]).contiguous() for x in (q, k))
    by_token = (_rotated(x.transpose(1, 2), cos[:, :, None], sin[:, :, None]) for x in (q, k))
    # Autograd bars writes to a view that is made here, and `detach` makes it no view.
    return tuple(y.contiguous().transpose(1, 2).detach() for y in by_token)


def _require_limits(x: Tensor, batch: int, heads: int, rotated: int) -> None:
    require_elements(x)
    if _chip.is_first_generation() and (rotated != 128 or batch * heads > 1024):
        raise Objection("rotates only 128 channels of up to 1024 heads on this chip")
    if rotated >= 896 or max(batch, heads) >= 1000:
        raise Objection("rotates fewer than 896 channels, of fewer than 1000 heads and samples")


def _tables(cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool) -> tuple[Tensor, Tensor]:
    if backward:  # the vendor's own backward would also want x, and differentiate the tables
        sin = -sin.roll(sin.shape[-1] // 2, -1)
    return cos.to(dtype), sin.to(dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated = cos.shape[-1]
    y = torch.ops.npu.npu_rotary_mul(x[..., :rotated], cos, sin)
    return y if rotated == x.shape[-1] else torch.cat([y, x[..., rotated:]], -1)
