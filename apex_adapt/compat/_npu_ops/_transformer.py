"""The ops of language models, on our fused layers."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import layers
from ...layers._norm import normalize

__all__ = [
    "npu_rms_norm",
    "npu_scaled_masked_softmax",
]


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, None]:
    return normalize(input, gamma, None, gamma.shape, epsilon, False, False, input.dtype), None


def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False
) -> Tensor:
    """True in `mask` hides a key. The flag hides the keys after each query instead."""
    if fixed_triu_mask:
        mask = x.new_ones(x.shape[-2:], dtype=torch.bool).triu(1)
    scores, mask = _with_four_axes(x), _with_four_axes(mask.bool())
    weights = layers.scaled_masked_softmax(scores, mask, scale)
    # The NPU scores a hidden key -10000, so a row that hides them all is uniform, and not zero.
    uniform = mask.all(-1, keepdim=True).to(weights.dtype) / x.shape[-1]
    return (weights + uniform).view(x.shape)


def _with_four_axes(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.dim())]
