"""Watches the ways to change a tensor without autograd's knowledge: `.data`, numpy and DLPack.

Straight-through quantizers do that to a layer's input, as in `x.data = x.data.sign()`.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from torch import Tensor, nn

from ...dispatch._patches import watched_data


class Listener(Protocol):
    def note_alias(self, tensor: Tensor) -> None:
        """Called before someone gets an alias of `tensor` whose writes leave no trace."""


_uses = 0
_listeners: tuple[weakref.ref[Listener], ...] = ()


class _Watched:
    """In the place of torch's descriptor, which a lookup on the class still finds."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: Tensor | None, cls: type | None = None) -> Any:
        if tensor is not None:
            _count(tensor)
            for reference in _listeners:
                if listener := reference():
                    listener.note_alias(tensor)
        return self._original.__get__(tensor, cls)


class _WatchedProperty(_Watched):
    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        _count(tensor)
        self._original.__set__(tensor, value)


def _count(tensor: Tensor) -> None:
    global _uses
    if not isinstance(tensor, nn.Parameter):
        _uses += 1


def _watched(original: Any) -> _Watched:
    return (_WatchedProperty if hasattr(original, "__set__") else _Watched)(original)


def _watch() -> object:
    if not isinstance(vars(Tensor).get("data"), _Watched):
        watched_data.apply(_watched)
    return vars(Tensor)["data"]


def data_uses() -> object:
    """Two answers are equal only if no tensor but a parameter was so used between them."""
    return _watch(), _uses


def listen(listener: Listener) -> None:
    """For as long as the listener lives."""
    global _listeners
    _watch()
    _listeners = (*(each for each in _listeners if each()), weakref.ref(listener))
