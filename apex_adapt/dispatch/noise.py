"""The random bits of stochastic rounding, as `csrc_common/formats.h` draws them.

They are a hash of the seed, the parameter's index, the step count and the element's index in the
whole tensor. So every rank, thread count and backend draws alike, and there is no state to save.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .formats import GROUP, Place
from .formats._bits import field, shifted_right, signed

_STRIDE, _FIRST_ROUND, _SECOND_ROUND = 0x9E3779B9, 0x21F0AAAD, 0x735A2D97
_WORD = 1 << 32


def stream(seed: int, index: int) -> int:
    """The stream of an optimizer's parameter number `index`."""
    return _mix(_mix(seed) + (index + 1) * _STRIDE)


def draw(parts: Sequence[tuple[Place, int, int]], step: int, device: torch.device) -> Tensor:
    """32 bits for each element of `parts`, which are (place of a row, start in it, length)."""
    # Each part is padded to whole blocks, so that one broadcast gives every element its counter.
    keys, counts, extents, total = [], [], [], 0
    for place, start, length in parts:
        key = _mix(place.stream + _mix(step)) + (place.first + start - total) * _STRIDE
        keys.append(signed(key))
        counts.append(-(-length // GROUP))
        extents.append(slice(total, total + length))
        total += counts[-1] * GROUP
    on_host: dict[str, Any] = {"dtype": torch.int32, "device": "cpu"}
    indices = torch.cat([torch.arange(GROUP, **on_host), torch.arange(0, total, GROUP, **on_host)])
    terms, of_parts = indices.mul_(signed(_STRIDE)), torch.tensor([keys, counts], **on_host)
    terms[GROUP:] += of_parts[0].repeat_interleave(of_parts[1])
    if torch.device(device).type != "cpu":  # a copy from any other memory would wait for the stream
        terms = terms.pin_memory().to(device, non_blocking=True)
    x = (terms[GROUP:, None] + terms[:GROUP]).view(-1)
    if len(parts) == 1:
        x = x[extents[0]]
    elif any(length % GROUP for _, _, length in parts):
        x = torch.cat([x[extent] for extent in extents])
    x = x.bitwise_xor_(_high_half(x)).mul_(_FIRST_ROUND)
    return x.bitwise_xor_(shifted_right(x, 15))


def for_weight(drawn: Tensor) -> Tensor:
    return drawn & 0xFFFF


def for_slot(drawn: Tensor, slot: int) -> Tensor:
    """The weight and each slot round by 16 bits of the draw, which lead with different bits."""
    start = 8 * (slot + 1) % 20
    return _high_half(drawn if start == 16 else drawn * (1 << 16 - start))


def _high_half(bits: Tensor) -> Tensor:
    return field(bits, 16, torch.int16).int().bitwise_and_(0xFFFF)


def _mix(x: int) -> int:
    x %= _WORD
    x = (x ^ x >> 16) * _FIRST_ROUND % _WORD
    x = (x ^ x >> 15) * _SECOND_ROUND % _WORD
    return x ^ x >> 15
