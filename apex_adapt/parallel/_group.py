"""Process groups."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

from ..combine._ranks import Group, has_group, require_group
from ..dispatch import collectives, device


def init_process_group(backend: str | None = None, **options: Any) -> torch.device:
    """Joins the other ranks, and makes this rank's device the current one. Returns that device.

    That is the card that the script has chosen already, or else the one of `LOCAL_RANK`. Without
    that variable, as under `mp.spawn` or SLURM, ranks take the cards in turn.

    `backend` defaults to the profile's collective library. `options`, such as `timeout`, go to
    `torch.distributed.init_process_group`. A group that exists already is kept.
    """
    if has_group():
        if options or backend not in (None, dist.get_backend()):
            raise RuntimeError(
                "a process group exists already, so these arguments cannot take effect. Pass "
                "none, or call torch.distributed.destroy_process_group() first."
            )
    elif "RANK" not in os.environ and not {"rank", "store", "init_method"} & set(options):
        raise RuntimeError(
            "RANK is not set, so this process was not started by a launcher. Run the script with "
            "`torchrun --nproc-per-node N`, or pass init_method, rank and world_size."
        )
    rank = dist.get_rank() if has_group() else options.get("rank", os.environ.get("RANK"))
    own = _select(device(), max(int(os.environ.get("LOCAL_RANK") or rank or 0), 0))
    if not has_group():
        dist.init_process_group(backend or collectives(), **options)
    return own


def _select(chosen: torch.device, local_rank: int) -> torch.device:
    if chosen.type == "cpu":
        return chosen
    driver = getattr(torch, chosen.type)
    if not chosen.index:  # The first card is also what a process has before it chooses one.
        chosen = torch.device(chosen.type, local_rank % driver.device_count())
    driver.set_device(chosen)
    return chosen


def create_syncbn_process_group(group_size: int) -> Group:
    """Splits the world into groups of `group_size` consecutive ranks, and returns this rank's.

    Every rank must call it. A size of 0 gives None, which stands for the whole world.
    """
    if group_size == 0:
        return None
    require_group("create_syncbn_process_group")
    world = dist.get_world_size()
    if group_size < 0 or world % group_size:
        raise ValueError(f"group_size must divide the world size, {world}; got {group_size}")
    starts = range(0, world, group_size)
    groups = [dist.new_group(list(range(start, start + group_size))) for start in starts]
    return groups[dist.get_rank() // group_size]
