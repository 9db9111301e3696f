"""Reads, drops and zeroes the gradients of a list of parameters."""

from __future__ import annotations

from array import array
from typing import Any

import torch
from torch import Tensor

from ..combine._flat import zero
from ..dispatch import _walk
from ..dispatch._column import ABSENT, Column
from ..dispatch._shards import is_distributed


class Grads(Column):
    """The gradients of `owners`, ABSENT where there is none. Sparse ones are coalesced."""

    __slots__ = ("owners",)

    owners: list[Tensor]


class GradReader:
    """Returns the same column while the gradients stay, and the same layout while that does.

    Attributes:
        last: the latest column. Set it to None, so that clearing the gradients frees their memory.
    """

    def __init__(self, owners: list[Tensor]) -> None:
        # A parameter that is listed twice counts once: unscaled, measured and updated.
        first = {id(owner): row for row, owner in reversed(list(enumerate(owners)))}
        self.owners = [x if first[id(x)] == row else ABSENT for row, x in enumerate(owners)]
        self.last: Grads | None = None
        self._layout: object = None
        self._extents: tuple[object, array[int]] = None, array("q")  # for one layout

    def read(self) -> Grads:
        tensors = _walk.attributes(self.owners, "grad", ABSENT)
        last = self.last
        known = last.survey if last and _walk.same_objects(tensors, last.tensors) else None
        found = _walk.survey(tensors, known)
        if last and found == known:
            return last
        if found.has_opaque and self._materialize(tensors):
            return self.read()
        if found.of_shards and self._redistribute(tensors):
            return self.read()
        if found.layout == self._layout:
            found = found._replace(layout=self._layout)
        grads = Grads(tensors, found)
        grads.owners = self.owners
        self._layout, self.last = found.layout, grads
        return grads

    def read_for_writing(self) -> Grads:
        """Like `read`, but each gradient is in memory of its own.

        Autograd can hand two parameters views of one gradient, which would be scaled twice.
        """
        grads = self.read()
        if self._extents[0] is not grads.layout:
            self._extents = grads.layout, array("q", map(_extent, grads.local()))
        overlapping = _walk.overlapping(grads.addresses, self._extents[1])
        for row in overlapping:
            self.owners[row].grad = grads.tensors[row].clone()
        return self.read() if overlapping else grads

    def _materialize(self, tensors: list[Tensor]) -> bool:
        """Does the work that autograd has put off, so that a gradient's memory holds its values."""
        changed = False
        for owner, grad in zip(self.owners, tensors):
            if grad.is_sparse and not grad.is_coalesced():
                owner.grad, changed = grad.coalesce(), True
            elif _walk.is_lazy(grad):
                owner.grad, changed = torch.empty_like(grad).copy_(grad), True
        return changed

    def _redistribute(self, tensors: list[Any]) -> bool:
        """A DTensor's gradient may be cut otherwise than it is, or still be a partial sum."""
        owners: list[Any] = self.owners
        rows = [row for row, grad in enumerate(tensors) if is_distributed(grad)]
        rows = [row for row in rows if tensors[row].placements != owners[row].placements]
        for row in rows:
            owners[row].grad = tensors[row].redistribute(placements=owners[row].placements)
        return bool(rows)


def _extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if not (tensor.numel() and _walk.has_plain_storage(tensor)):
        return 0
    steps = ((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (1 + sum(steps)) * tensor.element_size()


def grads_of(owners: list[Tensor]) -> list[Tensor]:
    return _walk.attributes(owners, "grad", ABSENT)


def any_grad(owners: list[Tensor]) -> bool:
    return _walk.any_attribute(owners, "grad")


def drop_grads(owners: list[Tensor]) -> None:
    _walk.set_attributes(owners, "grad", None)


def zero_grads(owners: list[Tensor]) -> None:
    grads = [grad for grad in grads_of(owners) if grad is not ABSENT]
    for grad in grads:
        if grad.grad_fn is not None:  # backward(create_graph=True) left a graph on the gradient.
            grad.detach_()
    with torch.no_grad():
        zero(grads)
