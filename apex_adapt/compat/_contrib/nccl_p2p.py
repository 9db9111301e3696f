"""`nccl_p2p_cuda`: halo exchange among ranks that have numbers of their own."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch import Tensor

from ...combine._ranks import require_group
from ...parallel._halo import swap_with_neighbours
from .devices import driver

__all__ = [
    "add_delay",
    "get_unique_nccl_id",
    "init_nccl_comm",
    "left_right_halo_exchange",
    "left_right_halo_exchange_inplace",
]

_ID_BYTES = 128

_communicators: list[list[int]] = []
"""For each handle, the members' global ranks."""


def get_unique_nccl_id(n: int) -> Tensor:
    random = list(os.urandom(n * _ID_BYTES))
    return torch.tensor(random, dtype=torch.uint8, device="cpu").view(n, _ID_BYTES)


def init_nccl_comm(unique_nccl_id: Tensor, my_rank: int, num_ranks: int) -> int:
    """Waits for the `num_ranks` processes that pass the same id. Others need not call it."""
    require_group("init_nccl_comm")
    if not 0 <= my_rank < num_ranks <= dist.get_world_size():
        raise ValueError(
            f"there is no rank {my_rank} of {num_ranks} in a world of {dist.get_world_size()}"
        )
    name = bytes(unique_nccl_id.flatten().tolist()).hex()
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{my_rank}", str(dist.get_rank()))
    _communicators.append([int(store.get(f"{name}/{rank}")) for rank in range(num_ranks)])
    return len(_communicators) - 1


def left_right_halo_exchange(
    handle: int, left_rank: int, right_rank: int, left_out: Tensor, right_out: Tensor
) -> list[Tensor]:
    """What the two neighbours sent. A negative rank is no neighbour, and gives zeros."""
    members = _communicators[handle]
    if left_out.shape != right_out.shape or max(left_rank, right_rank) >= len(members):
        raise ValueError(
            f"the halos must have one shape, and the neighbours be among {len(members)} ranks; got "
            f"{tuple(left_out.shape)} for {left_rank} and {tuple(right_out.shape)} for {right_rank}"
        )
    left, right = (members[rank] if rank >= 0 else -1 for rank in (left_rank, right_rank))
    return list(swap_with_neighbours(left, right, left_out.detach(), right_out.detach()))


@torch.no_grad()
def left_right_halo_exchange_inplace(
    handle: int,
    left_rank: int,
    right_rank: int,
    left_out: Tensor,
    right_out: Tensor,
    left_in: Tensor,
    right_in: Tensor,
) -> None:
    received = left_right_halo_exchange(handle, left_rank, right_rank, left_out, right_out)
    left_in.copy_(received[0])
    right_in.copy_(received[1])


def add_delay(delay: int) -> None:
    """Keeps the stream busy for that many cycles, on a device that can."""
    if sleep := getattr(driver(), "_sleep", None):
        sleep(delay)
