"""An optimizer's parameters, paired with the model's."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ..dispatch._column import ABSENT, Column
from ..dispatch._shards import rows_by_spread
from ..weights._master import separate_of
from ..weights._masters import Masters


class _Targets(NamedTuple):
    master_values: Column | None
    weights: Column
    columns: dict[str, Column]


class Rows:
    """One row per tensor of the optimizer's groups. A change of the groups makes new `Rows`.

    Attributes:
        lists: copies of the groups' lists of parameters.
        params, groups: what the optimizer updates, and the index of its group.
        keys: what the optimizer's state has each row under. It is `params`, unless offloaded.
        weights: what backward gives a gradient to: a master's weight, or else the parameter itself.
        mastered, plain: the rows where those two differ, and the rest.
        shard_groups: the process groups that any DTensors among them are cut across.
    """

    def __init__(
        self, lists: list[list[Tensor]], finds_masters: bool, keys: list[Tensor] | None = None
    ) -> None:
        self.lists = [list(params) for params in lists]
        self.params = [param for params in lists for param in params]
        self.keys = keys or self.params
        self.groups = [group for group, params in enumerate(lists) for _ in params]
        self.mastered: list[int] = []
        self.plain: list[int] = []
        separates = []
        for row, param in enumerate(self.params):
            master = separate_of(param) if finds_masters else None
            if master and master.param is param:
                self.mastered.append(row)
                separates.append(master)
            else:
                self.plain.append(row)
        self.masters = Masters(separates)
        self.weights = list(self.params)
        for row, weight in zip(self.mastered, self.masters.weights):
            self.weights[row] = weight
        self.shard_groups = [group for spread in rows_by_spread(self.params) for group in spread]
        self._targets: _Targets | None = None

    def targets(self) -> dict[str, Column]:
        """The `param` and `weight` columns of an update: one object for as long as they hold."""
        known, values = self._targets, self.masters.values() if self.mastered else None
        if known is not None and values is known.master_values and not known.weights.changed():
            return known.columns
        if self.mastered:
            self.masters.follow_shapes()
            values = self.masters.values()
        model = Column.of(self.weights)
        columns = {"param": model}
        if values is not None:
            params, weights = list(self.params), [ABSENT] * len(self.params)
            for row, value in zip(self.mastered, values.tensors):
                params[row], weights[row] = value, self.weights[row]
            columns = {
                "param": Column.of(params, values.shared_version),
                "weight": Column.of(weights),
            }
        self._targets = _Targets(values, model, columns)
        return columns
