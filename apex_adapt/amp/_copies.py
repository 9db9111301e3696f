"""Warns when a deep copy of a 16-bit model is used as a running average, such as an EMA.

The copy's parameters have no masters, so most of an average's small updates round away. Copies
have other uses, so the warning waits for the sign of this one: writes to the copy between steps,
again and again, that leave it different from the model.
"""

from __future__ import annotations

import warnings
import weakref

import torch
from torch import Tensor

from ..gradients._masters import Counts, checksum, link_of
from ._temporary import temporaries

_WRITES_BEFORE_WARNING = 2


class Copy:
    """Samples one deep copy, by the first and the last of its 16-bit weights."""

    def __init__(self, original: Tensor, copied: Tensor) -> None:
        self._original = weakref.ref(original)
        self._first = self._last = weakref.ref(copied)
        self._version = copied._version
        self._checksums: tuple[int, int] | None = None
        self._made_at = self._checked_at = Counts.steps
        self._next_checksum = 0  # in steps since the copy was made
        self._writes = 0
        copies.append(self)

    def add(self, copied: Tensor) -> None:
        self._last = weakref.ref(copied)

    def check(self) -> bool:
        """Returns whether the copy needs further checks."""
        if self._checked_at == Counts.steps:
            return True
        self._checked_at = Counts.steps
        original, first, last = self._original(), self._first(), self._last()
        if original is None or first is None or last is None:
            return False
        if first.element_size() > 2 or first.grad is not None or link_of(first):
            return False  # it was converted to fp32, or is being trained
        if first in temporaries and temporaries[first].master._version:
            return False  # it is updated through its state dict, which is fp32
        if self._was_written(first, last) and not torch.equal(first, original.to(first)):
            self._writes += 1
        if self._writes < _WRITES_BEFORE_WARNING:
            return True
        warnings.warn(
            f"a deep copy of a model that amp cast to {first.dtype} is being updated in place. It "
            "has no master weights, so if it is an EMA or SWA, most of its updates round away. "
            "Update the entries of copy.state_dict() from those of model.state_dict(), which are "
            "fp32, as timm's ModelEmaV3 does. docs/amp.md has an example.",
            stacklevel=2,
        )
        return False

    def _was_written(self, first: Tensor, last: Tensor) -> bool:
        version, self._version = self._version, first._version
        if version != first._version:
            self._checksums = None
            return True
        # A write through `.data` shows only in the values. Reading those costs a sync, so the
        # interval between two readings doubles.
        age = Counts.steps - self._made_at
        if age < self._next_checksum:
            return False
        self._next_checksum = 2 * age
        before, self._checksums = self._checksums, (int(checksum(first)), int(checksum(last)))
        return before is not None and before != self._checksums


copies: list[Copy] = []


def check_copies() -> None:
    for sample in list(copies):
        if not sample.check():
            copies.remove(sample)
