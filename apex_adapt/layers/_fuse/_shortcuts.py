"""Lets a fused module skip the search for its proof and its kernel, on a call like a recent one.

A proof serves any module of which its guards hold. So the modules of one class in a model share
their shortcuts: the first layers learn them for the rest.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from torch import Tensor

from .._arguments import autocast_questions
from .._guards import Guards, member
from .._repeats import RecentCalls, guard_call


class _Shortcut(NamedTuple):
    run: Callable[..., Any]
    arity: int
    names: Sequence[str]
    are_alike: Callable[..., bool]
    guards: Guards


class Shortcuts(RecentCalls[_Shortcut]):
    def take(self, owner: Any, args: tuple[Any, ...]) -> Any:
        """The call's result, or None if it must go the long way."""
        for run, arity, names, are_alike, guards in self.known:
            if len(args) == arity and guards.hold(owner):
                tensors = args
                for name in names:
                    tensors += (member(owner, name),)
                if are_alike(*tensors):
                    return run(owner, *tensors)
        return None

    def learn(
        self,
        run: Callable[..., Any],
        guards: Guards,
        owner: Any,
        inputs: Sequence[Tensor],
        names: Sequence[str] = (),
    ) -> None:
        """A call has just come to `run(owner, *inputs, *the owner's tensors of those names)`."""
        guards = guards.without(names)
        are_alike = guard_call([*inputs, *(member(owner, name) for name in names)], guards)
        guards.answers += [(ask, ask()) for ask in autocast_questions(inputs[0])]
        self.add(_Shortcut(run, len(inputs), names, are_alike, guards))
