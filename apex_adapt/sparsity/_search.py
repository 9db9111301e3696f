"""Finds an order of a matrix's columns in which 2:4 pruning loses less.

The search is deterministic, so every rank finds the same order for the same weights.
"""

from __future__ import annotations

from itertools import combinations

import torch
from torch import Tensor

_MOST_ROUNDS = 32
_BUDGET = 1 << 24  # rounds times weights, which bounds a large layer's search to seconds
_WEIGHTS_AT_ONCE = 1 << 15

# The 35 ways to split 8 columns into two groups of 4. The first is the way that they are.
_SPLITS = [
    [0, *mates, *(column for column in range(1, 8) if column not in mates)]
    for mates in combinations(range(1, 8), 3)
]


def best_order(magnitudes: Tensor) -> Tensor:
    """For [rows, columns] on the host, with whole groups of 4. It is never worse than no change."""
    columns = magnitudes.T.contiguous()
    unchanged = torch.arange(len(columns)).view(-1, 4)
    # Dealing the columns out by size gives each group two strong ones and two weak ones.
    dealt = columns.sum(1).argsort(stable=True).view(4, -1).T.contiguous()
    groups = min(unchanged, dealt, key=lambda groups: float(_lost(columns, groups).sum()))

    generator = torch.Generator().manual_seed(0)
    for _ in range(min(_MOST_ROUNDS, _BUDGET // columns.numel()) if len(groups) > 1 else 0):
        shuffled = torch.randperm(len(groups), generator=generator, device="cpu")
        pairs = shuffled[: len(groups) // 2 * 2].view(-1, 2)
        for some in pairs.split(max(1, _WEIGHTS_AT_ONCE // (8 * len(magnitudes)))):
            groups[some] = _best_splits(columns, groups[some].flatten(1))
    return groups.flatten()


def _best_splits(columns: Tensor, eights: Tensor) -> Tensor:
    """Regroups each row of `eights`, 8 columns' indices, into the two groups that lose least."""
    candidates = eights[:, _SPLITS].unflatten(2, (2, 4))
    best = _lost(columns, candidates).sum(2).argmin(1)
    return candidates[torch.arange(len(eights)), best]


def _lost(columns: Tensor, groups: Tensor) -> Tensor:
    """The magnitude that pruning takes from each group of 4 columns: each row's two smallest."""
    a, b, c, d = (
        columns.index_select(0, member.flatten()).unflatten(0, member.shape)
        for member in groups.unbind(-1)
    )
    one_of_each = torch.minimum(a, b) + torch.minimum(c, d)
    return torch.minimum(one_of_each, torch.minimum(a + b, c + d)).sum(-1)
