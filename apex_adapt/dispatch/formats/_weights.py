"""A master as its 16-bit weight, and a signed remainder with its next 16 or 8 bits."""

from __future__ import annotations

import torch
from torch import Tensor

from ._bits import SIGN, bits_of, field, float_of, shifted_right

_NAN = 0x7FFF0000  # as bits. No rounding can carry out of it.
_REBIAS = 112 << 23  # between the exponents of fp32 and fp16


def join_weight(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """The fp32 value of both.

    A script may have zeroed the weight, so a remainder counts only beside a finite, nonzero one.
    """
    values = weight.float()
    if remainder is None:
        return values
    low = remainder.int().masked_fill_(values.nan_to_num(0, 0, 0) == 0, 0)
    if remainder.dtype is torch.int8:
        low *= 0x100
    if weight.dtype is torch.bfloat16:
        return float_of(low.add_(bits_of(values)))
    # This reverses `extend`.
    size = weight.view(torch.int16).int().bitwise_and_(0x7FFF)
    lifted = float_of(size.mul_(1 << 13).add_(shifted_right(low, 3)).add_(_REBIAS))
    finite = torch.minimum(lifted, (lifted - 2.0**-15).mul_(2))
    signed = float_of(bits_of(finite).bitwise_or_(bits_of(values) & SIGN))
    return torch.where(lifted < 2.0**16, signed, values)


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
        bits += random & 0xFF if isinstance(random, Tensor) else random >> 8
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
    bits = bits_of(values)
    if dtype is torch.float16:
        size = values.abs()  # fp16's subnormals move into the binade below its least normal one
        lifted = torch.maximum(size, size * 0.5 + 2.0**-15).clamp_(max=2.0**16)
        bits = bits_of(lifted).sub_(_REBIAS).mul_(8).bitwise_or_(bits & SIGN)
    return bits.masked_fill(values.isnan(), _NAN)


def _unit_of(remainder: torch.dtype) -> int:
    return 0x100 if remainder is torch.int8 else 1


def _in_units(bits: Tensor, remainder: torch.dtype) -> Tensor:
    """The remainder that the low half of `bits` begins with."""
    start = 16 - 8 * remainder.itemsize
    return field(bits, start, remainder).clone(memory_format=torch.contiguous_format)


def _nearest_in_units(low: Tensor, remainder: torch.dtype) -> Tensor:
    return _in_units((low + _unit_of(remainder) // 2).clamp_(-0x8000, 0x7FFF), remainder)
