"""What a proof rests on: every attribute and global that the proved code read, with its value."""

from __future__ import annotations

from types import BuiltinMethodType, MethodType
from typing import Any, Callable, Dict, Hashable, Tuple, TypeVar

import torch

_Result = TypeVar("_Result")

ABSENT: Any = object()
_BOUND_METHODS = (MethodType, BuiltinMethodType)
_COMPARED_BY_VALUE = (int, float, str, tuple, list, dict, torch.device, *_BOUND_METHODS)
_MOST_PROOFS = 64


class Unproven(Exception):
    """Why a module cannot be fused. The text follows its class's name."""


class Guards:
    """What was read of one object.

    A module's submodules and tensors are its `parts`, which may be replaced by others like them.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.parts: dict[str, Guards] = {}
        self.elsewhere: list[
            tuple[Any, str, Any]
        ] = []  # of other objects, such as a file's globals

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
        return True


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


class Proofs(Dict[Hashable, Tuple[Guards, Any]]):
    """The outcome of a trial for each kind of call. A copy or a pickle starts with none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def outcome(
        self, owner: Any, kind: Hashable, prove: Callable[..., _Result], *args: Any
    ) -> _Result | str:
        """What `prove(guards, *args)` returns, or why it fails. It runs only if the guards ask."""
        known = self.get(kind)
        if known is not None and known[0].hold(owner):
            return known[1]
        if torch.compiler.is_dynamo_compiling():  # which has come in after a break in its graph
            return "is being compiled"
        if len(self) >= _MOST_PROOFS:
            self.clear()
        guards = Guards()
        outcome: _Result | str
        try:
            outcome = prove(guards, *args)
        except Unproven as reason:
            outcome = str(reason)
        self[kind] = guards, outcome
        return outcome
