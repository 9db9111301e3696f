"""A master as its 16-bit weight, and a signed remainder with its next 16 or 8 bits."""

from __future__ import annotations

import torch
from torch import Tensor

from ._bits import EXPONENT, SIGN, bits_of, field, float_of

_NAN = 0x7FFF0000  # as bits. No rounding can carry out of it.
_REBIAS = 112 << 23  # between the exponents of fp32 and fp16


def join_weight(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """The fp32 value of both.

    A script may have zeroed the weight, so a remainder counts only beside a finite, nonzero one.
    """
    values = weight.float()
    if remainder is None:
        return values
    if weight.dtype is torch.float16:
        return _join_fp16(values, remainder)
    low = remainder.int().masked_fill_(values.nan_to_num(0, 0, 0) == 0, 0)
    if remainder.dtype is torch.int8:
        low *= 0x100
    return float_of(low.add_(bits_of(values)))


def _join_fp16(values: Tensor, remainder: Tensor) -> Tensor:
    """Reverses `extend`, in sums that are exact. The remainder's unit is 2^-26 of its binade."""
    unit = _unit_of(remainder.dtype)
    low = remainder if unit > 1 else remainder.int() & -8  # fp32 has no room for the last 3 bits
    # Below a power of two the binade is the next one down, and this small move finds it.
    moved = torch.addcmul(values, values, low, value=unit * 2.0**-27)
    binade = float_of(bits_of(moved).bitwise_and_(EXPONENT)).clamp_(2.0**-14, 2.0**15)
    joined = torch.addcmul(values, binade.mul_(values.sign()), low, value=unit * 2.0**-26)
    return torch.where(values == 0, values, joined)


def split_weight(
    values: Tensor, dtype: torch.dtype, remainder: torch.dtype | None, random: Tensor | int
) -> tuple[Tensor, Tensor | None]:
    """The weight and its remainder. The weight is rounded to nearest, with ties away from zero.

    Only the low 16 bits of `random` count.
    """
    bits = extend(values, dtype)
    if remainder is None:
        return field(bits.add_(random & 0xFFFF), 16, dtype).contiguous(), None
    if remainder is torch.int8:
        bits += field(random, 0, torch.uint8) if isinstance(random, Tensor) else random >> 8
    low = _in_units(bits, remainder)
    return field(bits.add_(0x8000), 16, dtype).contiguous(), low


def remainder_beside(values: Tensor, dtype: torch.dtype, remainder: torch.dtype) -> Tensor:
    """The nearest remainder for the weight `values.to(dtype)`, whose ties went to even."""
    high = values.to(dtype).view(torch.int16).int()
    low = (extend(values, dtype) - high * 0x10000).masked_fill_(values.isnan(), 0)
    return _nearest_in_units(low, remainder)


def convert_remainder(remainder: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest remainder of another width, beside the same weight."""
    return _nearest_in_units(remainder.int() * _unit_of(remainder.dtype), dtype)


def extend(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of a `dtype` with 16 more bits of mantissa. For bf16 they are fp32's own."""
    if dtype is not torch.float16:
        return bits_of(values).masked_fill(values.isnan(), _NAN)
    size = values.abs()  # fp16's subnormals move into the binade below its least normal one
    moved = torch.rsub(size, 2.0**-15, alpha=-0.5)  # size / 2 + 2^-15
    lifted = torch.maximum(size, moved).clamp_(max=2.0**16)
    bits = bits_of(lifted).sub_(_REBIAS).mul_(8).bitwise_or_(bits_of(values) & SIGN)
    return bits.masked_fill_(values.isnan(), _NAN)


def _unit_of(remainder: torch.dtype) -> int:
    return 0x100 if remainder is torch.int8 else 1


def _in_units(bits: Tensor, remainder: torch.dtype) -> Tensor:
    """The remainder that the low half of `bits` begins with."""
    start = 16 - 8 * remainder.itemsize
    return field(bits, start, remainder).clone(memory_format=torch.contiguous_format)


def _nearest_in_units(low: Tensor, remainder: torch.dtype) -> Tensor:
    return _in_units((low + _unit_of(remainder) // 2).clamp_(-0x8000, 0x7FFF), remainder)
