"""Tells a parameter's optimizers of a gradient that is about to arrive, unless they expect it."""

from __future__ import annotations

import threading
from collections import deque
from functools import partial
from itertools import count
from typing import Any, Callable, Iterable, Protocol, cast
from weakref import ReferenceType, WeakValueDictionary, ref

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import _torch
from ..dispatch._walk import has_plain_storage, set_attributes


class Owner(Protocol):
    def note_arrival(self, weight_id: int, is_plain: bool) -> None: ...


class OpenBlock(Protocol):
    thread: int

    def cover(self, listener: Listener) -> None: ...


class Listener:
    """The hook of one parameter, which keeps it alive.

    It calls whatever is in its slot, so that a block's own backward runs no Python per parameter.

    Attributes:
        weight: the parameter, if it is to be unscaled even without an optimizer.
        position: its place in the models that amp was given.
    """

    __slots__ = ("__call__", "__weakref__", "handle", "owner_refs", "position", "tell", "weight")
    __torch_unserializable__ = True

    def __init__(self, weight_id: int) -> None:
        self.owner_refs: list[ReferenceType[Any]] = []
        self.weight: Callable[[], Tensor | None] = _nothing
        self.position = 0
        self.handle: RemovableHandle | None = None
        self.tell = self.__call__ = partial(_tell, ref(self), weight_id)

    def owners(self) -> list[Any]:
        """One may outlive its optimizer, until the garbage collector runs."""
        return [x for reference in self.owner_refs if (x := reference()) and x._optimizer()]


_listeners: WeakValueDictionary[int, Listener] = WeakValueDictionary()  # by the parameter's id
_positions = count()
_ignore: Callable[[Tensor], None] = cast("deque[Tensor]", deque(maxlen=0)).append

open_blocks: list[Callable[[], OpenBlock | None]] = []
"""The innermost comes last. One that Ctrl-C has left behind is a dead reference."""


def _nothing() -> None:
    return None


@_torch.disable_dynamo
def _tell(reference: ReferenceType[Listener], weight_id: int, grad: Tensor) -> None:
    listener: Any = reference()
    blocks = [block for each in reversed(open_blocks) if (block := each())]
    # Backward runs a CPU's ops in the thread that called it, and an accelerator's in its own.
    here = [block for block in blocks if block.thread == threading.get_ident()]
    candidates = here if here or grad.is_cpu else blocks
    if candidates:
        candidates[0].cover(listener)
    if not _torch.is_only_returned():
        for owner in listener.owners():
            owner.note_arrival(weight_id, is_plain=not candidates)


def listener_of(param: Tensor) -> Listener:
    listener = _listeners.get(id(param)) or _listeners.setdefault(id(param), Listener(id(param)))
    if listener.handle is None and _can_hook(param):
        trainable = param.requires_grad
        try:  # torch hooks only a trainable parameter, and a frozen one may be unfrozen later.
            listener.handle = param.requires_grad_().register_hook(cast(Any, listener))
        finally:
            param.requires_grad_(trainable)
    return listener


def _can_hook(param: Tensor) -> bool:
    if nn.parameter.is_lazy(param) or not param.is_leaf or param.is_inference():
        return False
    return param.is_floating_point() or param.is_complex()


def is_watched(param: Tensor) -> bool:
    return id(param) in _listeners


def owners_of(param: Tensor) -> list[Any]:
    listener = _listeners.get(id(param))
    return [] if listener is None else listener.owners()


class Listeners:
    """Those of an optimizer's weights. Making this adds the optimizer to their owners."""

    def __init__(self, owner: Owner, weights: list[Tensor]) -> None:
        self._all = list(map(listener_of, weights))
        self._tells = [listener.tell for listener in self._all]
        self._ignores = [_ignore] * len(weights)
        self._tells_of_halves = [
            tell if weight.itemsize == 2 else _ignore for weight, tell in zip(weights, self._tells)
        ]
        for listener in self._all:
            others = [other for other in listener.owners() if other is not owner]
            listener.owner_refs = list(map(ref, [*others, owner]))

    def owners(self) -> set[Any]:
        return {owner for listener in self._all for owner in listener.owners()}

    def mute(self, but_halves: bool) -> None:
        set_attributes(
            self._all, "__call__", self._tells_of_halves if but_halves else self._ignores
        )

    def unmute(self) -> None:
        set_attributes(self._all, "__call__", self._tells)


def watch(params: Iterable[Tensor]) -> None:
    """Has a block cover these even where reentrant checkpointing hides them from its loss."""
    for param in params:
        listener = listener_of(param)
        listener.position = next(_positions)
        if not nn.parameter.is_lazy(param) and has_plain_storage(param) and not listener.owners():
            listener.weight = ref(param)


def stop_listening() -> None:
    for listener in list(_listeners.values()):
        if listener.handle is not None:
            listener.handle.remove()
    _listeners.clear()
