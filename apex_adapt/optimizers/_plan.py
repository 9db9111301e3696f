"""The columns of an optimizer's update, kept from step to step for as long as they hold."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import compress
from typing import TYPE_CHECKING, Any, Dict, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ..dispatch import _split_model
from ..dispatch._column import ABSENT, Column, SharedVersion
from ..dispatch._router import Router, RuleRouter
from ..dispatch._runtime import Runtime, home_device
from ..dispatch._shards import join_sums, rows_by_spread
from ..dispatch._walk import hold_same_values, require_memory, same_objects, values_of
from ..dispatch.formats import Place, scales_role
from ..dispatch.rules import Rule
from ..gradients._gradients import Update
from . import _state
from ._state import CODES, MASTER, REMAINDERS, SCALES
from ._steps import new_counter
from ._storage import Form, full_precision

if TYPE_CHECKING:
    from ._engine import FusedOptimizer

State = Mapping[Tensor, Dict[str, Any]]


class GroupRule(NamedTuple):
    """How one parameter group is updated."""

    rule: Rule
    slots: Sequence[str]
    maximize: bool


class PlanKey(NamedTuple):
    """What a plan is made for. Equal keys, over untouched state, can share one."""

    runtime: Runtime
    rules: Sequence[GroupRule]
    grad_layout: object
    targets: Mapping[str, Column]


class Plan:
    """Creates the state that the present gradients need, and brings what exists into form.

    `rows` are those with a gradient. Of the plans of one step, one `counts_groups`.
    """

    def __init__(
        self,
        optimizer: FusedOptimizer,
        plan_key: PlanKey,
        rows: Sequence[int],
        shared_version: SharedVersion,
        counts_groups: bool,
    ) -> None:
        gradients, state = optimizer._gradients, optimizer.state
        params, owners = gradients.rows.params, gradients.rows.keys
        self._key = plan_key
        require_memory(params[row] for row in rows)
        forms = {row: optimizer._form(row, params[row]) for row in rows}
        places = {row: form.place for row, form in forms.items() if form.place is not None}
        plan_key.runtime.storage_notes.update(form.note for form in forms.values() if form.note)
        self._parts = _parts(plan_key.rules, gradients.rows.groups, places, home_device(params))
        widths = [plan_key.rules[group].rule.sums for group in gradients.rows.groups]

        keys = _prepare_state(optimizer, plan_key, forms)
        self._state: dict[str, Column] = {}
        for role, key_of_row in keys.items():
            tensors = [ABSENT] * len(params)
            for row, key in key_of_row.items():
                tensors[row] = state[owners[row]][key]
            column = self._state[role] = Column.of(shared_version.aliases(tensors), shared_version)
            for row, key in key_of_row.items():
                state[owners[row]][key] = column.tensors[row]
        self._columns = {**plan_key.targets, **self._state}
        if MASTER in self._columns:
            self._columns.update(_behind_masters(self._columns.pop(MASTER), plan_key.targets))

        self._sums = _PerParameter(params, max(widths, default=0))
        spreads = {**rows_by_spread(params), **_split_model.cut_rows(gradients.store.weights)}
        self._spreads = [
            (spread, torch.tensor(members, device=params[members[0]].device))
            for spread, members in (spreads if any(widths) else {}).items()
            if spread
        ]
        if any(widths):
            sums = zip(self._sums.rows(), widths)
            self._columns["sums"] = Column.of(x[:width] if width else ABSENT for x, width in sums)
        self._records = _PerParameter(params, len(optimizer._records))
        if optimizer._records:
            records = self._records.rows()
            for row in rows:
                entry = state[owners[row]]
                for name, view in zip(optimizer._records, records[row]):
                    entry[name] = view.fill_(entry[name]) if name in entry else view

        self._keys, self._is_entry = list(state), [isinstance(key, Tensor) for key in state]
        self._values = values_of(self._entries(state))
        of_groups = optimizer._group_steps.counters if counts_groups else []
        counters = Column.of([*self._state["step"].tensors, *of_groups])
        self._counts = Router("count_steps").launches({"x": counters})
        # One pass over all the state is quicker than one for each slot.
        self._all_state = Column.of(
            x for each in self._state.values() for x in each.tensors if x is not ABSENT
        )

    def holds(self, plan_key: PlanKey, state: State) -> bool:
        return (
            self._key == plan_key
            and same_objects(self._keys, list(state))
            and hold_same_values(self._entries(state), self._values)
            and not self._all_state.moved()
        )

    def run(self, optimizer: FusedOptimizer, update: Update, options: Sequence[Any]) -> None:
        max_norm = optimizer._max_grad_norm()
        if max_norm is not None and 0 < max_norm < math.inf:
            update = optimizer._gradients.clipped(update, max_norm, optimizer._join_norms)
        # Routing may refuse a row, so all of it comes before anything is written.
        columns = {"grad": update.grads, **self._columns}
        calls = [
            (part.router, part.router.launches(columns), *part.arguments(options, update.factor))
            for part in self._parts
        ]
        for launch in self._counts:
            launch.backend.count_steps(launch.tables, launch.place(update.skip))
        joins = bool(self._sums.matrices and (self._spreads or optimizer._is_sharded()))
        if joins:
            for router, launches, own, factor in calls:
                router.measure(launches, own, factor)
            for sums in self._sums.matrices:
                join_sums(sums, self._spreads)
                optimizer._join_sums(sums)
        for router, launches, own, factor in calls:
            router.run(launches, own, factor, update.skip, measured=joins)

        for sums, records in zip(self._sums.matrices, self._records.matrices):
            new = optimizer._record(sums)
            if update.skip is not None and not update.skip.is_cpu:
                new = torch.where(update.skip.to(new.device) != 0, records, new)
            records.copy_(new)

    def _entries(self, state: State) -> list[dict[str, Any]]:
        """The parameters' state, without whatever else a client keeps there."""
        return list(compress(state.values(), self._is_entry))


class _Part(NamedTuple):
    """The groups that share a rule and a direction, and so are updated together."""

    router: RuleRouter
    groups: list[int]
    minus_one: Tensor | None  # with `maximize`, the factor of unscaled gradients

    def arguments(
        self, options: Sequence[Any], factor: Tensor | None
    ) -> tuple[list[Any], Tensor | None]:
        """These groups' options, and the factor of their gradients."""
        if self.minus_one is not None:
            factor = self.minus_one if factor is None else -factor
        return list(map(options.__getitem__, self.groups)), factor


def _parts(
    rules: Sequence[GroupRule],
    group_of_row: Sequence[int],
    places: Mapping[int, Place],
    device: torch.device,
) -> list[_Part]:
    members: dict[tuple[Rule, bool], list[int]] = {}
    for group, (rule, _, maximize) in enumerate(rules):
        members.setdefault((rule, maximize), []).append(group)
    parts = []
    for (rule, maximize), groups in members.items():
        indices = {group: index for index, group in enumerate(groups)}
        router = RuleRouter(rule, list(map(indices.get, group_of_row)), places)
        minus_one = torch.full((), -1, dtype=torch.float32, device=device) if maximize else None
        parts.append(_Part(router, groups, minus_one))
    return parts


class _PerParameter:
    """A row of `width` zeros for each parameter, in a matrix for each device and precision."""

    def __init__(self, params: Sequence[Tensor], width: int) -> None:
        self._kinds = [(x.device, full_precision(x.dtype)) for x in params] if width else []
        self.matrices = [
            torch.zeros(len(params), width, device=device, dtype=dtype)
            for device, dtype in dict.fromkeys(self._kinds)
        ]

    def rows(self) -> list[Tensor]:
        by_kind = dict(zip(dict.fromkeys(self._kinds), map(Tensor.unbind, self.matrices)))
        return [by_kind[kind][row] for row, kind in enumerate(self._kinds)]


def _prepare_state(
    optimizer: FusedOptimizer, plan_key: PlanKey, forms: Mapping[int, Form]
) -> dict[str, dict[int, str]]:
    """Brings these rows' state into form. Returns, for each role, each row's key in its entry."""
    gradients = optimizer._gradients
    params, groups, owners = gradients.rows.params, gradients.rows.groups, gradients.rows.keys
    keys: dict[str, dict[int, str]] = defaultdict(dict, step={})
    rows_with: dict[str, list[int]] = defaultdict(list)
    for row, form in forms.items():
        param, group, owner = params[row], groups[row], owners[row]
        rule, slots, _ = plan_key.rules[group]
        if owner in optimizer.state and (form.place is None or param.dtype not in REMAINDERS):
            keeps_master = optimizer._has_fp32_master(param)
            _state.take_up_remainder(optimizer.state[owner], param, keeps_master)
        if rule.slots and not slots and form.place is None:
            continue  # as torch's SGD without momentum, it keeps nothing
        entry = optimizer.state[owner]
        count = entry.get("step", 0)
        if slots and slots[0] in entry and "step" not in entry:  # it has had the group's, or one
            count = int(optimizer.param_groups[group].get("step", 1))
        entry["step"] = new_counter(count, plan_key.runtime.scalar_device(rule.op, param.device))
        keys["step"][row] = "step"
        if form.place is not None and param.dtype in REMAINDERS:
            _state.master_in_form(entry, param, form, create=True)
            if form.remainder is not None:
                keys["remainder"][row] = REMAINDERS[param.dtype]
        elif optimizer._has_fp32_master(param):
            _state.master_of(param, entry)
            slots = [*slots, MASTER]
        for slot in slots:
            rows_with[slot].append(row)
        if rule.scalar:
            value = entry.get(rule.scalar, torch.zeros((), device=param.device))
            entry[rule.scalar] = value.to(param.device, form.exact).reshape(())
            keys[rule.scalar][row] = rule.scalar

    # One slot at a time, so that loaded state is freed as fast as flat buffers take its place.
    for slot, rows in rows_with.items():
        buffers = None if optimizer.storage is not None else gradients.state_buffers(slot)
        for row in rows:
            entry, rule = optimizer.state[owners[row]], plan_key.rules[groups[row]].rule
            view = ABSENT if buffers is None else buffers.views[row]
            _state.fill(entry, params[row], forms[row], rule, slot, view)
            if slot in entry:
                keys[slot][row] = slot
            else:
                keys[slot][row], keys[scales_role(slot)][row] = slot + CODES, slot + SCALES
    return keys


def _behind_masters(masters: Column, targets: Mapping[str, Column]) -> dict[str, Column]:
    """The targets, where each parameter that has a master has become its `weight`."""
    params = list(targets["param"].tensors)
    weights = list(targets["weight"].tensors) if "weight" in targets else [ABSENT] * len(params)
    for row in masters.present():
        params[row], weights[row] = masters.tensors[row], params[row]
    return {"param": Column.of(params), "weight": Column.of(weights)}
