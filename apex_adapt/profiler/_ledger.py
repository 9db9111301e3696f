"""The range of every tensor of one iteration, and which tensors each was computed from.

The ranges stay on the device until `read`, so that watching costs an iteration one sync.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import _torch
from ..weights import Weight
from ._records import FORWARD, NO_MODULE

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PLAIN = (Tensor, nn.Parameter, Weight)


class Site(NamedTuple):
    """Where an op runs."""

    module: str = NO_MODULE
    phase: str = FORWARD
    in_loss: bool = False


NOWHERE = Site()


class Value:
    """One tensor at one time. Without an `op` it came from outside: data, or a weight.

    Attributes:
        learned: it depends on a weight or on a module.
        pole: the sizes of what the op divided by, or took the logarithm of.
        rest: after a write to a part of a storage, what the storage held before.
    """

    __slots__ = ("dtype", "high", "inputs", "learned", "low", "op", "pole", "rest", "site")

    def __init__(
        self, dtype: torch.dtype, op: Any = None, site: Site = NOWHERE, inputs: Sequence[Value] = ()
    ) -> None:
        self.dtype, self.op, self.site, self.inputs = dtype, op, site, inputs
        self.low = self.high = 0.0
        self.learned: bool = site.module != NO_MODULE or any(x.learned for x in inputs)
        self.pole: Value | None = None
        self.rest: Value | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def flaw(self) -> Value | None:
        """The latest write to this storage that was not finite."""
        value: Value | None = self
        while value is not None and value.is_finite:
            value = value.rest
        return value

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.high)

    @property
    def may_be_mask(self) -> bool:
        """-inf is often meant, and NaN or +inf hardly ever."""
        return self.low == -math.inf and self.high < math.inf


def is_measurable(x: object) -> bool:
    if not isinstance(x, Tensor) or type(x) not in _PLAIN or x.dtype not in _FLOATS:
        return False
    lacks_memory = x.is_meta or x.is_nested or _torch.is_functorch_wrapped(x)
    return x.layout is torch.strided and not lacks_memory and x.numel() > 0


class Ledger:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self._unread: dict[Any, list[tuple[Value, Tensor, Tensor]]] = defaultdict(list)
        self._expected: set[Value] = set()
        # By storage, so that a view needs no entry, and weakly, as an address is soon used again.
        self._made: WeakKeyDictionary[Any, Value] = WeakKeyDictionary()
        self._given: WeakKeyDictionary[Any, dict[Any, Value]] = WeakKeyDictionary()

    def value_of(self, x: Tensor) -> Value:
        storage = x.untyped_storage()
        is_weight = isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)
        value = None if is_weight else self._made.get(storage)
        if value is not None and value in self._expected:
            return self.measure(x, Value(x.dtype, value.op, value.site, value.inputs))
        if value is None:
            views, view = self._given.setdefault(storage, {}), (x.storage_offset(), x.numel())
            if view not in views:
                views[view] = self.measure(x, Value(x.dtype))
                views[view].learned = is_weight
            value = views[view]
        return value

    def maker_of(self, x: Tensor) -> Value | None:
        return self._made.get(x.untyped_storage())

    def enter(self, x: Tensor, value: Value) -> None:
        self._made[x.untyped_storage()] = value

    def expect(self, tensors: Sequence[Tensor], op: Any, site: Site) -> None:
        """A collective's results are not there yet, so they are measured as they are used."""
        inputs = list(filter(None, map(self.maker_of, tensors)))
        for x in tensors:
            self._made[x.untyped_storage()] = value = Value(x.dtype, op, site, inputs)
            self._expected.add(value)

    def measure(self, x: Tensor, value: Value) -> Value:
        if not x.is_contiguous():  # or torch would copy it first
            x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
        low, high = torch.aminmax(x)
        if x.is_cpu:
            value.low, value.high = low.item(), high.item()
        else:
            self._unread[x.device, x.dtype].append((value, low, high))
        self.values.append(value)
        return value

    def read(self) -> None:
        for entries in self._unread.values():
            numbers = iter(torch.stack([x for entry in entries for x in entry[1:]]).tolist())
            for (value, _, _), low, high in zip(entries, numbers, numbers):
                value.low, value.high = low, high
        self._unread.clear()
