"""The vendor's matmul, into a result that may be wider than its 16-bit operands."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from .. import _torch
from ..amp import _widen
from ..dispatch._runtime import runtime
from ._weight_grad import weight_grad

_TILE = 1024


def multiply(
    a: Tensor, b: Tensor, out: Tensor, start: Tensor | None = None, may_round: bool = True
) -> Tensor:
    """Sets `out` to start + a @ b, where `start` is None, a bias, or `out` itself.

    `out` has the operands' dtype, or fp32. If it `may_round`, a device that cannot widen a product
    at full speed rounds it to 16 bits first.
    """
    widens = out.dtype is not a.dtype
    if a.is_cpu and a.itemsize == 2 and (_widen.is_slow(a.dtype) or (widens and not may_round)):
        return _in_fp32_tiles(a, b, out, start)
    if not widens:
        is_narrow_on_host = a.is_cpu and a.itemsize == 2
        return _in_bands(a, b, out, start) if is_narrow_on_host else _at_once(a, b, out, start)
    if start is not None and start is not out:
        out.copy_(start)
    if wide_matmul := runtime().on(a.device).backend.wide_matmul(a.dtype, a.device):
        wide_matmul(a, b, out, 0 if start is None else 1)
    else:
        weight_grad(b, a.T, out.zero_() if start is None else out, may_round)
    return out


@_torch.assume_constant_result
def widens_quickly(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `multiply` loses no time if it may not round."""
    return device.type == "cpu" or bool(runtime().on(device).backend.wide_matmul(dtype, device))


def _at_once(a: Tensor, b: Tensor, out: Tensor, start: Tensor | None) -> Tensor:
    return torch.mm(a, b, out=out) if start is None else torch.addmm(start, a, b, out=out)


def _in_bands(a: Tensor, b: Tensor, out: Tensor, start: Tensor | None) -> Tensor:
    """A CPU's 16-bit matmul may sum in an fp32 copy of its whole result."""
    (height, width), whole = out.shape, slice(None)
    for band in _tiles(max(height, width)):
        rows, columns = (band, whole) if height > width else (whole, band)
        part = None if start is None else start.expand_as(out)[rows, columns]
        _at_once(a[rows], b[:, columns], out[rows, columns], part)
    return out


def _in_fp32_tiles(a: Tensor, b: Tensor, out: Tensor, start: Tensor | None) -> Tensor:
    """As a tensor core would compute it, and with no fp32 copy of a whole operand."""
    (height, depth), width = a.shape, b.shape[1]
    for rows, columns in product(_tiles(height), _tiles(width)):
        total = torch.zeros_like(out[rows, columns], dtype=torch.float32)
        if start is not None:
            total += start.expand_as(out)[rows, columns]
        for terms in _tiles(depth):
            total.addmm_(a[rows, terms].float(), b[terms, columns].float())
        out[rows, columns] = total
    return out


def _tiles(length: int) -> list[slice]:
    return [slice(start, start + _TILE) for start in range(0, length, _TILE)]
