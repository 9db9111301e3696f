"""The scaled, masked and causal softmax."""

from __future__ import annotations

import torch
from torch import Tensor

from apex_adapt.dispatch import Objection

from .._layers import NpuLayers, require_elements

_SOFTMAX_SIZES = range(32, 4096 + 1, 32)


@NpuLayers.implements("softmax")
def softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """The kernel scores a hidden key -10000, so it would spread a fully hidden row evenly."""
    hidden = _nothing_hidden(x)
    hidden = (~hidden).triu(1) if causal else hidden
    if mask is None:
        return torch.ops.npu.npu_scaled_masked_softmax(x, hidden, scale, False)
    batch, heads = (slice(None if stride else 1) for stride in mask.stride()[:2])
    hidden = hidden | mask[batch, heads]
    y = torch.ops.npu.npu_scaled_masked_softmax(x, hidden, scale, False)
    return y.masked_fill_(hidden, 0)


@NpuLayers.implements("softmax_backward")
def softmax_backward(dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    hidden = _nothing_hidden(y)  # y is 0 where a key was
    return torch.ops.npu.npu_scaled_masked_softmax_backward(dy, y, hidden, scale, False)


def _nothing_hidden(x: Tensor) -> Tensor:
    """A mask for scores that the kernel can take."""
    require_elements(x)
    if x.shape[2] not in _SOFTMAX_SIZES or x.shape[3] not in _SOFTMAX_SIZES:
        raise Objection("needs queries and keys in multiples of 32, up to 4096")
    return x.new_zeros((1, 1, *x.shape[2:]), dtype=torch.bool)
