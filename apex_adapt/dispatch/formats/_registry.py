"""What a format of moments must provide, and the formats that exist."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class StateFormat(ABC):
    """How a slot is stored: codes of `dtype`, shaped like the parameter, and perhaps scales.

    Without scales, the codes are the values themselves, in a floating-point dtype.
    The values come in whole lines of `width`. `random` has 16 random bits for each, or is NEAREST.
    """

    name: str
    bits: int  # the `moment_bits` that choose it
    dtype: torch.dtype
    has_scales = False
    is_signed = True  # if not, it serves only a rule's `squares`

    @abstractmethod
    def decode(self, codes: Tensor, scales: Tensor | None, width: int) -> Tensor:
        """The values. They may be `codes` itself."""

    @abstractmethod
    def encode(
        self, values: Tensor, width: int, random: Tensor | int
    ) -> tuple[Tensor, Tensor | None]:
        """The codes and the scales."""

    def could_write(self, scales: Tensor) -> bool:
        """Whether `encode` can give these scales, which come from a file."""
        return bool(scales.isfinite().all())


REGISTERED: dict[str, StateFormat] = {}
"""Each format, by its name."""


def register(format: StateFormat) -> StateFormat:
    """Stored state names its format by the dtype of its codes, so no two formats may share one."""
    for other in REGISTERED.values():
        if other.name == format.name or other.dtype is format.dtype:
            raise ValueError(f"{format.name} needs another name and dtype than {other.name} has")
    REGISTERED[format.name] = format
    return format


def of_codes(dtype: torch.dtype) -> StateFormat:
    """The format that state with codes of `dtype` is in."""
    for format in REGISTERED.values():
        if format.dtype is dtype:
            return format
    raise ValueError(f"no format of optimizer state has codes of {dtype}")


def for_moment(bits: int, is_square: bool) -> StateFormat:
    """A moment that is never negative takes a format that spends no bit on a sign, if any does."""
    fitting = [x for x in REGISTERED.values() if x.bits == bits and (is_square or x.is_signed)]
    return min(fitting, key=lambda format: format.is_signed)
