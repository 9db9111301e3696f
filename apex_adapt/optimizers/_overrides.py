"""Tells whether a subclass's `step` does anything but call the one that it inherits."""

from __future__ import annotations

import inspect
from functools import lru_cache
from types import CodeType
from typing import Any, Callable

_Step = Callable[..., Any]


@lru_cache(maxsize=256)
def only_calls(base: type, subclass: type, step: _Step) -> bool:
    """Whether `step`, which is that of `subclass`, is sure to do no more than that of `base`."""
    target = inspect.unwrap(base.step)  # type: ignore[attr-defined]
    if inspect.unwrap(step) is target:
        return True
    classes = subclass.__mro__[: subclass.__mro__.index(base)]
    names = {"super", "step", *(each.__name__ for each in subclass.__mro__)}
    steps = (vars(each)["step"] for each in classes if "step" in vars(each))
    return all(inspect.unwrap(x) is target or _reaches_only(x, names) for x in steps)


def _reaches_only(step: _Step, names: set[str]) -> bool:
    """Code that names nothing else, and is handed only a closure, has no way to a gradient."""
    step = inspect.unwrap(step, stop=lambda wrapper: not _is_harmless(wrapper))
    code = getattr(step, "__code__", None)
    return (
        code is not None
        and names.union(["__class__"]).issuperset(code.co_names + code.co_freevars)
        and code.co_argcount + code.co_kwonlyargcount <= 2
        and not any(isinstance(constant, CodeType) for constant in code.co_consts)
    )


def _is_harmless(wrapper: _Step) -> bool:
    """As `torch.no_grad()` and the step hooks are. A user's decorator might read gradients."""
    module = getattr(wrapper, "__globals__", {}).get("__name__", "")
    return module.startswith(("torch.", __package__))
