"""Compares a kernel on the chip with `reference` on the host, on a small input.

No kernel has run on a chip before it is shipped, so each variant is tried before its first use.
A trial takes only the dtypes of the table that it is given, and raises if the two disagree.
"""

from __future__ import annotations

import math
from typing import Any, Dict, List, Mapping, Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import ScalePolicy, Table, formats
from apex_adapt.dispatch._column import Column
from apex_adapt.dispatch._layer_contract import layer_ops
from apex_adapt.dispatch._table import select
from apex_adapt.dispatch.rules import Rule

from ...reference import ReferenceBackend
from .. import _chip
from . import _launch

Columns = Dict[str, List[Tensor]]

_REFERENCE = ReferenceBackend()
_ROWS = ((4200, formats.GROUP), (7, formats.GROUP), (900, 300))  # each one's length and width
_STRAYS = 0.002  # the share of rounded values that a last bit of the maths may tip over


def scalar_ops() -> None:
    device, policy = _chip.device(), ScalePolicy(4, 0.25, 2, 1, 8, 100)
    for overflowed, loss in ((0.0, 1.0), (1.0, 1.0), (1.0, math.nan)):
        host = [torch.tensor(x, dtype=torch.float32) for x in ([16, 1 / 16, 1], overflowed, loss)]
        chip = [x.to(device) for x in host]
        expected = _REFERENCE.update_scale(host[0], policy, host[1], host[2])
        outcome = _launch.update_scale(chip[0], policy, chip[1], chip[2])
        _require_close([outcome, *chip], [expected, *host])
    counts = [torch.tensor(count, dtype=torch.int32).to(device) for count in (0, 7)]
    for skip in (0.0, 1.0):
        _launch.count_steps([_table({"x": counts})], _chip.constant(skip, device))
    _require_close(counts, [torch.tensor(1), torch.tensor(8)])


def scale(like: Table) -> None:
    for is_finite in (True, False):
        host = _gradients(like, is_finite)
        chip, flags = _moved(host, like.device), [_scalar(0), _scalar(0).to(like.device)]
        _REFERENCE.scale([_table(host)], _scalar(0.375), flags[0])
        _launch.scale([_table(chip)], _scalar(0.375), flags[1])
        _require_close([flags[1], *_all(chip)], [flags[0], *_all(host)])


def grad_stats(like: Table, order: float) -> None:
    for is_finite in (True, False):
        host = _gradients(like, is_finite)
        chip, flags = _moved(host, like.device), [_scalar(0), _scalar(0).to(like.device)]
        expected = _REFERENCE.grad_stats([_table(host)], order, _scalar(0.375), flags[0])
        found = _launch.grad_stats([_table(chip)], order, _scalar(0.375), flags[1]).cpu()
        norms = [torch.linalg.vector_norm(parts, order) for parts in (found, expected)]
        _require_close([flags[1], norms[0]], [flags[0], norms[1]])


def clip_factor(device: torch.device, order: float) -> None:
    parts, options = _random(300, torch.float32).abs(), (order, 0.5, _scalar(0.25), 1e-6)
    found = _launch.clip_factor(parts.to(device), *options)
    _require_close(found, _REFERENCE.clip_factor(parts, *options))


def adopt_weights(like: Table) -> None:
    host = {"param": _first_values("param", like.dtypes["param"])}
    host["weight"] = [x.to(like.dtypes["weight"]).clamp(max=1) for x in host["param"]]
    chip = _moved(host, like.device)
    _REFERENCE.adopt_weights([_table(host)])
    _launch.adopt_weights([_table(chip)])
    _require_close(_all(chip), _all(host))


def update(like: Table, rule: Rule, groups: Sequence[Any]) -> None:
    """The second step decodes what the first has encoded, and the third is skipped."""
    options = [groups[like.groups[0]]._replace(lr=0.01)]
    places = [formats.Place(width, 2**31 + length, 5) for length, width in _ROWS]
    places = places if like.places else []
    host = {role: _first_values(role, dtype) for role, dtype in like.dtypes.items()}
    if "weight" in host:
        edited_above = 1 if rule.writes_params else math.inf
        host["weight"] = [
            x.to(like.dtypes["weight"]).clamp(max=edited_above) for x in host["param"]
        ]
    for skip in (0, 0, 1):
        chip = _moved(host, like.device)
        _REFERENCE.update(rule, [_table(host, places)], options, _scalar(0.5), _scalar(skip))
        _launch.update(rule, [_table(chip, places)], options, _scalar(0.5), _scalar(skip))
        _require_close(_comparable(_moved(chip, torch.device("cpu"))), _comparable(host), _STRAYS)
        for step in host.get("step", ()):
            step.add_(1)


def logit_loss(
    device: torch.device, dtype: torch.dtype, smoothed: bool, capped: bool, with_gradient: bool
) -> None:
    logits, labels = _random(3 * 5001, dtype).view(3, -1) * 3, torch.tensor([5000, -100, 3])
    dloss = torch.tensor([500, 1, -2000], dtype=torch.float32) if with_gradient else None
    formula = 0.1 * smoothed, -100, 5.0 * capped, 0.01, 0.7
    chip, on_chip = logits.to(device), None if dloss is None else dloss.to(device)
    loss = _launch.logit_loss(chip, labels.to(device), on_chip, *formula)
    expected = layer_ops()["logit_loss"].reference(logits, labels, dloss, *formula)
    _require_close([loss, chip], [expected, logits])


def _first_values(role: str, dtype: torch.dtype) -> list[Tensor]:
    """A role's rows, with the moments as they are before the first update."""
    if role == "step":
        return [torch.ones((), dtype=dtype) for _ in _ROWS]
    if role == "remainder":
        return [(_random(length, torch.float32) * 20).to(dtype) for length, _ in _ROWS]
    if role in ("grad", "param"):
        return [_random(length, dtype, seed=len(role)) for length, _ in _ROWS]
    if formats.is_scales_role(role):
        return [torch.zeros(formats.count_groups(*row), dtype=dtype) for row in _ROWS]
    return [torch.zeros(length, dtype=dtype) for length, _ in _ROWS]


def _comparable(columns: Columns) -> list[Tensor]:
    """A role's rows end to end. A remainder's last bits differ, so it joins its weight."""
    joined = {role: torch.cat([x.reshape(-1) for x in rows]) for role, rows in columns.items()}
    if "remainder" in joined:
        joined["param"] = formats.join_weight(joined["param"], joined.pop("remainder"))
    return list(joined.values())


def _gradients(like: Table, is_finite: bool) -> Columns:
    columns = {
        role: [_random(length, dtype, seed=len(role)) for length, _ in _ROWS]
        for role, dtype in like.dtypes.items()
    }
    if not is_finite:
        columns["x"][0][-1] = math.inf
    return columns


def _require_close(found: Sequence[Tensor], expected: Sequence[Tensor], strays: float = 0) -> None:
    for actual, wanted in zip(found, expected):
        rtol = 1e-4 + torch.finfo(wanted.dtype).eps if wanted.is_floating_point() else 0
        actual, wanted = actual.cpu().double(), wanted.double()
        atol = 0.01 * rtol * float(wanted.nan_to_num(0, 0, 0).abs().mean())
        wrong = int((~actual.isclose(wanted, rtol, atol, equal_nan=True)).sum())
        if wrong > strays * wanted.numel():
            raise ArithmeticError(f"{wrong} of {wanted.numel()} values differ from `reference`'s")


def _table(columns: Mapping[str, list[Tensor]], places: Sequence[formats.Place] = ()) -> Table:
    wrapped = {role: Column.of(rows) for role, rows in columns.items()}
    (selection,) = select(wrapped, None, dict(enumerate(places)))
    return Table(selection, wrapped)


def _moved(columns: Columns, device: torch.device) -> Columns:
    return {role: [x.to(device) for x in rows] for role, rows in columns.items()}


def _all(columns: Columns) -> list[Tensor]:
    return [x for rows in columns.values() for x in rows]


def _random(length: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """It leaves the script's random numbers alone."""
    generator = torch.Generator("cpu").manual_seed(length + seed)
    return torch.randn(length, generator=generator, dtype=torch.float32).to(dtype)


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32)
