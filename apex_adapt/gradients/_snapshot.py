"""Notices what a script has done to gradients since some moment."""

from __future__ import annotations

from itertools import repeat
from typing import Iterable, NamedTuple, Sequence
from weakref import ref

from torch import Tensor

from ..dispatch import _walk
from ..dispatch._column import ABSENT
from ..dispatch._router import all_zero
from ._reader import GradReader, Grads


class Change(NamedTuple):
    row: int
    grad: Tensor  # ABSENT if the gradient was dropped
    in_place: bool  # the same tensor was written to, rather than replaced
    had_grad: bool


class Snapshot:
    """Gradients at one moment. It sees any later change but a write through `.data`."""

    def __init__(self, grads: Grads) -> None:
        self._owners, self._addresses = grads.owners, grads.addresses
        self._versions = _walk.versions(grads.tensors)
        self._tensors: list[Tensor] | None = grads.tensors
        self._refs: list[ref[Tensor]] | None = None

    def release(self, by_identity: bool = True) -> None:
        """Goes on watching the gradients, without keeping them alive.

        Without `by_identity` it is cheaper, and knows a gradient by its address and version alone.
        """
        if self._tensors is not None:
            self._refs = list(map(ref, self._tensors)) if by_identity else None
            self._tensors = None

    def holds(self, reader: GradReader) -> bool:
        """A quick answer to whether `reader` would find the same, unwritten tensors."""
        tensors = self._tensors
        return (
            tensors is not None
            and reader.owners is self._owners
            and _walk.same_objects(_walk.attributes(self._owners, "grad", ABSENT), tensors)
            and _walk.versions(tensors) == self._versions
        )

    def changes(self, grads: Grads) -> list[Change]:
        versions = _walk.versions(grads.tensors)
        if grads.tensors is self._tensors and versions == self._versions:
            return []
        # References are compared, never followed: torch does not allow that of a gradient's.
        refs: Iterable[ref[Tensor] | None] = self._refs or repeat(None)
        if self._tensors is not None:
            refs = map(ref, self._tensors)
        before = dict(zip(map(id, self._owners), zip(refs, self._addresses, self._versions)))
        changes = []
        for row, (grad, address) in enumerate(zip(grads.tensors, grads.addresses)):
            old, old_address, old_version = before.get(id(grads.owners[row]), _NO_GRAD)
            is_same = address == old_address if old is None else old is ref(grad)
            if not is_same or (address, versions[row]) != (old_address, old_version):
                changes.append(Change(row, grad, is_same, had_grad=old is not _NO_GRAD[0]))
        return changes


_NO_GRAD = (ref(ABSENT), 0, 0)

NO_GRADS = Snapshot(GradReader([]).read())
"""A snapshot against which every gradient is new."""


def only_clear(changes: Sequence[Change]) -> bool:
    """Whether the changes only dropped or zeroed gradients. Zeroing costs a host sync."""
    return all_zero([change.grad for change in changes if change.grad is not ABSENT])
