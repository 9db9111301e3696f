"""The loss scale that each iteration ran at, whoever applied it, and its history."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from torch import Tensor

from ..amp._state import _amp_state
from ._records import Scale

_MOST_SCALES = 4096
_SMALLEST_SCALE = 2.0**-150  # GradScaler's can fall to 0


class OverflowCheck(NamedTuple):
    """A scaler's decision, still on the device."""

    scaler: int  # the address of its scale
    scale: Tensor
    found_inf: Tensor


class History:
    def __init__(self, entries: list[Scale]) -> None:
        self._entries = entries
        self._scalers: dict[int, int] = {}  # a number for each address

    def add(self, iteration: int, checks: Sequence[OverflowCheck]) -> list[Scale]:
        """Reads the verdicts, and returns their entries."""
        if len(self._entries) >= _MOST_SCALES:
            self._thin()
        new = [self._read(iteration, check) for check in checks]
        self._entries += new
        return new

    def scale_of(self, judged: Sequence[Scale], factor: Tensor | float) -> float:
        """`factor` is what the loss was multiplied by, straight before its backward."""
        if judged:  # of several losses, the first to overflow is the one that is diagnosed
            return next((entry for entry in judged if entry.skipped), judged[-1]).scale
        # Gradients are accumulating, or nothing is ever skipped, or the script scales by hand.
        if 1 < (number := float(factor)) < math.inf:
            return number
        if _amp_state.setups:
            return _amp_state.loss_scalers[0].loss_scale()
        return self._entries[-1].scale if self._entries else 1.0

    def _read(self, iteration: int, check: OverflowCheck) -> Scale:
        scaler = self._scalers.setdefault(check.scaler, len(self._scalers))
        scale = max(float(check.scale), _SMALLEST_SCALE)
        return Scale(iteration, scaler, scale, bool(check.found_inf))

    def _thin(self) -> None:
        """Gives up the entries that repeat the last, and then if need be every second one."""
        latest: dict[int, Scale] = {}
        changes = []
        for entry in self._entries:
            if entry.skipped or entry[1:] != latest.get(entry.scaler, entry[:0])[1:]:
                changes.append(entry)
            latest[entry.scaler] = entry
        self._entries[:] = changes[:: 1 + (len(changes) > _MOST_SCALES // 2)]
