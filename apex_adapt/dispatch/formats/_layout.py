"""Which elements share a scale, and how a long row is cut between such groups."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import torch
from torch import Tensor

GROUP = 256
"""The most elements that share a scale."""

_SCALES = "scales of "


def scales_role(slot: str) -> str:
    """The role, in a table, of the scales of a slot's groups."""
    return _SCALES + slot


def is_scales_role(role: str) -> bool:
    return role.startswith(_SCALES)


class Place(NamedTuple):
    """Where a row with narrow state lies in its whole tensor. Each field has 32 bits."""

    width: int  # groups start afresh after this many elements; the last stretch may be short
    stream: int  # of random bits
    first: int  # the index of the row's first element


class Span(NamedTuple):
    """Some elements that are whole lines of `width`, and the scales of their groups."""

    elements: slice
    groups: slice
    width: int


def spans(length: int, width: int, limit: int) -> Iterator[Span]:
    """Cuts a row at the edges of its groups, into spans of at most `limit`, a multiple of GROUP."""

    def extents() -> Iterator[tuple[int, int]]:
        if width != GROUP and width <= limit:
            most = limit // width * width
            yield from ((min(most, length - at), width) for at in range(0, length, most))
            return
        line = length if width == GROUP else width
        tail = line % GROUP
        for _ in range(length // max(line, 1)):
            yield from (
                (min(limit, line - tail - at), GROUP) for at in range(0, line - tail, limit)
            )
            if tail:
                yield tail, tail

    start = group = 0
    for size, own_width in extents():
        groups = count_groups(size, own_width)
        yield Span(slice(start, start + size), slice(group, group + groups), own_width)
        start, group = start + size, group + groups


def count_groups(length: int, width: int) -> int:
    """How many groups start in the first `length` elements."""
    return length // width * math.ceil(width / GROUP) + math.ceil(length % width / GROUP)


def scales_shape(param: Tensor) -> tuple[int, ...]:
    """Groups follow the elements in memory. A third dimension says that this is channels-last."""
    lines = param.shape[:1] if param.dim() > 1 else ()
    groups = math.ceil(math.prod(param.shape[len(lines) :]) / GROUP)
    return (*lines, groups, 1) if is_channels_last(param) else (*lines, groups)


def is_channels_last(param: Tensor) -> bool:
    layouts = torch.channels_last, torch.channels_last_3d
    return not param.is_contiguous() and any(param.is_contiguous(memory_format=x) for x in layouts)


def in_group_order(tensor: Tensor, scales: Tensor | None) -> Tensor:
    """A view of `tensor` whose indices run in the order that the groups of `scales` follow."""
    return tensor.movedim(1, -1) if scales is not None and scales.dim() == 3 else tensor


def in_own_order(tensor: Tensor, scales: Tensor | None) -> Tensor:
    """The reverse of `in_group_order`."""
    return tensor.movedim(-1, 1) if scales is not None and scales.dim() == 3 else tensor
