"""Checks of the update rules, and of the ops beside them."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple, Sequence

import torch
from torch import Tensor

from ..dispatch import rules
from ..dispatch._column import Column
from ..dispatch._router import Router
from ..dispatch._runtime import runtime
from ._bench import PLACEMENTS, SHAPES, Bench, exact, require, require_close, require_equal
from ._formulas import RULES as RULES

# Channels that are short, that straddle the end of a chunk, and that span several.
_CHANNELS: Sequence[tuple[int, ...]] = [
    (40, 3, 3),
    (23, 771),
    (2, 20011),
    (1, 50),
    (70, 1),
    (6, 90),
]


class _Storage(NamedTuple):
    param: torch.dtype
    grad: torch.dtype
    weight: torch.dtype | None = None

    def __str__(self) -> str:
        return "/".join(str(dtype) for dtype in self if dtype)


def updates(halves: Sequence[torch.dtype]) -> list[tuple[str, _Storage, str]]:
    """Rules share their traversal. So two get every storage in every place, and the rest a few."""
    kinds = _storages(halves)
    cases = list(product(["adam", "sgd"], kinds, PLACEMENTS))
    few = list(zip([kinds[0], kinds[1], kinds[-1]], reversed(PLACEMENTS)))
    return cases + [(name, *each) for name in RULES if name not in ("adam", "sgd") for each in few]


def _storages(halves: Sequence[torch.dtype]) -> list[_Storage]:
    full = torch.float32
    kinds = [_Storage(full, full)]
    for half in halves:
        kinds += [_Storage(half, half), _Storage(full, full, half), _Storage(full, half, half)]
    return kinds


def update(
    name: str,
    storage: _Storage,
    placement: str,
    shapes: Sequence[tuple[int, ...]] = SHAPES,
    skip: bool = False,
) -> None:
    bench, case = Bench(placement), RULES[name]
    rule = rules.RULES[case.op]
    if rule.by_channel and shapes is SHAPES:
        shapes = [*shapes[:8], *_CHANNELS]
    rows, slots = range(len(shapes)), [slot for slot in rule.slots if slot not in case.without]
    columns = {"grad": bench.random(storage.grad, shapes)}
    columns["param"] = bench.random(storage.param, shapes)
    columns.update({slot: bench.random(torch.float32, shapes, True) for slot in slots})
    if "grad_avg" in columns:  # or the variance might be negative
        columns["square_avg"] = bench.column([x.cpu() + 2 for x in columns["square_avg"].tensors])
    if rule.scalar:
        columns[rule.scalar] = Column.of(
            bench.scalar(min(x.numel(), 3)) for x in columns["grad"].tensors
        )
    before = {role: exact(column) for role, column in columns.items()}
    start = before["param"]
    if storage.weight:
        columns["weight"], start = _edited_weights(bench, start, storage.weight)
        before["weight"] = exact(columns["weight"])
    # Neighbours mostly agree, so that a backend that merges rows has some to merge.
    steps = [1 + 3 * (row // 3 % 2) for row in rows]
    groups = [row // 2 % len(case.groups) for row in rows]
    more = {"step": _counters(bench, case.op, steps)} if slots else {}
    if rule.sums:
        more["sums"] = Column.of(torch.full((len(rows), rule.sums), 7.0).to(bench.device))

    last_written = ("weight" if storage.weight else "param") if rule.writes_params else slots[0]
    written = columns[last_written].tensors
    version = sum(tensor._version for tensor in written)
    (launch,) = Router(case.op, groups).launches({**columns, **more})
    arguments = rule, launch.tables, case.groups, bench.scalar(0.5)
    finish = launch.backend.measure_and_update if rule.sums else launch.backend.update
    if rule.sums and placement == "offset":  # as for shards
        launch.backend.measure(*arguments)
        for role in columns:
            require_equal(columns[role], before[role])
        empty = [x for x, shape in zip(exact(more["sums"]), shapes) if 0 in shape]
        require(not any(x.any() for x in empty), "the sums of an empty tensor are not 0")
        finish = launch.backend.update
    finish(*arguments, bench.scalar(skip, case.op))

    bench.check_guards()
    for role in columns if skip else ["grad"]:
        require_equal(columns[role], before[role])
    if skip:
        return
    old = [{role: values[row] for role, values in before.items()} for row in rows]
    expected = [
        case.formula(p, row["grad"] * 0.5, row, step, case.groups[group])
        for p, row, step, group in zip(start, old, steps, groups)
    ]
    for role in (*["param"] * rule.writes_params, *slots, *filter(None, [rule.scalar])):
        require_close(columns[role], [row[role] for row in expected])
    if not rule.writes_params:
        role = "weight" if storage.weight else "param"
        require_equal(columns[role], before[role])
    elif storage.weight:
        masters = columns["param"].tensors
        require_equal(columns["weight"], [master.cpu().to(storage.weight) for master in masters])
    require(sum(tensor._version for tensor in written) > version, "no version counter was bumped")


def skipped_update(name: str) -> None:
    update(name, _Storage(torch.float32, torch.float16, torch.float16), "aligned", skip=True)


def many_rows(name: str) -> None:
    """More than one launch's arguments can hold."""
    shapes = [(1 + row % 5,) for row in range(1100)]
    update(name, _Storage(torch.float32, torch.float32), "combined", shapes)


def adopt_weights(half: torch.dtype, placement: str) -> None:
    bench = Bench(placement)
    masters = bench.random(torch.float32)
    weights, expected = _edited_weights(bench, exact(masters), half)
    (launch,) = Router("adopt_weights").launches({"param": masters, "weight": weights})
    launch.backend.adopt_weights(launch.tables)
    require_equal(masters, expected)
    bench.check_guards()


def count_steps() -> None:
    bench = Bench()
    counters = _counters(bench, "count_steps", [0, 7, 2**24])
    for skip in (None, bench.scalar(1, "count_steps"), bench.scalar(0, "count_steps")):
        (launch,) = Router("count_steps").launches({"x": counters})
        launch.backend.count_steps(launch.tables, skip)
    require([int(x) for x in counters.tensors] == [2, 9, 2**24 + 2], "wrong step counts")


def _counters(bench: Bench, op: str, counts: Sequence[int]) -> Column:
    device = runtime().scalar_device(op, bench.device)
    return Column.of(torch.tensor(count, dtype=torch.int32).to(device) for count in counts)


def _edited_weights(
    bench: Bench, masters: Sequence[Tensor], half: torch.dtype
) -> tuple[Column, list[Tensor]]:
    """Rounded masters, clipped as a user might; and the masters that must follow from that."""
    rounded = [master.float().to(half) for master in masters]
    weights = [weight.clamp(max=1) for weight in rounded]
    adopted = [torch.where(r > 1, 1, master) for r, master in zip(rounded, masters)]
    return bench.column(weights), adopted
