"""Moments in bf16, rounded stochastically."""

from __future__ import annotations

import torch
from torch import Tensor

from ._bits import field
from ._registry import StateFormat, register
from ._weights import extend


class BFloat16(StateFormat):
    name, bits, dtype = "bfloat16", 16, torch.bfloat16

    def decode(self, codes: Tensor, scales: Tensor | None, width: int) -> Tensor:
        return codes.float()

    def encode(self, values: Tensor, width: int, random: Tensor | int) -> tuple[Tensor, None]:
        bits = extend(values, self.dtype)
        bits = torch.where(bits > 0, bits.clamp(min=0x10000), bits)  # it stays above zero
        return field(bits.add_(random), 16, self.dtype).contiguous(), None


BFLOAT16 = register(BFloat16())
