"""An optimizer's parameters, paired with the model's."""

from __future__ import annotations

from typing import Collection

from torch import Tensor

from ..dispatch._column import ABSENT, Column
from ..dispatch._shards import rows_by_spread
from ..gradients._masters import Masters, link_of, links_of
from ..optimizers._watch import GradReader, Grads, unshare


class Rows:
    """One row per tensor of the optimizer's groups.

    Attributes:
        params: what the optimizer updates.
        trained: what backward gives a gradient to: a master's weight, or else the parameter itself.
        mastered, plain: the rows where those two differ, and the rest.
        reader: reads the gradients of `trained`.
        shard_groups: the process groups that any DTensors among them are cut across.
    """

    def __init__(self, params: list[Tensor], reader: GradReader) -> None:
        self.params = params
        self.mastered: list[int] = []
        self.plain: list[int] = []
        for row, param in enumerate(params):
            link = link_of(param)
            (self.mastered if link and link.master is param else self.plain).append(row)
        self.masters = Masters(links_of(params[row] for row in self.mastered))
        self.trained = list(params)
        for row, weight in zip(self.mastered, self.masters.weights):
            self.trained[row] = weight
        self.reader = GradReader(self.trained) if self.mastered else reader
        self.shard_groups = [group for spread in rows_by_spread(params) for group in spread]
        self._values: Column | None = None
        self._trained = Column.of([])
        self._targets: dict[str, Column] = {}
        self._distinct: tuple[object, int] = None, 0  # a layout, and its number of addresses

    def read_for_writing(self) -> Grads:
        """The gradients of `trained`, each in memory of its own."""
        grads = self.reader.read()
        if self._distinct != (grads.layout, len(set(grads.addresses))):
            unshare(self.trained, grads)
            grads = self.reader.read()
            self._distinct = grads.layout, len(set(grads.addresses))
        return grads

    def targets(self) -> dict[str, Column]:
        """The `param` and `weight` columns of an update: one object for as long as they hold."""
        values = self.masters.values()
        if values is not self._values or self._trained.changed():
            params, weights = list(self.params), [ABSENT] * len(self.params)
            for row, value in zip(self.mastered, values.tensors):
                params[row], weights[row] = value, self.trained[row]
            self._values, self._trained = values, Column.of(self.trained)
            self._targets = {
                "param": Column.of(params, values.family),
                "weight": Column.of(weights),
            }
        return self._targets

    def without(self, grads: Column, ids: Collection[int]) -> Column:
        """`grads`, less those of the parameters with these ids."""
        if not ids:
            return grads
        return Column.of(ABSENT if id(p) in ids else g for p, g in zip(self.params, grads.tensors))
