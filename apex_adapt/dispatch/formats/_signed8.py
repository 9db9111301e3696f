"""Moments in 8 bits: a sign, and 16 binades of 1 + |x|, which makes them linear near zero."""

from __future__ import annotations

import torch
from torch import Tensor

from ._bits import ONE, SIGN, bits_of, float_of
from ._registry import register
from ._scaled import UNIT, Scaled


class Signed8(Scaled):
    name, dtype = "signed8", torch.int8
    most, most_lower, edge = 1.875 * 2.0**15 - 1, 239.0, 256.0
    zero = ONE

    def _unscaled(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        size = float_of((codes & 0x7F).mul_(UNIT).add_(self.zero)).sub_(1)
        is_lower = size <= self.most_lower
        return float_of(codes.bitwise_and_(SIGN).bitwise_or_(bits_of(size))), is_lower

    def _to_cut(self, size: Tensor) -> Tensor:
        return size.clamp_(max=self.most).add_(1)

    def _finish(self, codes: Tensor, values: Tensor) -> Tensor:
        return self._top_bytes(codes.bitwise_or_(bits_of(values) & SIGN))


SIGNED8 = register(Signed8())
