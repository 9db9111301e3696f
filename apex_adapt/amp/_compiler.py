"""What amp changes in torch's compiler, until `reset`."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import nn

from .. import _torch

_before: dict[tuple[Any, str], Any] = {}


def trace_backward_without_casts() -> None:
    """As `scale_loss` runs it. Otherwise the backward of an fp32 region would be cast."""
    _set(_torch.functorch_config, "backward_pass_autocast", "off")


def allow_subclasses() -> None:
    """Switches off a check of custom ops, which crashes on an input such as a `PreciseTensor`."""
    _set(_torch.functorch_config, "check_custom_op_aliasing", False)


def allow_export_with(hook: Callable[..., Any]) -> None:
    """Before torch 2.10, a strict `torch.export` fails on a built-in layer that has any hook.

    This makes it overlook one forward pre-hook, which then runs as a part of its layer.
    """
    if torch.__version__ >= "2.10":
        return
    modules, current_trace = _torch.dynamo_modules()
    if (modules, "nnmodule_has_hooks") in _before:
        return
    has_hooks = modules.nnmodule_has_hooks

    def has_other_hooks(module: nn.Module, **kinds: bool) -> bool:
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        is_overlooked = hooks == [hook] and current_trace().export
        return not is_overlooked and has_hooks(module, **kinds)

    _set(modules, "nnmodule_has_hooks", has_other_hooks)


def restore() -> None:
    while _before:
        (owner, name), value = _before.popitem()
        setattr(owner, name, value)


def _set(owner: Any, name: str, value: Any) -> None:
    if hasattr(owner, name):  # an older torch lacks the settings
        _before.setdefault((owner, name), getattr(owner, name))
        setattr(owner, name, value)
