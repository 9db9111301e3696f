"""What the optimizers of some weights know about them: their masters, and a skipped step."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from ..dispatch._column import ABSENT, Column
from ..dispatch._router import Router
from ..dispatch._walk import same_objects
from ..gradients._gradients import live_gradients
from ..weights._master import separate_of
from ..weights._masters import Masters
from ._engine import FusedOptimizer
from ._fp32 import read
from ._state import MASTER, REMAINDERS


class Trainers:
    """The optimizers that train some weights, as far as they are fused or under amp."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights, self._situation = weights, _situation()
        masters = list(filter(None, map(separate_of, weights)))
        ids = {*map(id, weights), *(id(master.param) for master in masters)}
        found = {
            optimizer: gradients.overflow
            for optimizer, gradients in live_gradients()
            if any(not ids.isdisjoint(map(id, each["params"])) for each in optimizer.param_groups)
        }
        self._optimizers, self._overflows = list(map(ref, found)), list(found.values())
        fused = [x for x in found if isinstance(x, FusedOptimizer)]
        keepers = [x for x in fused if x.master_weights or x.storage]
        self._entries = [_entry(weight, keepers) for weight in weights]
        self._offloads: list[Any] = [x._gradients.reducer for x in fused if x.offload]
        homes = [_home(weight, self._offloads) for weight in weights]
        self._values = list(map(_master, homes, self._entries))
        rows = list(enumerate(zip(weights, self._entries)))
        self._split = {row for row, (x, entry) in rows if REMAINDERS.get(x.dtype) in entry}
        self._amps = Masters(masters)
        self._own = [(entry[MASTER], homes[row]) for row, (_, entry) in rows if MASTER in entry]
        self._adopt = Router("adopt_weights")

    def holds(self, weights: list[Tensor]) -> bool:
        return self._situation == _situation() and same_objects(weights, self._weights)

    @property
    def is_offloaded(self) -> bool:
        """Some of `columns` may then be on the host."""
        return bool(self._offloads)

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for link in self._optimizers if (optimizer := link())]

    def skip_flags(self) -> list[Tensor]:
        """The flag of each one's latest step. A later step has a new tensor."""
        return [each.last_skip for each in self._overflows if each.last_skip is not None]

    def columns(self) -> dict[str, Column]:
        """The most precise tensor of each weight, as "param", and any "remainder" beside it."""
        self._adopt_writes()
        columns, remainders = {"param": Column.of(self._values)}, self.remainders()
        if remainders:
            columns["remainder"] = Column.of(remainders.get(x, ABSENT) for x in self._weights)
        return columns

    def current_values(self) -> Iterator[Tensor]:
        """A copy of each of those, which has also followed any write to the weight."""
        return map(read, self._weights, self._entries)

    def remainders(self) -> dict[Tensor, Tensor]:
        """The low bits of each weight whose master is split between it and the optimizer."""
        weights = self._weights
        return {weights[x]: self._entries[x][REMAINDERS[weights[x].dtype]] for x in self._split}

    def _adopt_writes(self) -> None:
        """The script may have written to the weights since the step, as a clamp does."""
        for offload in self._offloads:
            offload.download(list(filter(offload.has, self._weights)))
        if self._amps.records:
            self._amps.adopt_weights()
        if self._own:
            masters, weights = map(Column.of, zip(*self._own))
            for launch in self._adopt.launches({"param": masters, "weight": weights}):
                launch.backend.adopt_weights(launch.tables)


def _situation() -> list[object]:
    """It changes when an optimizer comes or goes, or has other parameters or state."""
    situation: list[object] = []
    for optimizer, gradients in live_gradients():
        plans = optimizer._plans.values() if isinstance(optimizer, FusedOptimizer) else ()
        situation += (ref(gradients), id(gradients.rows), *map(ref, plans))
    return situation


def _entry(weight: Tensor, keepers: Sequence[FusedOptimizer]) -> Mapping[str, Any]:
    """The weight's state in the newest optimizer that keeps masters itself."""
    entries = (optimizer.state.get(weight) for optimizer in reversed(keepers))
    return next(filter(None, entries), {})


def _home(weight: Tensor, offloads: Sequence[Any]) -> Tensor:
    return next((offload.twin_of(weight) for offload in offloads if offload.has(weight)), weight)


def _master(weight: Tensor, entry: Mapping[str, Any]) -> Tensor:
    master = separate_of(weight)
    return master.param if master else entry.get(MASTER, weight)
