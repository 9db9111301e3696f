"""What a proof rests on: every attribute and global that the proved code read, with its value."""

from __future__ import annotations

from types import BuiltinMethodType, MethodType
from typing import Any, Callable, Dict, Hashable, Tuple, TypeVar

import torch
from torch import nn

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
        self.elsewhere: list[tuple[Any, Guards]] = []  # other objects, such as a file's globals

    def hold(self, owner: Any) -> bool:
        for name, then in self.values.items():
            now = getattr(owner, name, ABSENT)
            if now is not then and not _equal(now, then):
                return False
        for name, guards in self.parts.items():
            if not guards.hold(getattr(owner, name, None)):
                return False
        for other, guards in self.elsewhere:  # noqa: SIM110 (`all` takes twice as long)
            if not guards.hold(other):
                return False
        return True


def _equal(now: Any, then: Any) -> bool:
    return type(now) is type(then) and isinstance(now, _COMPARED_BY_VALUE) and now == then


class Proofs(Dict[Hashable, Tuple[Guards, Any]]):
    """The outcome of a trial for each kind of call. A copy or a pickle starts with none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    @classmethod
    def of(cls, module: nn.Module) -> Proofs:
        attributes = vars(module)
        if "_proofs" not in attributes:
            attributes["_proofs"] = cls()
        return attributes["_proofs"]

    def outcome(
        self, owner: Any, kind: Hashable, prove: Callable[..., _Result], *args: Any
    ) -> _Result | str:
        """What `prove(guards, *args)` returns, or why it fails. It runs only if the guards ask."""
        known = self.get(kind)
        if known is not None and known[0].hold(owner):
            return known[1]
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
