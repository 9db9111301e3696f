"""Checks of lengths, offsets and labels, which never make the host wait for an accelerator."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import _torch
from ._arguments import check_device, dtype_or_type


def check_integers(name: str, tensor: Tensor, shape: tuple[int, ...], beside: Tensor) -> None:
    given = dtype_or_type(tensor)
    if given not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, not {given}")
    check_device(name, tensor, beside)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has {tuple(tensor.shape)}")


def is_on_host(tensor: Tensor) -> bool:
    """Whether Python can read the values at no cost."""
    return type(tensor) is Tensor and tensor.is_cpu and not torch.compiler.is_compiling()


def check_values(name: str, values: Tensor, valid: Tensor, rule: str) -> None:
    """Raises an IndexError unless all of `valid` holds, or asserts that on an accelerator."""
    if is_on_host(valid):
        if not valid.all():
            index = (~valid).nonzero()[0].tolist()
            raise IndexError(f"{name}{index} is {values[tuple(index)].item()}, but must be {rule}")
    elif torch.compiler.is_compiling() or _has_assertion(valid.device.type):
        _torch.assert_async(valid.all(), f"{name} must be {rule}")
    else:  # torch would copy to the host and assert there. An index past the end asserts in place.
        torch.zeros(1, device=valid.device).gather(0, (~valid).any().long().view(1))


def _has_assertion(device_type: str) -> bool:
    key = _torch.dispatch_key_for_device(device_type)
    return _torch.has_kernel_for_dispatch_key("aten::_assert_async.msg", key)


def check_offsets(batch_offset: Tensor, cells: Tensor, total: int, formula: str) -> None:
    """`cells` has each sequence's number of them, and `total` is how many the caller counts."""
    check_integers("batch_offset", batch_offset, tuple(cells.shape), cells)
    check_values("batch_offset", batch_offset, batch_offset == cells.cumsum(0), formula)
    counted = cells.sum()[None]
    check_values(f"the end of {formula}", counted, counted == total, "the number of packed cells")


def packed_positions(ends: Tensor, widths: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix, the row and the column of each of `total` cells, of matrices laid end to end."""
    ends, cells = ends.long().contiguous(), torch.arange(total, device=ends.device)
    matrix = torch.searchsorted(ends, cells, right=True)
    within = cells - F.pad(ends, (1, 0))[matrix]
    return matrix, within // widths[matrix], within % widths[matrix]
