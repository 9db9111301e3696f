"""The bits of floats, by masks, products and views. Memory is little-endian."""

from __future__ import annotations

import torch
from torch import Tensor

NEAREST = 0x8000
"""In place of 16 random bits, this rounds to the nearest value."""

SIGN, ONE = -(1 << 31), 0x3F800000  # as bits of fp32


def bits_of(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def float_of(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def field(bits: Tensor, start: int, dtype: torch.dtype) -> Tensor:
    """A view of the 8 or 16 bits of each int32 that begin at bit `start`, a multiple of that."""
    size = dtype.itemsize * 8
    return bits.view(dtype)[..., start // size :: 32 // size]


def shifted_right(bits: Tensor, count: int) -> Tensor:
    """`bits >> count`, where that has at most 24 significant bits, so that fp32 holds it."""
    return (bits & -(1 << count)).float().mul_(2.0**-count).int()


def signed(word: int) -> int:
    """The int32 that has the low 32 bits of `word`."""
    return (word - SIGN) % (1 << 32) + SIGN
