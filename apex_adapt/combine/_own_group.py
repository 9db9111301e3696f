"""A process group of our own beside each of the script's, for what is sent during backward.

Collectives pair up by their order in a group. A rank that leaves a parameter unused sends its
bucket later than the others do, so no other code may have a collective in that group, and those
who share it take turns.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .. import _torch
from ._ranks import Group, talking

_PREFIX = "apex_adapt_"


@dataclass
class _Order:
    """The senders of one group, by their keys. Rounds are collectives, so the ranks agree on it."""

    claimant: object = None
    latest: object = None
    successors: dict[object, object] = field(default_factory=dict)


_orders: WeakKeyDictionary[Any, _Order] = WeakKeyDictionary()


class Turn:
    """One sender's place among those that average over `source`.

    A pass may reach several senders, and reentrant checkpointing hides which. So only one, agreed
    on beforehand, may send while backward runs, and it ends its round before the others begin.
    That is the sender of the open block, or else the one that came next the last time.
    """

    def __init__(self, source: Group) -> None:
        self.source, self._key = source, object()

    @property
    def is_mine(self) -> bool:
        order = self._order
        return self._key is (order.claimant or order.successors.get(order.latest, order.latest))

    def group(self, part: Group = None) -> Group:
        """Where to send to all of `source`, or to `part` of it."""
        whole = self.source or dist.group.WORLD
        if self._order.claimant not in (None, self._key):
            return part or whole  # In ours, each rank may be at another of the block's buckets.
        return own_group(part or whole, whole)

    def claim(self) -> None:
        """Takes the turn for a block, unless an enclosing block has it."""
        self._order.claimant = self._order.claimant or self._key

    def release(self) -> None:
        if self._order.claimant is self._key:
            self._order.claimant = None

    def end_round(self) -> None:
        order = self._order
        order.successors[order.latest] = self._key
        order.latest = self._key

    @property
    def _order(self) -> _Order:
        whole = self.source or dist.group.WORLD
        return _orders.get(whole) or _orders.setdefault(whole, _Order())


def own_group(source: Group, whole: Group = None) -> Group:
    """A group with the ranks, backend and timeout of `source`. Only they make the first call.

    As a part of a larger `whole`, `source` has another, since its senders take turns in that.
    torch alone holds the group, so that it ends with the world. Ask again for each use.
    """
    source = source or dist.group.WORLD
    if dist.get_world_size(source) == 1 or not can_overlap(source):
        return source
    names = _torch.process_groups().pg_names
    ranks = dist.get_process_group_ranks(source)
    described = f"{names[source]} {ranks} {names[whole or source]}"
    name = _PREFIX + hashlib.sha256(described.encode()).hexdigest()[:32]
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
