"""A model whose ranks each hold a part of it in plain tensors, as `apex.transformer` builds one.

While one is declared, an overflow on any of its ranks skips the step on all, and a norm of the
gradients is the whole model's.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from ._column import ABSENT, Column
from ._runtime import home_device
from ._shards import join_norms


class SplitModel(NamedTuple):
    ranks: Any  # the process group that holds one copy of the model
    shards: Any  # the one across which a weight can be cut, or None
    counts: Callable[[Tensor], bool]  # false on all but one of the ranks that hold the same values
    is_cut: Callable[[Tensor], bool]


_declared: SplitModel | None = None


def declare(model: SplitModel | None) -> None:
    global _declared
    _declared = model


def flag_groups() -> list[Any]:
    """The groups to share every overflow flag over."""
    return [] if _declared is None else [_declared.ranks]


def counted(grads: Column, weights: Sequence[Tensor]) -> Column:
    """The gradients that this rank adds to a norm. It is `grads` itself if nothing is declared."""
    if _declared is None:
        return grads
    counts = map(_declared.counts, weights)
    return Column.of(grad if is_own else ABSENT for grad, is_own in zip(grads.tensors, counts))


def join(parts: Tensor | None, order: float, weights: Sequence[Tensor]) -> Tensor | None:
    """Turns the partial norms of `counted` gradients into the whole model's. It is a collective."""
    if _declared is None:
        return parts
    if parts is None:
        parts = torch.zeros(1, dtype=torch.float32, device=home_device(weights))
    return join_norms(parts, order, [_declared.ranks])


def cut_rows(weights: Sequence[Tensor]) -> dict[tuple[Any, ...], list[int]]:
    """The rows of the weights that are cut, by their group, as `rows_by_spread` gives DTensors."""
    if _declared is None or _declared.shards is None:
        return {}
    rows = [row for row, weight in enumerate(weights) if _declared.is_cut(weight)]
    return {(_declared.shards,): rows} if rows else {}
