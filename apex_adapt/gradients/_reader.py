"""Reads, drops and zeroes the gradients of a list of holders."""

from __future__ import annotations

from array import array
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..combine._flat import zero
from ..dispatch import _walk
from ..dispatch._column import ABSENT, Column
from ..dispatch._shards import is_distributed

SLOT = "_grad"
"""The attribute under which a tensor has autograd's own slot, and a `Gradient` its wider sum."""

_no_overrides = _torch.DisableTorchFunctionSubclass
"""For a subclass, to look for its `__torch_function__` takes torch longer than the access does."""


class GradReader:
    """Reads one attribute of each holder. Equal layouts of two reads are the same object."""

    def __init__(self, holders: list[Any], name: str = SLOT) -> None:
        # A parameter that is listed twice counts once: unscaled, measured and updated.
        first = {id(holder): row for row, holder in reversed(list(enumerate(holders)))}
        self.holders = [x if first[id(x)] == row else ABSENT for row, x in enumerate(holders)]
        self._name = name
        self._last: _walk.Survey | None = None
        self._extents: tuple[object, array[int]] = None, array("q")  # for one layout

    def read(self, is_fresh: bool = False) -> Column:
        """ABSENT stands for None, and sparse gradients are coalesced.

        Gradients that are fresh from backward cannot have had their memory freed.
        """
        with _no_overrides():
            tensors, last = _walk.attributes(self.holders, self._name, ABSENT), self._last
        found = _walk.survey(tensors, last, is_backed=is_fresh)
        if found.has_opaque and self._materialize(tensors):
            return self.read()
        if found.of_shards and self._redistribute(tensors):
            return self.read()
        if last is not None and found.layout == last.layout:
            found = found._replace(layout=last.layout)
        self._last = found
        return Column(tensors, found)

    def read_for_writing(self, is_fresh: bool = False) -> Column:
        """Like `read`, but each gradient is in memory of its own."""
        return self.apart(self.read(is_fresh))

    def apart(self, grads: Column) -> Column:
        """Autograd can hand two parameters views of one gradient, which would be scaled twice."""
        if self._extents[0] is not grads.layout:
            self._extents = grads.layout, array("q", map(_extent, grads.local()))
        overlapping = _walk.overlapping(grads.addresses, self._extents[1])
        for row in overlapping:
            setattr(self.holders[row], self._name, grads.tensors[row].clone())
        return self.read() if overlapping else grads

    def any(self) -> bool:
        with _no_overrides():
            return _walk.any_attribute(self.holders, self._name)

    def put(self, grads: list[Tensor]) -> None:
        with _no_overrides():
            _walk.set_attributes(self.holders, self._name, grads, ABSENT)

    def drop(self) -> None:
        with _no_overrides():
            _walk.set_attributes(self.holders, self._name, None)

    def zero(self) -> None:
        zero_grads(_walk.attributes(self.holders, self._name, ABSENT))

    def _materialize(self, tensors: list[Tensor]) -> bool:
        """Does the work that autograd has put off, so that a gradient's memory holds its values."""
        changed = False
        for holder, grad in zip(self.holders, tensors):
            if grad.is_sparse and not grad.is_coalesced():
                setattr(holder, self._name, grad.coalesce())
            elif _walk.is_lazy(grad):
                setattr(holder, self._name, torch.empty_like(grad).copy_(grad))
            else:
                continue
            changed = True
        return changed

    def _redistribute(self, tensors: list[Any]) -> bool:
        """A DTensor's gradient may be cut otherwise than it is, or still be a partial sum."""
        holders: list[Any] = self.holders
        rows = [row for row, grad in enumerate(tensors) if is_distributed(grad)]
        rows = [row for row in rows if tensors[row].placements != holders[row].placements]
        for row in rows:
            holders[row].grad = tensors[row].redistribute(placements=holders[row].placements)
        return bool(rows)


def _extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if not (tensor.numel() and _walk.has_plain_storage(tensor)):
        return 0
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (1 + sum(steps)) * tensor.element_size()


def slots_of(weights: list[Tensor]) -> list[Tensor]:
    return _walk.attributes(weights, SLOT, ABSENT)


def any_slot(weights: list[Any]) -> bool:
    return _walk.any_attribute(weights, SLOT)


def drop_slots(weights: list[Tensor]) -> None:
    _walk.set_attributes(weights, SLOT, None)


def zero_grads(grads: list[Tensor]) -> None:
    grads = [grad for grad in grads if grad is not ABSENT]
    for grad in grads:
        if grad.grad_fn is not None:  # backward(create_graph=True) left a graph on the gradient.
            grad.detach_()
    with torch.no_grad():
        zero(grads)
