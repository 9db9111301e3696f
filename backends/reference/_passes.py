"""What the passes of a rule need, in any backend that is made of torch ops."""

from __future__ import annotations

from typing import Any, Sequence, Tuple

import torch
from torch import Tensor

from apex_adapt.dispatch import Table
from apex_adapt.dispatch.rules import Rule

Key = Tuple[int, int]


def keys_of(table: Table) -> list[Key]:
    """Each row's group and step count. Rows that agree in both can be updated together."""
    steps = torch.stack(table.tensors("step")).tolist() if "step" in table else [0] * len(table)
    return list(zip(table.groups, steps))


def adopted(master: Tensor, weight: Tensor) -> Tensor:
    return torch.where(master.to(weight.dtype) == weight, master, weight)


def add_to_sums(sums: list[Tensor], order: float, terms: Sequence[list[Tensor]]) -> None:
    """Merges what `rule.terms` gave for some parts of rows into those rows' sums."""
    norms = torch.stack([torch.stack(torch._foreach_norm(x, order)) for x in terms], 1)
    if order == 2:
        torch._foreach_add_(sums, norms.square().unbind())
    else:
        torch._foreach_maximum_(sums, norms.unbind())


def scales(rule: Rule, table: Table, keys: Sequence[Key], groups: Sequence[Any]) -> list[Tensor]:
    """`advance`, for all the rows of a table."""
    rows_with: dict[Key, list[int]] = {}
    for row, key in enumerate(keys):
        rows_with.setdefault(key, []).append(row)
    columns = per_row_columns(rule, table)
    found: dict[int, Tensor] = {}
    for (group, step), rows in rows_with.items():
        found.update(zip(rows, advance(rule, columns, rows, step, groups[group]).unbind()))
    return [found[row] for row in range(len(table))]


def per_row_columns(rule: Rule, table: Table) -> list[list[Tensor]]:
    return [table.tensors(role) for role in ("sums", rule.scalar) if role]


def advance(
    rule: Rule, columns: Sequence[Sequence[Tensor]], rows: Sequence[int], step: int, options: Any
) -> Tensor:
    """Returns the `scale` of each of `rows`, which also becomes any scalar of the rule."""
    picked = [[column[row] for row in rows] for column in columns]
    scale = rule.scale(*map(torch.stack, picked), step, options)
    if rule.scalar:
        torch._foreach_copy_(picked[1], scale.unbind())
    return scale
