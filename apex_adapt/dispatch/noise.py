"""The random bits of stochastic rounding, as `csrc_common/formats.h` draws them.

They are a hash of the seed, the parameter's index, the step count and the element's index in the
whole tensor. So every rank, thread count and backend draws alike, and there is no state to save.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Sequence

import torch
from torch import Tensor

from .formats import Place

_STRIDE, _FIRST_ROUND, _SECOND_ROUND = 0x9E3779B9, 0x21F0AAAD, 0x735A2D97
_WORD = 1 << 32


def stream(seed: int, index: int) -> int:
    """The stream of an optimizer's parameter number `index`."""
    return _mix(_mix(seed) + (index + 1) * _STRIDE)


def draw(parts: Sequence[tuple[Place, int, int]], step: int, device: torch.device) -> Tensor:
    """32 bits for each element of `parts`, which are (place of a row, start in it, length)."""
    keys, total = [], 0
    for place, start, length in parts:
        key = _mix(place.stream + _mix(step)) + (place.first + start - total) * _STRIDE
        keys.append(_signed(key))
        total += length
    positions = torch.arange(total, dtype=torch.int32, device=device)
    x = positions * _signed(_STRIDE)
    lengths = [length for _, _, length in parts]
    if x.is_cpu:
        torch._foreach_add_(x.split(lengths), keys)
    else:  # That op may take a launch for each part, and `repeat_interleave` syncs on a 910A.
        table = torch.tensor([keys, [*accumulate(lengths)]], dtype=torch.int32).to(device)
        part = torch.searchsorted(table[1], positions, out_int32=True, right=True)
        x += table[0].index_select(0, part)
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST_ROUND
    return x ^ ((x >> 15) & 0x1FFFF)


def for_weight(drawn: Tensor) -> Tensor:
    return drawn & 0xFFFF


def for_slot(drawn: Tensor, slot: int) -> Tensor:
    """The weight and each slot round by 16 bits of the draw, which lead with different bits."""
    return (drawn >> 8 * (slot + 1) % 20) & 0xFFFF


def _mix(x: int) -> int:
    x %= _WORD
    x = (x ^ x >> 16) * _FIRST_ROUND % _WORD
    x = (x ^ x >> 15) * _SECOND_ROUND % _WORD
    return x ^ x >> 15


def _signed(x: int) -> int:
    return (x + _WORD // 2) % _WORD - _WORD // 2
