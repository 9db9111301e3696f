"""What every layer asks of its tensors, and which dtype it answers in."""

from __future__ import annotations

import torch
from torch import Tensor

from ..amp import _casts

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, *_HALVES, torch.float64)


def dtype_or_type(value: object) -> torch.dtype | str:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def check_floats(name: str, tensor: Tensor, beside: Tensor | None = None) -> None:
    given = dtype_or_type(tensor)
    if given not in _FLOATS:
        raise TypeError(f"{name} must be a float32, float16, bfloat16 or float64 tensor: {given}")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor; pad it, or pass its values()")
    if beside is not None:
        check_device(name, tensor, beside)


def check_device(name: str, tensor: Tensor, beside: Tensor) -> None:
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device} and the input on {beside.device}; move one")


def check_rank(name: str, tensor: Tensor, *dimensions: str) -> None:
    if tensor.dim() != len(dimensions):
        layout = ", ".join(dimensions)
        raise ValueError(f"{name} must be [{layout}], but has shape {tuple(tensor.shape)}")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast, which O1 rides on, would narrow x to."""
    if x.is_meta or x.dtype is torch.float64:
        return None
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def narrowed_dtype(x: Tensor) -> torch.dtype | None:
    """`autocast_dtype` for a norm or a softmax, which O1 leaves alone, as apex's O1 does.

    A script that keeps a norm in fp32 with `amp.register_float_function` relies on that.
    """
    dtype = autocast_dtype(x)
    return None if dtype is None or _casts.active() else dtype


def result_dtype(x: Tensor, weight: Tensor | None) -> torch.dtype:
    """Autocast's dtype; or else a 16-bit weight's, which the next layer has too; or else x's."""
    if weight is not None and weight.dtype in _HALVES:
        return narrowed_dtype(x) or weight.dtype
    return narrowed_dtype(x) or x.dtype
