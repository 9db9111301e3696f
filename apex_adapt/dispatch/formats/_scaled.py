"""What the 8-bit formats share: a code is a tiny float, which a scale of its group multiplies.

A code is an exponent and three mantissa bits, so adding random bits below those rounds it without
bias. The upper half of the codes has the scale of the group's largest value. If the values that
are too small for that half are smaller than they need be, as they are beside a spike, the lower
half has a scale of its own.

Both scales are stored in one fp32. Its size is the upper scale. If it is positive, that is the
lower scale too. If it is negative, its low byte is the exponent of the lower, a power of two.
"""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor

from ._bits import EXPONENT, SIGN, bits_of, field, float_of, signed
from ._layout import GROUP
from ._registry import StateFormat

UNIT = 1 << 20
"""One code, in the bits of a float."""

_BINADE = 1 << 23  # as bits
_LEAST_SCALE, _MOST_SCALE = 2.0**-94, 2.0**126  # so that no value or inverse is subnormal


class Scaled(StateFormat):
    bits, has_scales = 8, True

    # At a scale of 1:
    most: float  # the largest value
    most_lower: float  # the largest value of the lower half
    edge: float  # a little more than the least value of the upper half
    zero: int  # the bits of the float that the code 0 is cut from

    def decode(self, codes: Tensor, scales: Tensor | None, width: int) -> Tensor:
        assert scales is not None
        values, is_lower = self._unscaled(_grouped(codes, width).int())
        upper, lower = _unpacked(scales.view(*values.shape[:2], 1))
        return _line(values.mul_(torch.where(is_lower, lower, upper)), width)

    def encode(self, values: Tensor, width: int, random: Tensor | int) -> tuple[Tensor, Tensor]:
        size = _grouped(values.abs() if self.is_signed else values, width)
        # An inf or a NaN must not take the resolution of its whole group. It saturates.
        finite = size.nan_to_num(nan=0, posinf=0)
        plain = finite.amax(2, keepdim=True)
        if self.most != 1:
            plain *= 1 / self.most
        plain.clamp_(_LEAST_SCALE, _MOST_SCALE)
        is_lower = size < plain * self.edge
        rest = finite.mul_(is_lower).amax(2, keepdim=True)
        scales, upper, lower = _packed(plain, rest.mul_(2 / self.most_lower))

        size = torch.where(is_lower, lower, upper).reciprocal_().mul_(size)
        floats = self._to_cut(_line(size, width).nan_to_num_(nan=self.most))
        # The 8 centres the random bits, so an error of a few ulps cannot move a value off its code.
        # The product brings the code to the top byte.
        codes = bits_of(floats).add_(random * 16).add_(signed(8 - self.zero)).mul_(16)
        return self._finish(codes, values), scales.view(-1)

    def could_write(self, scales: Tensor) -> bool:
        upper, lower = _unpacked(scales)
        has_lower = (lower > _LEAST_SCALE) & (lower <= upper)
        return bool(((upper * self.most).isfinite() & ((scales >= 0) | has_lower)).all())

    def _top_bytes(self, codes: Tensor) -> Tensor:
        return field(codes, 24, self.dtype).contiguous()

    @abstractmethod
    def _unscaled(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The values of int32 codes, which it may overwrite, and which are of the lower half."""

    @abstractmethod
    def _to_cut(self, size: Tensor) -> Tensor:
        """The floats that the codes of these sizes are cut from. It may overwrite `size`."""

    @abstractmethod
    def _finish(self, codes: Tensor, values: Tensor) -> Tensor:
        """The codes of `values`, from int32s that have those of their sizes in the top byte."""


def _unpacked(scales: Tensor) -> tuple[Tensor, Tensor]:
    lower = float_of((bits_of(scales) & 0xFF).mul_(_BINADE))
    return scales.abs(), torch.where(scales < 0, lower, scales)


def _packed(plain: Tensor, twice_needed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The stored scales, the upper and the lower. The last is above half of `twice_needed`."""
    lower = float_of(bits_of(twice_needed) & EXPONENT)
    is_split = torch.threshold(lower, _LEAST_SCALE, _MOST_SCALE) < plain  # too small is no use
    exponent = field(bits_of(lower) * 2, 24, torch.uint8)
    # The least float from `plain` up that ends in this byte.
    both = (exponent - bits_of(plain)).bitwise_and_(0xFF).add_(bits_of(plain)).bitwise_or_(SIGN)
    scales = torch.where(is_split, float_of(both), plain)
    return scales, scales.abs(), torch.where(is_split, lower, plain)


def _grouped(values: Tensor, width: int) -> Tensor:
    """As [lines, groups in a line, elements], with zeros after a line's last element."""
    lines, size = values.view(len(values) // width, width), min(width, GROUP)
    if width % size:
        lines = torch.nn.functional.pad(lines, (0, -width % size))
    return lines.unflatten(1, (lines.shape[1] // size, size))


def _line(groups: Tensor, width: int) -> Tensor:
    return groups.flatten(1)[:, :width].reshape(-1)
