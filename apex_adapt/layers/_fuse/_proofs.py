"""Keeps what each trial has found, for as long as its guards hold."""

from __future__ import annotations

from typing import Any, Callable, Dict, Hashable, Tuple, TypeVar

import torch

from .._guards import Guards

_Result = TypeVar("_Result")

_MOST_PROOFS = 64


class Unproven(Exception):
    """Why a module cannot be fused. The text follows its class's name."""


class Proofs(Dict[Hashable, Tuple[Guards, Any]]):
    """The outcome of a trial for each kind of call. A copy or a pickle starts with none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def guards(self, kind: Hashable) -> Guards:
        return self[kind][0]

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
            # The trial keeps this error, whose frames would keep the call's tensors in a cycle.
            reason.__traceback__ = reason.__context__ = None
        self[kind] = guards, outcome
        return outcome
