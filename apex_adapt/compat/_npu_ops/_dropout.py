"""Dropout whose mask is a tensor of its own, with one bit for each element. A set bit keeps."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

__all__ = [
    "npu_dropoutV2",
    "npu_dropout_do_mask",
    "npu_dropout_gen_mask",
    "npu_dropout_with_add_softmax",
]

_BITS_ALIGNMENT = 128


def npu_dropout_gen_mask(
    size: Sequence[int],
    p: float,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool | None = None,
) -> Tensor:
    """The mask for a tensor of `size`. As on the NPU, it is uint8 whatever `dtype` says."""
    _check_probability(p)
    bits = math.ceil(math.prod(size) / _BITS_ALIGNMENT) * _BITS_ALIGNMENT
    keeps = torch.empty(bits // 8, 8, dtype=torch.uint8, device=device).bernoulli_(1 - p)
    return (keeps << _bit_numbers(keeps)).sum(1, dtype=torch.uint8)


def npu_dropout_do_mask(input: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Returns the result and `mask`."""
    _check_probability(p)
    if mask.dtype is not torch.uint8 or mask.numel() * 8 < input.numel():
        raise ValueError(
            f"mask must be uint8 with a bit for each of the input's {input.numel()} elements, as "
            f"npu_dropout_gen_mask makes it; got {mask.dtype} with {mask.numel()} elements"
        )
    packed = mask.flatten()[: math.ceil(input.numel() / 8), None].to(input.device)
    keeps = ((packed >> _bit_numbers(packed)) & 1).flatten()[: input.numel()]
    kept = input * keeps.view(input.shape)
    return kept / (1 - p) if p < 1 else kept, mask


def npu_dropoutV2(input: Tensor, seed: Tensor, p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, the mask and `seed`. torch's generator draws the mask, not `seed`."""
    mask = npu_dropout_gen_mask(input.shape, p, device=input.device)
    return (*npu_dropout_do_mask(input, mask, p), seed)


def npu_dropout_with_add_softmax(
    input: Tensor, x1: Tensor, alpha: float, prob: float, dim: int
) -> tuple[None, Tensor, Tensor]:
    """The last two results are softmax(x1 + alpha * input), before and after dropout."""
    weights = torch.add(x1, input, alpha=alpha).softmax(dim)
    return None, weights, F.dropout(weights, prob)


def _bit_numbers(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def _check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be between 0 and 1; got {p}")
