"""How weights and optimizer state are stored, apart from any rule. docs/storage.md has the formats.

`csrc_common/formats.h` has them in C++, bit for bit. Every function here takes 1-D tensors, and
makes several temporaries of their size, so callers go by `spans`. Shifts to the left are written as
products, for which every device has a kernel.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Protocol

import torch
from torch import Tensor

GROUP = 256
"""The most elements that share a scale."""

NEAREST = 0x8000
"""In place of 16 random bits, this rounds to the nearest value."""

_SIGN, _ONE, _NAN = -(1 << 31), 0x3F800000, 0x7FFF0000  # as bits
_SCALES = "scales of "


def scales_role(slot: str) -> str:
    """The role, in a table, of the scales of a slot's groups."""
    return _SCALES + slot


def is_scales_role(role: str) -> bool:
    return role.startswith(_SCALES)


class Place(NamedTuple):
    """Where a row with narrow state lies in its whole tensor. Each field has 32 bits."""

    width: int  # groups start afresh after this many elements; the last stretch may be short
    stream: int  # of random bits
    first: int  # the index of the row's first element


class Span(NamedTuple):
    """Some elements that are whole lines of `width`, and the scales of their groups."""

    elements: slice
    groups: slice
    width: int


def spans(length: int, width: int, limit: int) -> Iterator[Span]:
    """Cuts a row at the edges of its groups, into spans of at most `limit`, a multiple of GROUP."""

    def extents() -> Iterator[tuple[int, int]]:
        if width != GROUP and width <= limit:
            most = limit // width * width
            yield from ((min(most, length - at), width) for at in range(0, length, most))
            return
        line = length if width == GROUP else width
        tail = line % GROUP
        for _ in range(length // max(line, 1)):
            yield from (
                (min(limit, line - tail - at), GROUP) for at in range(0, line - tail, limit)
            )
            if tail:
                yield tail, tail

    start = group = 0
    for size, own_width in extents():
        groups = count_groups(size, own_width)
        yield Span(slice(start, start + size), slice(group, group + groups), own_width)
        start, group = start + size, group + groups


def count_groups(length: int, width: int) -> int:
    """How many groups start in the first `length` elements."""
    return length // width * math.ceil(width / GROUP) + math.ceil(length % width / GROUP)


class StateFormat(Protocol):
    """How a slot is stored: codes of `dtype`, shaped like the parameter, and perhaps scales.

    The values come in whole lines of `width`. `random` has 16 random bits for each, or is NEAREST.
    """

    dtype: torch.dtype
    has_scales: bool

    def decode(self, codes: Tensor, scales: Tensor | None, width: int) -> Tensor:
        """The values. They may be `codes` itself."""

    def encode(
        self, values: Tensor, width: int, random: Tensor | int
    ) -> tuple[Tensor, Tensor | None]:
        """The codes and the scales."""


class Exact:
    has_scales = False

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def decode(self, codes: Tensor, scales: Tensor | None, width: int) -> Tensor:
        return codes

    def encode(self, values: Tensor, width: int, random: Tensor | int) -> tuple[Tensor, None]:
        return values.to(self.dtype), None


class BFloat16:
    dtype = torch.bfloat16
    has_scales = False

    def decode(self, codes: Tensor, scales: Tensor | None, width: int) -> Tensor:
        return codes.float()

    def encode(self, values: Tensor, width: int, random: Tensor | int) -> tuple[Tensor, None]:
        bits = _extend(values, self.dtype)
        bits = torch.where(bits > 0, bits.clamp(min=0x10000), bits)  # it stays above zero
        return _high_half(bits + random, self.dtype), None


class _Scaled:
    """A code is the exponent and three mantissa bits of a float, times its group's scale.

    Adding random bits below those three rounds it without bias.
    """

    dtype: torch.dtype
    has_scales = True
    most: float  # the largest value, at a scale of 1

    _UNIT = 1 << 20  # one code, in the bits of a float
    _LEAST_SCALE = 2.0**-94  # so that nothing decodes as a subnormal

    def decode(self, codes: Tensor, scales: Tensor | None, width: int) -> Tensor:
        assert scales is not None
        return _times_scales(self._value_of(codes.int()), scales, width)

    def encode(self, values: Tensor, width: int, random: Tensor | int) -> tuple[Tensor, Tensor]:
        # An inf or a NaN must not take the resolution of its whole group. It saturates.
        size = values.abs()
        finite = size < math.inf
        largest = _grouped(size.where(finite, 0), width).amax(2).view(-1)
        scales = (largest * (1 / self.most)).clamp_(min=self._LEAST_SCALE)
        size = _times_scales(size, 1 / scales, width).clamp_(max=self.most).where(finite, self.most)
        # The 8 centres the random bits, so an error of a few ulps cannot move a value off its code.
        return self._code_of(values, size, random * 16 + 8).to(self.dtype), scales

    def _value_of(self, codes: Tensor) -> Tensor:
        raise NotImplementedError

    def _code_of(self, values: Tensor, size: Tensor, dither: Tensor | int) -> Tensor:
        raise NotImplementedError


class Unsigned8(_Scaled):
    """32 binades up to 1, and the code 0 for an exact zero."""

    dtype = torch.uint8
    most = 1.0

    _ZERO = _ONE - 255 * _Scaled._UNIT
    _LEAST = 1.25 * 2.0**-32

    def _value_of(self, codes: Tensor) -> Tensor:
        return (codes * self._UNIT + self._ZERO).view(torch.float32).masked_fill_(codes == 0, 0)

    def _code_of(self, values: Tensor, size: Tensor, dither: Tensor | int) -> Tensor:
        bits = size.clamp_(min=self._LEAST).view(torch.int32)
        return ((bits + dither - self._ZERO) >> 20).masked_fill_(values <= 0, 0)


class Signed8(_Scaled):
    """A sign bit, and 16 binades of 1 + |x|, which makes it linear near zero."""

    dtype = torch.int8
    most = 1.875 * 2.0**15 - 1

    def _value_of(self, codes: Tensor) -> Tensor:
        size = ((codes & 0x7F) * self._UNIT + _ONE).view(torch.float32) - 1
        return (size.view(torch.int32) | (codes & _SIGN)).view(torch.float32)

    def _code_of(self, values: Tensor, size: Tensor, dither: Tensor | int) -> Tensor:
        sign = (values.view(torch.int32) >> 24) & -0x80
        return (((size + 1).view(torch.int32) + dither - _ONE) >> 20) | sign


FORMATS: dict[torch.dtype, StateFormat] = {
    each.dtype: each
    for each in (Exact(torch.float64), Exact(torch.float32), BFloat16(), Signed8(), Unsigned8())
}
"""Each format, by the dtype of its codes."""


def _grouped(values: Tensor, width: int) -> Tensor:
    """As [lines, groups in a line, elements], with zeros after a line's last element."""
    lines, size = values.view(len(values) // width, width), min(width, GROUP)
    if width % size:
        lines = torch.nn.functional.pad(lines, (0, -width % size))
    return lines.unflatten(1, (lines.shape[1] // size, size))


def _times_scales(values: Tensor, scales: Tensor, width: int) -> Tensor:
    groups = _grouped(values, width)
    return (groups * scales.view(*groups.shape[:2], 1)).flatten(1)[:, :width].reshape(-1)


def join_weight(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """The fp32 value of a 16-bit weight, and a signed remainder with its next 16 or 8 bits.

    A script may have zeroed the weight, so a remainder counts only beside a finite, nonzero one.
    """
    if remainder is None:
        return weight.float()
    high = weight.view(torch.int16).int()
    size, infinity = high & 0x7FFF, 0x7C00 if weight.dtype is torch.float16 else 0x7F80
    low = remainder.int().masked_fill_((size == 0) | (size >= infinity), 0)
    return _contract(high * 0x10000 + low * _unit_of(remainder.dtype), weight.dtype)


def split_weight(
    values: Tensor, dtype: torch.dtype, remainder: torch.dtype | None, random: Tensor | int
) -> tuple[Tensor, Tensor | None]:
    """The weight and its remainder. The weight is rounded to nearest, with ties away from zero."""
    bits = _extend(values, dtype)
    if remainder is None:
        return _high_half(bits + random, dtype), None
    if remainder is torch.int8:
        bits = bits + (random & 0xFF if isinstance(random, Tensor) else random >> 8)
    low = ((bits & 0xFFFF) ^ 0x8000) - 0x8000
    return _high_half(bits + 0x8000, dtype), _in_units(low, remainder)


def remainder_beside(values: Tensor, dtype: torch.dtype, remainder: torch.dtype) -> Tensor:
    """The nearest remainder for the weight `values.to(dtype)`, whose ties went to even."""
    high = values.to(dtype).view(torch.int16).int()
    low = (_extend(values, dtype) - high * 0x10000).masked_fill_(values.isnan(), 0)
    return _nearest_in_units(low, remainder)


def convert_remainder(remainder: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest remainder of another width, beside the same weight."""
    return _nearest_in_units(remainder.int() * _unit_of(remainder.dtype), dtype)


def _unit_of(remainder: torch.dtype) -> int:
    return 0x100 if remainder is torch.int8 else 1


def _in_units(low: Tensor, remainder: torch.dtype) -> Tensor:
    return (low >> 8 if remainder is torch.int8 else low).to(remainder)


def _nearest_in_units(low: Tensor, remainder: torch.dtype) -> Tensor:
    return _in_units((low + _unit_of(remainder) // 2).clamp_(-0x8000, 0x7FFF), remainder)


_REBIAS = 112 << 23  # between the exponents of fp32 and fp16


def _extend(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of a `dtype` with 16 more bits of mantissa. For bf16 they are fp32's own."""
    bits = values.view(torch.int32)
    if dtype is torch.float16:
        size = values.abs()  # fp16's subnormals move into the binade below its least normal one
        lifted = torch.maximum(size, size * 0.5 + 2.0**-15).clamp_(max=2.0**16)
        bits = ((lifted.view(torch.int32) - _REBIAS) * 8) | (bits & _SIGN)
    return bits.masked_fill(values.isnan(), _NAN)  # no rounding can carry out of this NaN


def _contract(bits: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.float16:
        shifted = ((bits & ~_SIGN) >> 3) + _REBIAS
        lifted = shifted.view(torch.float32)
        finite = torch.minimum(lifted, (lifted - 2.0**-15) * 2).view(torch.int32)
        bits = torch.where(lifted < 2.0**16, finite, shifted + _REBIAS) | (bits & _SIGN)
    return bits.view(torch.float32)


def _high_half(bits: Tensor, dtype: torch.dtype) -> Tensor:
    return (bits >> 16).to(torch.int16).view(dtype)
