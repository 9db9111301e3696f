"""Puts a range around each call of torch, for the vendor's tools and for our own profile."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import _torch
from ...dispatch._runtime import runtime
from .. import _marks
from .._reads import callers

__all__ = ["init", "reset", "wrap"]

_UNMARKED = ("__get__", "__set__", "backward", "dim", "size", "numel", "stride", "data_ptr")

_undo = ExitStack()
_is_on = False


def init() -> None:
    """Marks this thread's calls of `torch`, `torch.Tensor` and `torch.nn.functional`."""
    global _is_on
    if not _is_on:
        _undo.enter_context(_Mode())
        _is_on = True


def wrap(mod: Any, fn_name: str) -> None:
    """Marks one more function of a module, or method of a class."""
    function = getattr(mod, fn_name)
    if not callable(function):
        raise TypeError(f"{fn_name!r} of {mod!r} is not callable, so it cannot be wrapped")
    owner = getattr(mod, "__name__", type(mod).__name__)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _call(owner, fn_name, function, args, kwargs)

    stored = vars(mod).get(fn_name)
    is_bound = isinstance(stored, (staticmethod, classmethod))
    setattr(mod, fn_name, staticmethod(wrapper) if is_bound else wrapper)
    if stored is None:
        _undo.callback(delattr, mod, fn_name)
    else:
        _undo.callback(setattr, mod, fn_name, stored)


def reset() -> None:
    """Undoes `init` and every `wrap`."""
    global _is_on
    _undo.close()
    _is_on = False


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        is_overload = isinstance(function, _torch.OpOverload)  # as amp's own kernels call
        if name in _UNMARKED or is_overload or _is_internal(name) or torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        return _call(_owner(function, name), name, function, args, kwargs or {})


def _is_internal(name: str) -> bool:
    return name.startswith(("_", "is_")) and not name.endswith("__")


def _owner(function: Any, name: str) -> str:
    if getattr(nn.functional, name, None) is function:
        return "torch.nn.functional"
    return "Tensor" if "Tensor" in getattr(function, "__qualname__", "") else "torch"


def _call(owner: str, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    stack = list(callers())[::-1]
    with _torch.DisableTorchFunction():
        named = [*(("", value) for value in args), *kwargs.items()]
        marker = {"mod": owner, "op": name, "args": [_argument(*pair) for pair in named]}
    labels: list[dict[str, Any]] = [{"traceMarker": stack}]
    if args and isinstance(args[0], nn.Module):
        labels.append({"mod": owner, "strRepr": args[0].extra_repr()})
    with ExitStack() as ranges:
        for label in (*labels, marker):
            ranges.enter_context(runtime().backend.annotate(ascii(label)))
        ranges.enter_context(_marks.marked(_marks.Call(f"{owner}.{name}", ",".join(stack))))
        return function(*args, **kwargs)


def _argument(name: str, value: Any) -> dict[str, Any]:
    """Literals only. A tensor's value is never read, which would cost a sync."""
    if isinstance(value, Tensor):
        shape = () if value.is_nested else tuple(value.shape)
        return {"name": name, "type": "tensor", "shape": shape, "dtype": str(value.dtype)[6:]}
    kind = type(value).__name__
    if isinstance(value, (list, tuple)):
        value = [_argument("", item) for item in value]
    elif isinstance(value, torch.dtype) or (type(value) is float and value - value != 0):
        value = str(value)
    elif type(value) not in (bool, int, float, str):
        value = None
    return {"name": name, "type": kind, "value": value}
