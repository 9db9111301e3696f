"""Makes an id outside of the vocabulary an error on every rank, so that none is left waiting."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...dispatch import device
from .parallel_state import TENSOR, Axis, take_largest

_postponed: list[Tensor] | None = None


def check_ids(ids: Tensor, vocabulary: int) -> None:
    """Raises on all tensor ranks if one has a stray id, unless the check is postponed."""
    strays = F.pad(ids.where((ids < 0) | (ids >= vocabulary), 0).flatten().float(), (0, 1))
    extremes = torch.stack([-strays.min(), strays.max()])  # Both are 0 if there is none.
    if _postponed is None:
        _raise_together(extremes, [TENSOR])
    else:
        _postponed.append(extremes)


@contextmanager
def postponed(axes: Sequence[Axis]) -> Iterator[None]:
    """Checks once, at the end, and over `axes`. Until then, every rank goes on with its work."""
    global _postponed
    outer, found = _postponed, [torch.zeros(2, device=device())]
    _postponed = found
    try:
        yield
    finally:
        _postponed = outer
    _raise_together(torch.stack(found).amax(0), axes)


def _raise_together(extremes: Tensor, axes: Sequence[Axis]) -> None:
    take_largest(extremes, axes, "the range of the token ids")
    if extremes.any():
        below, above = map(int, extremes.tolist())
        raise IndexError(
            f"a token id or a target is {above or -below}, on this rank or another, which is "
            "outside of the vocabulary. To ignore a target, give it any valid id and mask its loss."
        )
