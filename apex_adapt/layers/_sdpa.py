"""`scaled_dot_product_attention`, for the layers that are built on it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from ._softmax import scaled_masked_softmax


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0) -> Tensor:
    """On [batch, heads, time, head_dim]. A bool mask keeps where it is True; another is added."""
    learns_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    if not (q.is_cpu and (dropout or learns_mask)) or k.numel() == 0:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout)

    # torch's fused kernel for the CPU has neither dropout nor a gradient for the mask, and what it
    # falls back on makes more passes over the scores than this does.
    scores, hidden = (q * q.shape[-1] ** -0.5) @ k.mT, None
    if mask is not None and mask.dtype is torch.bool:
        hidden = ~mask
    elif mask is not None:
        scores += mask
    weights = scaled_masked_softmax(scores, hidden, 1.0)
    return F.dropout(weights, dropout) @ v
