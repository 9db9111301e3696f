"""Calls an op on columns of any mix of devices, dtypes and layouts."""

from __future__ import annotations

from itertools import repeat
from operator import attrgetter
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ._column import Column
from ._contract import Backend
from ._runtime import home_device, runtime
from ._shards import Spread, join_norms, rows_by_spread
from ._table import Selection, Table, select
from .formats import Place
from .rules import TORCH_RULE, Rule

_layout_of = attrgetter("layout")


class Launch(NamedTuple):
    """The tables that one backend takes on one device."""

    backend: Backend
    device: torch.device
    tables: list[Table]

    def place(self, scalar: Tensor | None) -> Tensor | None:
        """Brings a scalar to where the backend can read it."""
        if scalar is None or scalar.device == self.device:
            return scalar
        return scalar if self.backend.host_scalars and scalar.is_cpu else scalar.to(self.device)


def launch_of(op: str, device: torch.device) -> Launch:
    """For an op on scalars alone."""
    return Launch(runtime().backend_for(op, device), device, [])


class _Routes(NamedTuple):
    """How rows were sorted, and what for. It is replaced whole, so Ctrl-C cannot leave half."""

    key: object
    selections: Mapping[tuple[Backend, torch.device], list[Selection]]


class Router:
    """One call site of an op. It sorts the rows and picks their backends once per layout.

    Keep it between steps. It holds no tensor. `places` has the rows whose state is narrow.
    """

    def __init__(
        self,
        op: str,
        groups: Sequence[int | None] | None = None,
        places: Mapping[int, Place] | None = None,
    ) -> None:
        self._op, self._groups, self._places = op, groups, places or {}
        self._routes = _Routes(None, {})

    def launches(self, columns: Mapping[str, Column]) -> list[Launch]:
        """Checks and routes every row now; only then can the caller start to launch."""
        key = runtime(), [*columns], [*map(_layout_of, columns.values())]
        routes = self._routes.selections if self._routes.key == key else self._route(columns)
        self._routes = _Routes(key, routes)  # the newest layouts are the quickest to compare
        launches = []
        for (backend, device), selections in routes.items():
            launches.append(Launch(backend, device, [*map(Table, selections, repeat(columns))]))
        return launches

    def _route(
        self, columns: Mapping[str, Column]
    ) -> Mapping[tuple[Backend, torch.device], list[Selection]]:
        routes: dict[tuple[Backend, torch.device], list[Selection]] = {}
        for selection in select(columns, self._groups, self._places):
            backend = runtime().backend_for(self._op, selection.device, Table(selection, columns))
            if selection.places and not backend.takes_narrow_state:
                reason = f"{type(backend).__name__} has no kernels for narrow state (storage=)"
                backend = runtime().fall_back(self._op, reason)
            routes.setdefault((backend, selection.device), []).append(selection)
        return routes


class Scale(Router):
    def __init__(self) -> None:
        super().__init__("scale")

    def __call__(
        self, factor: Tensor | None = None, found_inf: Tensor | None = None, **columns: Column
    ) -> None:
        """`x` must be the first of the columns."""
        for launch in self.launches(columns):
            if found_inf is None and (factor is None or (factor.is_cpu and factor == 1)):
                moving = [table for table in launch.tables if len(table.dtypes) > 1]
                launch = launch._replace(tables=moving)
            if launch.tables:
                _checked(launch, launch.backend.scale, found_inf, launch.place(factor))


class GradStats(Router):
    def __init__(self) -> None:
        super().__init__("grad_stats")
        self._by_spread: dict[Spread, GradStats] = {}

    def __call__(
        self, x: Column, order: float, factor: Tensor | None, found_inf: Tensor | None = None
    ) -> Tensor | None:
        """Returns the partial norms, or None if there are no rows.

        Over DTensors it is a collective, and the norms are the whole's. `found_inf` stays local.
        """
        parts: list[Tensor] = []
        if x.survey.of_shards:
            parts += self._across_ranks(x, order, factor, found_inf)
        else:
            for launch in self.launches({"x": x}):
                op = launch.backend.grad_stats
                parts.append(_checked(launch, op, found_inf, order, launch.place(factor)))
        if len(parts) < 2:
            return parts[0] if parts else None
        return torch.cat([part.to(home_device(parts)) for part in parts])

    def _across_ranks(
        self, x: Column, order: float, factor: Tensor | None, found_inf: Tensor | None
    ) -> Iterator[Tensor]:
        local = x.local()
        for spread, rows in rows_by_spread(x.tensors).items():
            stats = self._by_spread.setdefault(spread, GradStats())
            parts = stats(Column.of(local[row] for row in rows), order, factor, found_inf)
            if parts is not None:
                yield join_norms(parts, order, spread)


class RuleRouter(Router):
    def __init__(
        self,
        rule: Rule,
        groups: Sequence[int | None] | None = None,
        places: Mapping[int, Place] | None = None,
    ) -> None:
        super().__init__(rule.op, groups, places)
        self.rule = rule
        if rule.op == TORCH_RULE:
            runtime().torch_rules.add(rule.name)

    def __call__(
        self,
        columns: Mapping[str, Column],
        options: Sequence[Any],
        factor: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> None:
        """`grad` must be the first of the columns."""
        self.run(self.launches(columns), options, factor, skip)

    def measure(
        self, launches: Sequence[Launch], options: Sequence[Any], factor: Tensor | None
    ) -> None:
        """The first pass alone, for a caller that joins the sums of shards before `run`."""
        if self.rule.sums:
            for launch in launches:
                launch.backend.measure(self.rule, launch.tables, options, launch.place(factor))

    def run(
        self,
        launches: Sequence[Launch],
        options: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
        measured: bool = False,
    ) -> None:
        measures = self.rule.sums and not measured
        for launch in launches:
            op = launch.backend.measure_and_update if measures else launch.backend.update
            op(self.rule, launch.tables, options, launch.place(factor), launch.place(skip))


def all_zero(tensors: Sequence[Tensor]) -> bool:
    """Costs a host sync."""
    launches = Router("tensor_norms").launches({"x": Column.of(tensors)})
    norms = (launch.backend.tensor_norms(launch.tables, torch.inf) for launch in launches)
    return not any(any(norm.tolist()) for norm in norms)


def _checked(launch: Launch, op: Any, found_inf: Tensor | None, *args: Any) -> Any:
    """Runs an op that sets `found_inf`, through a flag of its own if that is on another device."""
    if found_inf is None or found_inf.device == launch.device:
        return op(launch.tables, *args, found_inf)
    local = torch.zeros_like(found_inf, device=launch.device)
    result = op(launch.tables, *args, local)
    torch.maximum(found_inf, local.to(found_inf.device), out=found_inf)
    return result
