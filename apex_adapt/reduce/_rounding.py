"""Narrows weights for their way to the other ranks.

A floating dtype rounds them. An integer one carries each value's high bytes.
"""

from __future__ import annotations

import torch
from torch import Tensor


def pack(values: Tensor, sent: torch.dtype) -> Tensor:
    """Flat values as the bytes that travel."""
    if sent.is_floating_point:
        return values.to(sent).view(torch.uint8)
    return _bytes_of(values)[:, -sent.itemsize :].flatten().contiguous()


def unpack(packed: Tensor, sent: torch.dtype, dtype: torch.dtype) -> Tensor:
    if sent.is_floating_point:
        return packed.view(sent).to(dtype)
    values = packed.new_zeros(len(packed) // sent.itemsize, dtype=dtype)
    _bytes_of(values)[:, -sent.itemsize :] = packed.view(-1, sent.itemsize)
    return values


def _bytes_of(values: Tensor) -> Tensor:
    return values.view(torch.uint8).view(-1, values.itemsize)  # The high byte is the last.
