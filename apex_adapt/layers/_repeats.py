"""Recognizes a call that nothing tells apart from an earlier one, so that it can go the same way.

On the way to a kernel, torch is asked some thirty questions, which on a small batch take longer
than the ops that were fused. The compiler's tensor guard asks most of them in one native call: each
tensor's class, dtype, device, sizes, strides and need of a gradient, and its dispatch keys together
with the thread's, in which every dispatch mode, transform and tracer shows.
"""

from __future__ import annotations

from operator import itemgetter
from typing import Any, Callable, Generic, NamedTuple, Sequence, Tuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _torch
from ..dispatch import _runtime
from ._arguments import PLAIN_TYPES
from ._guards import Guards

Way = Tuple[Callable[..., Any], Tuple[Any, ...]]
"""A function, and what it takes after an op's arguments."""

_Known = TypeVar("_Known")

_MOST = 8


def guard_call(tensors: Sequence[Tensor], guards: Guards) -> Callable[..., bool]:
    """Returns the test for as many tensors like these, of which it keeps none.

    What that does not see of the thread's state is added to `guards`.
    """
    guards.answers.append((torch.is_grad_enabled, torch.is_grad_enabled()))
    guards.elsewhere.append((forward_ad, "_current_level", forward_ad._current_level))
    guards.elsewhere.append((_runtime, "_active", _runtime.runtime()))
    return _torch.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


class RecentCalls(Generic[_Known]):
    """What is known of the last few kinds of call. A copy or a pickle knows nothing."""

    def __init__(self) -> None:
        self.known: tuple[_Known, ...] = ()
        self._shapes: tuple[torch.Size, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def is_due(self, x: Tensor) -> bool:
        """Only from a shape's second call: where each call has another, learning is a waste."""
        if torch.compiler.is_dynamo_compiling() or type(x) not in PLAIN_TYPES:
            return False
        if x.shape in self._shapes:
            return True
        self._shapes = (x.shape, *self._shapes)[:_MOST]
        return False

    def add(self, known: _Known) -> None:
        self.known = (known, *self.known)[:_MOST]


class _Repeat(NamedTuple):
    tensors_of: Callable[[Sequence[Any]], Sequence[Any]]
    are_alike: Callable[..., bool]
    options_of: Callable[[Sequence[Any]], Sequence[Any]]
    options: Sequence[Any]
    guards: Guards
    way: Way


class Repeats(RecentCalls[_Repeat]):
    """The ways that the calls of one op took."""

    def find(self, args: Sequence[Any]) -> Way | None:
        for tensors_of, are_alike, options_of, options, guards, way in self.known:
            if are_alike(*tensors_of(args)) and options_of(args) == options and guards.hold(None):
                return way
        return None

    def learn(self, args: Sequence[Any], way: Way) -> None:
        tensors_of = _picker([i for i, x in enumerate(args) if isinstance(x, Tensor)])
        options_of = _picker([i for i, x in enumerate(args) if not isinstance(x, Tensor)])
        guards = Guards()
        are_alike = guard_call(tensors_of(args), guards)
        self.add(_Repeat(tensors_of, are_alike, options_of, options_of(args), guards, way))


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, but with a sequence as its result for any number of places."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
