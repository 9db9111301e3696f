"""The scaled, masked and causal softmax."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from apex_adapt.dispatch import Objection

from .. import _chip
from .._layers import NpuLayers, require_elements

_SOFTMAX_SIZES = range(32, 4096 + 1, 32)


@NpuLayers.implements("softmax")
def softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """The kernel's own mask scores a key -10000, which would outweigh visible keys below that."""
    no_mask = _nothing_hidden(x)
    if mask is None and not causal:
        return _softmax(x, no_mask, scale)
    if _chip.saturates() or scale <= 0:
        raise Objection("hides a key as -inf, which needs a positive scale and a chip that has inf")
    hidden = (~no_mask).triu(1) if causal else no_mask
    if mask is not None:
        batch, heads = (slice(None if stride else 1) for stride in mask.stride()[:2])
        hidden = hidden | mask[batch, heads] if causal else mask[batch, heads]
    y = _softmax(x.masked_fill(hidden, -math.inf), no_mask, scale)
    return y if mask is None else y.masked_fill_(hidden, 0)  # a fully hidden row is NaN till now


@NpuLayers.implements("softmax_backward")
def softmax_backward(dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    hidden = _nothing_hidden(y)  # y is 0 where a key was
    return torch.ops.npu.npu_scaled_masked_softmax_backward(dy, y, hidden, scale, False)


def _softmax(x: Tensor, no_mask: Tensor, scale: float) -> Tensor:
    """The kernel scales fp16 in fp16, which is exact only for a power of two up to 1."""
    rounds = x.dtype is torch.float16 and (math.frexp(scale)[0] != 0.5 or scale > 1)
    y = torch.ops.npu.npu_scaled_masked_softmax(x.float() if rounds else x, no_mask, scale, False)
    return y.half() if rounds else y


def _nothing_hidden(x: Tensor) -> Tensor:
    """A mask for scores that the kernel can take."""
    require_elements(x)
    if x.shape[2] not in _SOFTMAX_SIZES or x.shape[3] not in _SOFTMAX_SIZES:
        raise Objection("needs queries and keys in multiples of 32, up to 4096")
    return x.new_zeros((1, 1, *x.shape[2:]), dtype=torch.bool)
