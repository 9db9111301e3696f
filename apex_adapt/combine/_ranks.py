"""Collectives over many tensors at once, and the checks that keep ranks in step."""

from __future__ import annotations

import hashlib
from contextlib import contextmanager
from itertools import compress, zip_longest
from typing import Any, Callable, Iterable, Iterator, Optional, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..dispatch._runtime import home_device, runtime
from ..dispatch._walk import attributes
from ._flat import can_combine, packed_strides

Group = Optional[Any]  # a process group, or None for the default one

_FLAT_LIMIT = 1 << 25  # elements in one temporary buffer


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def require_group(user: str) -> None:
    if not has_group():
        raise RuntimeError(
            f"{user} needs a process group. Call apex_adapt.parallel.init_process_group() first, "
            "and start the script with torchrun."
        )


@contextmanager
def talking(about: str) -> Iterator[None]:
    """Adds the likely cause to the error of a collective."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or "out of memory" in str(error):
            raise
        raise RuntimeError(
            f"rank {dist.get_rank()} could not exchange {about} with the other ranks. One of them "
            f"has probably died, or is not at the same step: see its log. The cause: {error}"
        ) from error


def require_same(tensors: Sequence[Tensor], what: str, group: Group = None) -> None:
    """Raises on every rank unless all have tensors of the same shapes, dtypes and layouts."""
    mine = list(map(_describe, tensors))
    digest = hashlib.sha256(repr(mine).encode()).digest()
    code = torch.tensor(list(digest), dtype=torch.int32, device=home_device(tensors))
    codes = [torch.empty_like(code) for _ in range(dist.get_world_size(group))]
    with talking(f"the shapes of {what}"):
        dist.all_gather(codes, code, group)
        if all(other == list(digest) for other in torch.stack(codes).tolist()):
            return
        everyone: list[Any] = [None] * len(codes)
        dist.all_gather_object(everyone, mine, group)
    rank = next(rank for rank, theirs in enumerate(everyone) if theirs != everyone[0])
    pairs = enumerate(zip_longest(everyone[0], everyone[rank], fillvalue="missing"))
    index, (first, other) = next(pair for pair in pairs if pair[1][0] != pair[1][1])
    raise RuntimeError(
        f"the ranks have different models: of {what}, number {index} is {first} on rank 0 and "
        f"{other} on rank {rank}. Build the same model on every rank."
    )


def _describe(tensor: Tensor) -> str:
    order = "" if tensor.is_contiguous() else f" with strides {packed_strides(tensor)}"
    return f"{'' if tensor.requires_grad else 'frozen '}{tensor.dtype} {tuple(tensor.shape)}{order}"


def into_buckets(
    tensors: Sequence[Tensor], rows: Iterable[int], is_full: Callable[[int, int], bool]
) -> list[list[int]]:
    """Cuts `rows` into lists of one device and dtype, in the order of their last rows.

    `is_full` is given a list's number of elements and its latest row.
    """
    place = {row: index for index, row in enumerate(rows)}
    buckets: list[list[int]] = []
    filling: dict[object, tuple[int, list[int]]] = {}
    for row in place:
        kind = tensors[row].device, tensors[row].dtype
        size, bucket = filling.pop(kind, (0, []))
        if not bucket:
            buckets.append(bucket)
        bucket.append(row)
        size += tensors[row].numel()
        if not is_full(size, row):
            filling[kind] = size, bucket
    return sorted(buckets, key=lambda bucket: place[bucket[-1]])


@torch.no_grad()
def call_flat(tensors: Sequence[Tensor], call: Callable[[Tensor], object]) -> None:
    """Runs an in-place `call` on a few joined copies of `tensors`, and writes the results back."""
    for rows in into_buckets(tensors, range(len(tensors)), lambda size, _: size >= _FLAT_LIMIT):
        members = [tensors[row] for row in rows]
        flat = torch.cat([tensor.reshape(-1) for tensor in members])
        call(flat)
        parts = flat.split([tensor.numel() for tensor in members])
        results = [part.view_as(x) for part, x in zip(parts, members)]
        if all(map(can_combine, members)):
            torch._foreach_copy_(members, results)
        else:  # `_foreach` ops refuse a private format.
            for member, result in zip(members, results):
                member.copy_(result)


def broadcast(tensors: Sequence[Tensor], group: Group = None, rank: int = 0) -> None:
    """Gives every rank the values of one of the group."""
    source = rank if group is None else dist.get_global_rank(group, rank)
    with talking("the weights"):
        call_flat([x.data for x in tensors], lambda flat: _broadcast(flat, source, group))


def _broadcast(flat: Tensor, source: int, group: Group) -> None:
    """No collective library takes int16."""
    dist.broadcast(flat.view(torch.uint8) if flat.dtype is torch.int16 else flat, source, group)


def share_of(ranks: int, weights: Sequence[Tensor]) -> Tensor:
    """1 / ranks, where the op that scales these weights' gradients wants it."""
    device = runtime().scalar_device("scale", home_device(weights))
    return torch.full((), 1 / ranks, dtype=torch.float32, device=device)


class UsedParameters:
    """Finds the parameters that have a gradient on any rank.

    A rank that has them all knows the answer, so the usual step does not wait for the device.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self._all = torch.ones(count, dtype=torch.int32, device=device)

    def __call__(self, present: list[bool], group: Group = None) -> list[bool]:
        complete = all(present)
        flags = self._all.clone() if complete else self._all.new_tensor(present)
        with talking("gradients"):
            dist.all_reduce(flags, group=group)
        return present if complete else [count > 0 for count in flags.tolist()]


def average_grads(weights: Sequence[Tensor], group: Group = None) -> None:
    """Averages the gradients that any rank has. One that only the others have is zero here."""
    if not weights:
        return
    present = [weight.grad is not None for weight in weights]
    used, grads = UsedParameters(len(weights), home_device(weights))(present, group), []
    for weight in compress(weights, used):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        grads.append(weight.grad)
    require_dense(grads)
    with talking("gradients"):
        ranks = dist.get_world_size(group)
        call_flat(grads, lambda flat: dist.all_reduce(flat.div_(ranks), group=group))


def require_dense(grads: list[Tensor]) -> None:
    if any(attributes(grads, "is_sparse")):
        raise RuntimeError(
            "combine_ddp=True, Reducer and the sharded optimizers cannot average a sparse "
            "gradient. Use a dense one, as by sparse=False. Over gloo alone, "
            "DistributedDataParallel can average it."
        )
