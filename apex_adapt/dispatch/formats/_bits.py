"""The bits of floats, by masks, products and views. Memory is little-endian."""

from __future__ import annotations

import torch
from torch import Tensor

NEAREST = 0x8000
"""In place of 16 random bits, this rounds to the nearest value."""

SIGN, EXPONENT, ONE = -(1 << 31), 0x7F800000, 0x3F800000  # as bits of fp32


def bits_of(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def float_of(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def field(bits: Tensor, start: int, dtype: torch.dtype) -> Tensor:
    """A view of the 8 or 16 bits of each int32 that begin at bit `start`, a multiple of that."""
    size = dtype.itemsize * 8
    return bits.view(dtype)[..., start // size :: 32 // size]


def shifted_right(bits: Tensor, count: int) -> Tensor:
    """The unsigned `bits >> count`, for a count of 10 or more.

    Beside a float whose last place is 2^count, a sum leaves the quotient in its mantissa.
    """
    total = (bits & -(1 << count)).float().add_(1.5 * 2.0 ** (23 + count))
    return bits_of(total).bitwise_and_((1 << 32 - count) - 1)


def signed(word: int) -> int:
    """The int32 that has the low 32 bits of `word`."""
    return (word - SIGN) % (1 << 32) + SIGN
