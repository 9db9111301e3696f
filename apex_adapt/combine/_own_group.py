"""A process group of our own beside each of the script's, for what is sent during backward.

Collectives pair up by their order in a group. A rank that leaves a parameter unused sends its
bucket later than the others do, so no other code may have a collective in that group.
"""

from __future__ import annotations

import hashlib
from typing import Any

import torch.distributed as dist

from .. import _torch
from ._ranks import Group, talking

_PREFIX = "apex_adapt_"


def own_group(source: Group) -> Group:
    """A group with the ranks, backend and timeout of `source`. Only they make the first call.

    torch alone holds the group, so that it ends with the world. Ask again for each use.
    """
    source = source or dist.group.WORLD
    if dist.get_world_size(source) == 1 or not can_overlap(source):
        return source
    names = _torch.process_groups().pg_names
    ranks = dist.get_process_group_ranks(source)
    name = _PREFIX + hashlib.sha256(f"{names[source]} {ranks}".encode()).hexdigest()[:32]
    for group, its_name in names.items():
        if its_name == name:
            return group
    with talking("the addresses of a process group"):
        return _make(source, ranks, name)


def can_overlap(source: Group) -> bool:
    """MPI cannot make a group without the whole world, so there we have none of our own."""
    return dist.get_backend(source) != "mpi"


def count_other_collectives(source: Group) -> int:
    """How many collectives other code has started so far with any of our peers in `source`."""
    peers = set(dist.get_process_group_ranks(source or dist.group.WORLD)) - {dist.get_rank()}
    world = _torch.process_groups()
    return sum(
        _sequence_number(backend)
        for group, name in world.pg_names.items()
        if not name.startswith(_PREFIX) and not peers.isdisjoint(world.pg_group_ranks[group])
        for backend in _backends(group)
    )


def _make(source: Any, ranks: list[int], name: str) -> Group:
    """`new_group` would need every rank of the world, or members with equally many groups."""
    default: Any = dist.group.WORLD
    world = _torch.process_groups()
    backend, store = world.pg_map[source]
    options = [getattr(each, "options", None) for each in _backends(source)]
    timeout = max((x._timeout for x in options if x), default=dist.default_pg_timeout)
    # With a bound device torch would split the world's communicator, which takes every rank too.
    bound, default.bound_device_id = default.bound_device_id, None
    try:
        group, _ = _torch.new_process_group(
            len(ranks), source.rank(), ranks, backend, store, name, timeout=timeout
        )
    finally:
        default.bound_device_id = bound
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def _backends(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def _sequence_number(backend: Any) -> int:
    try:
        return int(backend._get_sequence_number_for_group())
    except RuntimeError:  # This backend keeps no count.
        return 0
