"""The settings of `torch.compile` that amp changes, until `reset`."""

from __future__ import annotations

from typing import Any

from .. import _torch

_before: dict[str, Any] = {}


def trace_backward_without_casts() -> None:
    """As `scale_loss` runs it. Otherwise the backward of an fp32 region would be cast."""
    _set("backward_pass_autocast", "off")


def allow_subclasses() -> None:
    """Switches off a check of custom ops, which crashes on an input such as a `PreciseTensor`."""
    _set("check_custom_op_aliasing", False)


def restore() -> None:
    while _before:
        setattr(_torch.functorch_config, *_before.popitem())


def _set(name: str, value: Any) -> None:
    if hasattr(_torch.functorch_config, name):  # an older torch has neither
        _before.setdefault(name, getattr(_torch.functorch_config, name))
        setattr(_torch.functorch_config, name, value)
