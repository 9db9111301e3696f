"""Which optimizers each weight belongs to, and word of a backward pass outside any block."""

from __future__ import annotations

from collections import deque
from typing import Callable, Iterable, Protocol, cast
from weakref import ReferenceType, WeakSet, WeakValueDictionary, ref

from torch import Tensor

from .. import _torch


class Owner(Protocol):
    shared: set[int]
    """The ids of its weights that another owner has too."""

    def note_plain_backward(self, weight: Tensor) -> None: ...


class Claim:
    """The owners of one weight. Each keeps the claim alive, and the last one takes its hook off."""

    def __init__(self, weight: Tensor) -> None:
        self.owners: list[ReferenceType[Owner]] = []
        self._weight, self._hook = weight, None
        if weight.is_leaf and weight.is_floating_point() and not weight.is_inference():
            trainable = weight.requires_grad
            try:  # torch hooks only a trainable weight, and a frozen one may be unfrozen later.
                self._hook = weight.requires_grad_().register_post_accumulate_grad_hook(_hook)
            finally:
                weight.requires_grad_(trainable)

    def __del__(self) -> None:
        if hook := getattr(self, "_hook", None):
            hook.remove()


_claims: WeakValueDictionary[int, Claim] = WeakValueDictionary()  # by the weight's id


def claim(owner: Owner, weights: Iterable[Tensor]) -> list[Claim]:
    claims = []
    for weight in weights:
        found = _claims.get(id(weight)) or _claims.setdefault(id(weight), Claim(weight))
        others = [other for other in owners_of(weight) if other is not owner]
        found.owners = list(map(ref, [*others, owner]))
        if others:
            for sharer in (*others, owner):
                sharer.shared.add(id(weight))
        claims.append(found)
    return claims


def owners_of(weight: Tensor) -> list[Owner]:
    found = _claims.get(id(weight))
    return [owner for link in found.owners if (owner := link())] if found else []


@_torch.disable_dynamo
def _tell_owners(weight: Tensor) -> None:
    for owner in owners_of(weight):
        owner.note_plain_backward(weight)


class _Hook:
    """Calls whatever is in its slot, so that inside a block no Python code runs per weight."""

    __slots__ = ("__call__",)

    __call__: Callable[[Tensor], None]


_hook = _Hook()
_hook.__call__ = _tell_owners
_ignore: Callable[[Tensor], None] = cast("deque[Tensor]", deque(maxlen=0)).append


_open_blocks: WeakSet[object] = WeakSet()  # One that Ctrl-C has left behind drops out by itself.


def expect_backward(block: object, expected: bool) -> None:
    """Says whether `block` is open."""
    (_open_blocks.add if expected else _open_blocks.discard)(block)
    _hook.__call__ = _ignore if _open_blocks else _tell_owners
