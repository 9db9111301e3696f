"""What the optimizers of some weights know about them: their masters, and a skipped step."""

from __future__ import annotations

from typing import Iterator, Sequence
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from ..dispatch._column import Column
from ..dispatch._walk import same_objects
from ..gradients._gradients import live_gradients
from ..gradients._masters import link_of, links_of
from ._engine import FusedOptimizer
from ._state import MASTER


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
        keepers = [x for x in found if isinstance(x, FusedOptimizer) and x.master_weights]
        self._values = [_master(weight, keepers) for weight in weights]

    def holds(self, weights: list[Tensor]) -> bool:
        return self._situation == _situation() and same_objects(weights, self._weights)

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for link in self._optimizers if (optimizer := link())]

    def skip_flags(self) -> list[Tensor]:
        """The flag of each one's latest step. A later step has a new tensor."""
        return [each.last_skip for each in self._overflows if each.last_skip is not None]

    def values(self) -> Iterator[tuple[slice, Column]]:
        """Yields consecutive rows of the weights, with the most precise values that they have."""
        yield slice(None), Column.of(self._values)


def _situation() -> list[object]:
    """It changes when an optimizer comes or goes, or has other parameters or state."""
    situation: list[object] = []
    for optimizer, gradients in live_gradients():
        plan = optimizer._plan if isinstance(optimizer, FusedOptimizer) else None
        situation += ref(gradients), id(gradients.params), plan and ref(plan)
    return situation


def _master(weight: Tensor, keepers: Sequence[FusedOptimizer]) -> Tensor:
    if link := link_of(weight):
        return link.master
    for optimizer in reversed(keepers):
        if MASTER in optimizer.state.get(weight, ()):
            return optimizer.state[weight][MASTER]
    return weight
