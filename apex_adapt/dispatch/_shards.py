"""DTensors, as FSDP2 makes them. Ops run on this rank's shards, and norms are joined after."""

from __future__ import annotations

import math
from typing import Any, Iterable, Sequence, Tuple

import torch
import torch.distributed as dist
from torch import Tensor

Spread = Tuple[Any, ...]
"""The process groups that a tensor is cut across; none for a whole one."""


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "to_local")


def any_distributed(tensors: Sequence[Tensor]) -> bool:
    return any(hasattr(kind, "to_local") for kind in set(map(type, tensors)))


def mesh_device(tensors: Iterable[Tensor]) -> torch.device | None:
    """The accelerator that DTensors compute on, even if their shards are offloaded from it."""
    for tensor in filter(is_distributed, tensors):
        kind = tensor.device_mesh.device_type  # type: ignore[attr-defined]
        if kind != "cpu":
            return torch.device(kind, getattr(torch, kind).current_device())
    return None


def local_shards(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def local_shard(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def is_cut_by_rows(tensor: Any) -> bool:
    """Whether each rank has one run of a DTensor's rows, as under FSDP2 alone."""
    return tensor.dim() > 1 and all(
        placed.is_replicate() or (type(placed).__name__ == "Shard" and placed.dim == 0)
        for placed in tensor.placements
    )


def first_index(tensor: Any) -> int:
    """The index in the whole tensor of this rank's first element. Shards are as `chunk` cuts."""
    if not is_distributed(tensor):
        return 0
    sizes, first = list(tensor.shape), 0
    for mesh_dim, placed in enumerate(tensor.placements):
        dim = getattr(placed, "dim", None)
        if dim is not None:
            chunk = math.ceil(sizes[dim] / tensor.device_mesh.size(mesh_dim))
            start = min(chunk * tensor.device_mesh.get_local_rank(mesh_dim), sizes[dim])
            sizes[dim] = min(chunk, sizes[dim] - start)
            first += start * math.prod(tensor.shape[dim + 1 :])
    return first


def spread_like(local: Tensor, like: Any, shape: Sequence[int]) -> Tensor:
    """`local` as this rank's shard of a tensor of `shape`, if `like` is a DTensor."""
    if not is_distributed(like):
        return local
    whole = torch.empty(shape, device="meta")  # uneven shards do not tell the whole's shape
    layout = dict(run_check=False, shape=whole.shape, stride=whole.stride())
    return type(like).from_local(local, like.device_mesh, like.placements, **layout)


def rows_by_spread(tensors: Sequence[Any]) -> dict[Spread, list[int]]:
    spreads: dict[object, Spread] = {None: ()}
    rows: dict[Spread, list[int]] = {}
    for row, tensor in enumerate(tensors):
        key = (id(tensor.device_mesh), tensor.placements) if is_distributed(tensor) else None
        if key not in spreads:
            cut = (dim for dim, placed in enumerate(tensor.placements) if not placed.is_replicate())
            spreads[key] = tuple(map(tensor.device_mesh.get_group, cut))
        rows.setdefault(spreads[key], []).append(row)
    return rows


def join_norms(parts: Tensor, order: float, groups: Iterable[Any]) -> Tensor:
    """Partial norms of the whole, the same on every rank, from those of this rank's shards."""
    for group in groups:
        own = _sendable(torch.linalg.vector_norm(parts, order).reshape(1), group)
        parts = own.new_empty(dist.get_world_size(group))
        dist.all_gather(list(parts.split(1)), own, group)
    return parts


def join_sums(sums: Tensor, spreads: Sequence[tuple[Spread, Tensor]]) -> None:
    """Adds up each row of `sums` over its spread. A spread comes with the indices of its rows."""
    for groups, rows in spreads:
        total = sums.index_select(0, rows.to(sums.device))
        for group in groups:
            total = _sendable(total, group)
            dist.all_reduce(total, group=group)
        sums.index_copy_(0, rows.to(sums.device), total.to(sums.device))


def _sendable(x: Tensor, group: Any) -> Tensor:
    """FSDP2 may keep the shards on the host, which NCCL and HCCL cannot send from."""
    if not x.is_cpu or "cpu:" in dist.get_backend_config(group):
        return x
    return x.to(dist.get_backend_config(group).partition(":")[0])
