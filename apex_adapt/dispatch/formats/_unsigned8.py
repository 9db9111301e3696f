"""Sums of squares in 8 bits: 32 binades up to 1, and the code 0 for an exact zero."""

from __future__ import annotations

import torch
from torch import Tensor

from ._bits import ONE, float_of
from ._registry import register
from ._scaled import UNIT, Scaled


class Unsigned8(Scaled):
    name, dtype, is_signed = "unsigned8", torch.uint8, False
    most, most_lower, edge = 1.0, 2.0**-16, float.fromhex("0x1.21p-16")
    zero = ONE - 255 * UNIT

    _OF_ZERO, _LEAST = 1.125 * 2.0**-32, 1.25 * 2.0**-32  # the floats of the codes 0 and 1

    def _unscaled(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        is_lower = codes < 0x80
        values = float_of(codes.mul_(UNIT).add_(self.zero))
        return torch.threshold(values, self._OF_ZERO, 0), is_lower

    def _to_cut(self, size: Tensor) -> Tensor:
        return size.clamp_(self._LEAST, self.most)

    def _finish(self, codes: Tensor, values: Tensor) -> Tensor:
        return self._top_bytes(codes.masked_fill_(values <= 0, 0))


UNSIGNED8 = register(Unsigned8())
