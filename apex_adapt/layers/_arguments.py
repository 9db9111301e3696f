"""What every layer asks of its tensors, and which dtype it answers in."""

from __future__ import annotations

from functools import partial
from typing import Callable, Hashable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .. import _torch
from ..amp import _casts, _mixed
from ..weights import Weight, _watched

PLAIN_TYPES = (Tensor, nn.Parameter, Weight, *_watched.CLASSES)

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
    check_device(name, tensor, tensor if beside is None else beside)


def check_device(name: str, tensor: Tensor, beside: Tensor) -> None:
    """That `tensor` is on the device of `beside`, and has its memory there."""
    if tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device} and the input on {beside.device}; move one")
    if torch.compiler.is_compiling() or type(tensor) not in PLAIN_TYPES or is_transformed(tensor):
        return
    check_memory(name, tensor)


def check_memory(name: str, tensor: Tensor) -> None:
    """FSDP and offloading leave tensors whose storage is too short. Most ops would crash on one."""
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} is {tensor.layout}; pass {name}.to_dense()")
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    needed = (tensor.storage_offset() + span) * tensor.element_size()
    if (
        span
        and (held := tensor.untyped_storage().nbytes()) < needed
        and not tensor._is_zerotensor()
    ):
        raise RuntimeError(
            f"{name} needs {needed} bytes, but its storage has {held}. It was freed or shrunk, as "
            "FSDP and offloading do between uses; gather or restore it before this layer runs."
        )


def is_transformed(x: Tensor) -> bool:
    """By torch.func, forward-mode autograd, `is_grads_batched` or torch.jit.trace."""
    return (
        _torch.are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _torch.is_legacy_batched(x)
        or _torch.is_jit_tracing()
    )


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


def autocast_state(x: Tensor) -> Hashable:
    """Equal for two calls on one device if autocast and amp treat their ops alike."""
    if not (_torch.is_any_autocast_enabled() or _torch.function_mode_count()):
        return None
    return autocast_dtype(x), _casts.active(), _mixed._is_on()


def autocast_questions(x: Tensor) -> list[Callable[[], Hashable]]:
    """While these answer as they do now, `autocast_state` stays the same for tensors like x."""
    if autocast_state(x) is None:
        return [_torch.is_any_autocast_enabled, _torch.function_mode_count]
    return [partial(autocast_state, torch.empty(0, dtype=x.dtype, device=x.device))]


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
