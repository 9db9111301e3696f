"""Moments at the precision of the maths."""

from __future__ import annotations

import torch
from torch import Tensor

from ._registry import StateFormat, register


class Exact(StateFormat):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.bits = dtype, torch.finfo(dtype).bits
        self.name = f"float{self.bits}"

    def decode(self, codes: Tensor, scales: Tensor | None, width: int) -> Tensor:
        return codes

    def encode(self, values: Tensor, width: int, random: Tensor | int) -> tuple[Tensor, None]:
        return values.to(self.dtype), None


FLOAT32, FLOAT64 = register(Exact(torch.float32)), register(Exact(torch.float64))
