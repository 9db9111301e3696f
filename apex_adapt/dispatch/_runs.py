"""Finds runs of tensors that lie side by side in a flat buffer.

Addresses alone cannot tell padding from somebody else's data, so a buffer declares its slots.
"""

from __future__ import annotations

from itertools import groupby
from typing import Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

# For each flat buffer: (offset, elements) of a slot -> the offset of the next slot.
_next_slot: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, int], int]]
_next_slot = WeakKeyDictionary()
_declared = 0


def declare_slots(flat: Tensor, offsets: Sequence[int], lengths: Sequence[int]) -> None:
    """Says that `flat` holds tensors at these places and nothing but padding between them."""
    global _declared
    _next_slot[flat.untyped_storage()] = dict(zip(zip(offsets, lengths), offsets[1:]))
    _declared += 1


def is_flat_buffer(storage: torch.UntypedStorage) -> bool:
    return storage in _next_slot


class Runs:
    """The runs of some columns. Finding them is slow, so it is redone only when a tensor moves."""

    def __init__(self) -> None:
        self._found_for: object = None
        self._chains: list[list[int]] = []

    def merge(
        self, columns: Mapping[str, Sequence[Tensor]], places: object, keys: Sequence[object]
    ) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """`places` must differ from the last call's if a tensor has another address or size."""
        # Once a buffer has come or gone, the same addresses may have other neighbours.
        situation = places, _declared, len(_next_slot)
        if situation != self._found_for:
            self._found_for, self._chains = situation, _chains(list(columns.values()))
        for chain in self._chains:
            for _, group in groupby(chain, keys.__getitem__):
                rows = list(group)
                yield rows, {role: _span(x[rows[0]], x[rows[-1]]) for role, x in columns.items()}


def _chains(columns: Sequence[Sequence[Tensor]]) -> list[list[int]]:
    """Rows that are neighbours in every column, in the buffer's order, which need not be theirs."""
    places = [(id(x.untyped_storage()), x.storage_offset()) for x in columns[0]]
    chains: list[list[int]] = []
    for row in sorted(range(len(places)), key=places.__getitem__):
        gaps = {_distance(column[chains[-1][-1]], column[row]) for column in columns if chains}
        if len(gaps) == 1 and None not in gaps:
            chains[-1].append(row)
        else:
            chains.append([row])
    return sorted(chains)  # the order of a sum must not depend on addresses


def _distance(left: Tensor, right: Tensor) -> int | None:
    """How many elements after `left` `right` starts, if it is in the very next slot."""
    storage, start = left.untyped_storage(), int(left.storage_offset())
    following = _next_slot.get(storage, {}).get((start, left.numel()))
    if following != right.storage_offset() or right.untyped_storage() is not storage:
        return None
    return int(right.storage_offset()) - start


def _span(first: Tensor, last: Tensor) -> Tensor:
    if first is last:
        return first
    length = last.storage_offset() + last.numel() - first.storage_offset()
    return first.detach().as_strided((length,), (1,))
