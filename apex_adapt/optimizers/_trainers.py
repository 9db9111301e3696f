"""What the optimizers of some weights know about them: their masters, and a skipped step."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from ..dispatch._column import Column
from ..dispatch._router import Router
from ..dispatch._walk import same_objects
from ..gradients._gradients import live_gradients
from ..gradients._masters import Masters, link_of, links_of
from ._engine import FusedOptimizer
from ._fp32 import read
from ._state import MASTER, REMAINDERS, full_value

_DECODED_AT_ONCE = 1 << 22  # elements


class Trainers:
    """The optimizers that train some weights, as far as they are fused or under amp."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights, self._situation = weights, _situation()
        ids = {*map(id, weights), *(id(link.master) for link in links_of(weights))}
        found = {
            optimizer: gradients.overflow
            for optimizer, gradients in live_gradients()
            if any(not ids.isdisjoint(map(id, each["params"])) for each in optimizer.param_groups)
        }
        self._optimizers, self._overflows = list(map(ref, found)), list(found.values())
        fused = [x for x in found if isinstance(x, FusedOptimizer)]
        keepers = [x for x in fused if x.master_weights or x.storage]
        self._entries = [_entry(weight, keepers) for weight in weights]
        self._values = list(map(_master, weights, self._entries))
        rows = list(enumerate(zip(weights, self._entries)))
        self._split = {row for row, (x, entry) in rows if REMAINDERS.get(x.dtype) in entry}
        self._amps = Masters(links_of(weights))
        self._own = [(entry[MASTER], x) for _, (x, entry) in rows if MASTER in entry]
        self._adopt = Router("adopt_weights")

    def holds(self, weights: list[Tensor]) -> bool:
        return self._situation == _situation() and same_objects(weights, self._weights)

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for link in self._optimizers if (optimizer := link())]

    def skip_flags(self) -> list[Tensor]:
        """The flag of each one's latest step. A later step has a new tensor."""
        return [each.last_skip for each in self._overflows if each.last_skip is not None]

    def values(self) -> Iterator[tuple[slice, Column]]:
        """Yields consecutive rows of the weights, with the most precise values that they have."""
        self._adopt_writes()
        if not self._split:
            yield slice(None), Column.of(self._values)
            return
        batch: list[Tensor] = []
        decoded = 0
        for row, value in enumerate(self._values):
            if row in self._split:
                value = full_value(self._entries[row], value)
                decoded += value.numel()
            batch.append(value)
            if decoded >= _DECODED_AT_ONCE or row + 1 == len(self._values):
                yield slice(row + 1 - len(batch), row + 1), Column.of(batch)
                batch, decoded = [], 0

    def current_values(self) -> Iterator[Tensor]:
        """A copy of each of those, which has also followed any write to the weight."""
        return map(read, self._weights, self._entries)

    def remainders(self) -> dict[Tensor, Tensor]:
        """The low bits of each weight whose master is split between it and the optimizer."""
        weights = self._weights
        return {weights[x]: self._entries[x][REMAINDERS[weights[x].dtype]] for x in self._split}

    def _adopt_writes(self) -> None:
        """The script may have written to the weights since the step, as a clamp does."""
        if self._amps.links:
            self._amps.adopt_weights()
        if self._own:
            masters, weights = map(Column.of, zip(*self._own))
            for launch in self._adopt.launches({"param": masters, "weight": weights}):
                launch.backend.adopt_weights(launch.tables)


def _situation() -> list[object]:
    """It changes when an optimizer comes or goes, or has other parameters or state."""
    situation: list[object] = []
    for optimizer, gradients in live_gradients():
        plan = optimizer._plan if isinstance(optimizer, FusedOptimizer) else None
        situation += ref(gradients), id(gradients.params), plan and ref(plan)
    return situation


def _entry(weight: Tensor, keepers: Sequence[FusedOptimizer]) -> Mapping[str, Any]:
    """The weight's state in the newest optimizer that keeps masters itself."""
    entries = (optimizer.state.get(weight) for optimizer in reversed(keepers))
    return next(filter(None, entries), {})


def _master(weight: Tensor, entry: Mapping[str, Any]) -> Tensor:
    link = link_of(weight)
    return link.master if link else entry.get(MASTER, weight)
