"""What a conclusion rests on: each attribute, global and answer that was read, with its value."""

from __future__ import annotations

from types import BuiltinMethodType, MethodType
from typing import Any, Callable, Sequence

import torch

ABSENT: Any = object()
_BOUND_METHODS = (MethodType, BuiltinMethodType)
_COMPARED_BY_VALUE = (int, float, str, tuple, list, dict, torch.device, *_BOUND_METHODS)


class Guards:
    """What was read of one object.

    A module's submodules and tensors are its `parts`, which may be replaced by others like them.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.parts: dict[str, Guards] = {}
        self.elsewhere: list[tuple[Any, str, Any]] = []  # such as a file's globals
        self.answers: list[tuple[Callable[[], Any], Any]] = []  # of functions without effects

    def without(self, parts: Sequence[str]) -> Guards:
        """A copy, for a caller that checks those parts itself."""
        rest = Guards()
        rest.values = dict(self.values)
        rest.parts = {name: part for name, part in self.parts.items() if name not in parts}
        rest.elsewhere, rest.answers = list(self.elsewhere), list(self.answers)
        return rest

    def hold(self, owner: Any) -> bool:
        for name, then in self.values.items():
            now = getattr(owner, name, ABSENT)
            if now is not then and not _equal(now, then):
                return False
        for name, guards in self.parts.items():
            part = member(owner, name)
            if part is None or not guards.hold(part):
                return False
        for other, name, then in self.elsewhere:
            now = getattr(other, name, ABSENT)
            if now is not then and not _equal(now, then):
                return False
        for ask, then in self.answers:
            now = ask()
            if now is not then and not _equal(now, then):
                return False
        return True


class Namespace:
    """A file's globals as the attributes of an object, so that they are guarded like any others."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables


def member(owner: Any, name: str) -> Any:
    """`getattr`, which for a module's parameter or submodule first makes and drops an error."""
    attributes: Any = getattr(owner, "__dict__", ())
    if name not in attributes and "_modules" in attributes:
        if name in attributes["_parameters"]:
            return attributes["_parameters"][name]
        if name in attributes["_modules"]:
            return attributes["_modules"][name]
    return getattr(owner, name, None)


def _equal(now: Any, then: Any) -> bool:
    return type(now) is type(then) and isinstance(now, _COMPARED_BY_VALUE) and now == then
