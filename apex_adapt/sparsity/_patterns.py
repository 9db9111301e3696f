"""The three patterns. Each picks, from blocks of magnitudes, the entries to keep."""

from __future__ import annotations

from itertools import combinations, product
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_BLOCKS_AT_ONCE = 1 << 16


def create_mask(tensor: Tensor, pattern: str = "m4n2_1d", density: float = 0.5) -> Tensor:
    """Ones where `tensor` is kept and zeros where it is pruned, in its shape and dtype.

    "m4n2_1d" keeps the two largest magnitudes of every four input channels, which are dimension 1,
    or 0 of a vector. "m4n2_2d_greedy" and "m4n2_2d_best" keep at most two in each row and each
    column of every 4x4 block of output and input channels, so that the transpose is sparse too: the
    first by descending magnitude, the second for the largest sum. `density` can only be 0.5.
    """
    check_pattern(pattern)
    if density != 0.5:
        raise ValueError(f"density is {density}, but two of four is always 0.5. Leave it out.")
    if tensor.dim() == 0 or not tensor.is_floating_point():
        raise ValueError(
            f"tensor must hold floats in at least one dimension; got {tensor.dtype} of shape "
            f"{tuple(tensor.shape)}"
        )
    if tensor.numel() == 0:
        return torch.ones_like(tensor)
    height, choose = _PATTERNS[pattern]
    # One matrix [out, in] for each position of a convolution's kernel.
    matrices = torch.atleast_2d(tensor.detach()).movedim((0, 1), (-2, -1))
    rows, columns = matrices.shape[-2:]
    magnitudes = matrices.abs().to(torch.promote_types(tensor.dtype, torch.float32))
    padded = F.pad(magnitudes, (0, -columns % 4, 0, -rows % height))
    blocks = padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, height)).transpose(-3, -2)
    parts = blocks.reshape(-1, height * 4).split(_BLOCKS_AT_ONCE)
    kept = torch.cat([choose(part) for part in parts])
    kept = kept.view(blocks.shape).transpose(-3, -2).reshape(padded.shape)[..., :rows, :columns]
    return torch.empty_like(tensor).copy_(kept.movedim((-2, -1), (0, 1)).reshape(tensor.shape))


def check_pattern(pattern: str) -> None:
    if pattern not in _PATTERNS:
        raise ValueError(f"the pattern is {pattern!r}; use one of {', '.join(_PATTERNS)}")


def _two_largest(blocks: Tensor) -> Tensor:
    """An entry is kept if it beats two others. The earlier one wins a tie, so padding loses."""
    entries = blocks.nan_to_num(torch.inf).unbind(1)
    wins = torch.zeros(4, len(blocks), dtype=torch.int8, device=blocks.device)
    for first, second in combinations(range(4), 2):
        first_wins = entries[first] >= entries[second]
        wins[first] += first_wins
        wins[second] += ~first_wins
    return (wins >= 2).T


def _greedy(blocks: Tensor) -> Tensor:
    kept = torch.zeros_like(blocks, dtype=torch.bool)
    in_row, in_column = torch.zeros(2, len(blocks), 4, dtype=torch.int32, device=blocks.device)
    for place in blocks.argsort(dim=1, descending=True, stable=True).split(1, dim=1):
        row, column = place // 4, place % 4
        fits = (in_row.gather(1, row) < 2) & (in_column.gather(1, column) < 2)
        kept.scatter_(1, place, fits)
        in_row.scatter_add_(1, row, fits.int())
        in_column.scatter_add_(1, column, fits.int())
    return kept


_ROWS = [row for row in product((0, 1), repeat=4) if sum(row) == 2]


def _best(blocks: Tensor) -> Tensor:
    """The best of the 90 blocks that have two ones in each row and in each column."""
    valid = [rows for rows in product(_ROWS, repeat=4) if set(map(sum, zip(*rows))) == {2}]
    candidates = blocks.new_tensor(valid).flatten(1)
    with torch.autocast(blocks.device.type, enabled=False):
        return candidates.bool()[(blocks @ candidates.T).argmax(1)]


# A pattern's name -> the height of its blocks, and its choice among a block's entries.
_PATTERNS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "m4n2_1d": (1, _two_largest),
    "m4n2_2d_greedy": (4, _greedy),
    "m4n2_2d_best": (4, _best),
}
