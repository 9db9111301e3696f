"""The batches of a rule that needs whole tensors."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex_adapt.dispatch import Table
from apex_adapt.dispatch.rules import Rule

from ._batches import Batch, are_plain, store
from ._passes import adopted

# A CPU is fastest while a batch stays in its cache; an accelerator wants few launches.
_CPU_BATCH, _ACCELERATOR_BATCH = 1 << 19, 1 << 24
_MOST_SHARERS = 8


def rows_by_shape(table: Table, keys: Sequence[Any]) -> Iterator[tuple[Any, list[int]]]:
    """Yields (key, rows) for a bounded number of parameters of one key and one shape.

    A rule may call collectives, so the batches depend on nothing that differs between ranks. They
    also have a tensor for each of the first ranks, among which a rule may share its work out.
    """
    alike: dict[tuple[Any, ...], list[int]] = {}
    for row, param in enumerate(table.wholes("param")):
        if param.numel():
            spread = getattr(param, "device_mesh", None), getattr(param, "placements", None)
            alike.setdefault((keys[row], param.shape, spread), []).append(row)
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    limit = _CPU_BATCH if table.device.type == "cpu" else _ACCELERATOR_BATCH
    sharers = min(ranks, _MOST_SHARERS)
    for (key, shape, _), rows in alike.items():
        size = sharers * max(limit // (sharers * shape.numel()), 1)
        for start in range(0, len(rows), size):
            yield key, rows[start : start + size]


def batches(table: Table, keys: Sequence[Any]) -> Iterator[tuple[Any, Batch]]:
    """Like `_batches.batches`. Under "like", a batch has the parameters that it is shards of."""
    columns = {role: table.tensors(role) for role in table.dtypes if role != "step"}
    columns["like"] = table.wholes("param")
    for key, rows in rows_by_shape(table, keys):
        yield key, {role: [column[row] for row in rows] for role, column in columns.items()}


def update_as_stacks(
    rule: Rule, batch: Batch, step: int, options: Any, factor: Tensor | None
) -> None:
    """Widens, unscales and rounds a batch in launches whose number is not that of its tensors."""
    params, grads = (_stack(batch[role]) for role in ("param", "grad"))
    if "weight" in batch:
        params = adopted(params, _stack(batch["weight"]))
    wide = torch.promote_types(params.dtype, torch.float32)
    params, grads = params.to(wide), grads.to(wide)
    if factor is not None:
        grads *= factor.item() if factor.is_cpu else factor
    private = [slot for slot in rule.slots if slot in batch and not are_plain(batch[slot])]
    copies = {slot: list(_stack(batch[slot]).unbind()) for slot in private}
    apply(rule, list(params.unbind()), list(grads.unbind()), {**batch, **copies}, step, options)
    for slot in private:
        store(batch[slot], copies[slot])
    for targets in (batch[role] for role in ("param", "weight") if role in batch):
        store(targets, params.to(targets[0].dtype).unbind())


def _stack(tensors: list[Tensor]) -> Tensor:
    """`torch.stack`, whose result never has a private format."""
    if are_plain(tensors):
        return torch.stack(tensors)
    like = tensors[0]
    stack = torch.empty(len(tensors) * like.numel(), dtype=like.dtype, device=like.device)
    stack = stack.view(len(tensors), *like.shape)
    for row, tensor in zip(stack, tensors):
        row.copy_(tensor)
    return stack


def apply(
    rule: Rule, params: list[Tensor], grads: list[Tensor], batch: Batch, step: int, options: Any
) -> None:
    """Calls the rule, with each shard dressed as the DTensor that it is part of."""
    like: Any = batch["like"][0]

    def whole(shards: list[Tensor]) -> list[Tensor]:
        if not hasattr(like, "device_mesh"):
            return shards
        layout = dict(run_check=False, shape=like.shape, stride=like.stride())
        return [
            type(like).from_local(x, like.device_mesh, like.placements, **layout) for x in shards
        ]

    state = {slot: whole(batch[slot]) for slot in rule.slots if slot in batch}
    rule.update(whole(params), whole(grads), state, step, options)
