"""Cuts a table into batches for `_foreach` ops, so that their temporaries stay small."""

from __future__ import annotations

from typing import Any, Dict, Iterator, List, Mapping, Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import Table
from apex_adapt.dispatch._runtime import runtime
from apex_adapt.dispatch.rules import PER_ROW_ROLES

Batch = Dict[str, List[Tensor]]

# A CPU is fastest while a batch stays in its cache; an accelerator wants few launches.
_CPU_BATCH, _ACCELERATOR_BATCH = 1 << 18, 1 << 24


def batches(
    table: Table,
    keys: Sequence[Any] | None = None,
    per_row: Mapping[str, Sequence[Tensor]] | None = None,
    split: bool = True,
) -> Iterator[tuple[Any, Batch]]:
    """Yields (key, tensors by role) for rows with equal keys. Empty tensors are left out.

    With `split`, a long row comes in pieces, never two in one batch. Each has the row's `sums`, and
    its entries of `per_row`.
    """
    limit = _CPU_BATCH if table.device.type == "cpu" else _ACCELERATOR_BATCH
    roles = [role for role in table.dtypes if role not in PER_ROW_ROLES]
    whole = {**(per_row or {}), **({"sums": table.tensors("sums")} if "sums" in table else {})}
    open_batches: dict[Any, tuple[int, list[Sequence[Tensor]]]] = {}

    def close(key: Any) -> tuple[Any, Batch]:
        return key, dict(zip([*roles, *whole], map(list, zip(*open_batches.pop(key)[1]))))

    for index, row in enumerate(zip(*map(table.tensors, roles))):
        key = None if keys is None else keys[index]
        for piece in _pieces(row, table.dense and split, limit):
            size, pieces = open_batches.get(key, (0, []))
            pieces.append([*piece, *(column[index] for column in whole.values())])
            open_batches[key] = size + piece[0].numel(), pieces
            if open_batches[key][0] >= limit:
                yield close(key)
    yield from map(close, list(open_batches))


def _pieces(row: Sequence[Tensor], split: bool, limit: int) -> Iterator[Sequence[Tensor]]:
    row = [values(tensor) for tensor in row]
    length = row[0].numel()
    if split and length > limit:
        yield from zip(*(tensor.as_strided((length,), (1,)).split(limit) for tensor in row))
    elif length:
        yield row


def values(tensor: Tensor) -> Tensor:
    """The elements of `tensor`. Those of a sparse one can be written only if it is coalesced."""
    return tensor.coalesce()._values() if tensor.is_sparse else tensor


def widen(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors themselves, or fp32 copies of narrower ones."""
    return [x.float() if x.element_size() < 4 else x for x in tensors]


def store(targets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    moving = [pair for pair in zip(targets, results) if pair[0] is not pair[1]]
    if moving and are_plain([target for target, _ in moving]):
        torch._foreach_copy_([target for target, _ in moving], [result for _, result in moving])
        return
    for target, result in moving:
        target.copy_(result)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether none has a private format of its device, which `_foreach` ops refuse."""
    return tensors[0].is_cpu or all(
        map(runtime().on(tensors[0].device).backend.can_combine, tensors)
    )
