"""Checks of lengths, offsets and labels, which never make the host wait for an accelerator."""

from __future__ import annotations

import math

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


class IndexChecks:
    """The checks on the index tensors of one call. Each returns the tensor to go on with.

    A wrong value is an IndexError on the host, and an assertion on a device that has them. On an
    NPU, which has none and does not check its indexing, it is replaced by one that is safe to index
    by. `spoil` then turns the call's result, and so its gradients, into NaN.
    """

    def __init__(self) -> None:
        self._wrong: Tensor | None = None

    def values(self, name: str, values: Tensor, valid: Tensor, rule: str, safe: int = 0) -> Tensor:
        """All of `valid` must hold, as `rule` says in words."""
        if is_on_host(valid):
            if not valid.all():
                index = (~valid).nonzero()[0].tolist()
                value = values[tuple(index)].item()
                raise IndexError(f"{name}{index} is {value}, but must be {rule}")
        elif _can_assert(valid):
            _torch.assert_async(valid.all(), f"{name} must be {rule}")
        else:
            self._note(~valid.all())
            return values.masked_fill(~valid, safe)
        return values

    def indices(self, indices: Tensor, count: int, name: str, counted: str) -> Tensor:
        """For indexing by, with one index for each row of the result. It spoils that row alone."""
        if indices.is_cpu and not _torch.are_functorch_transforms_active():
            outside = indices[(indices < 0) | (indices >= count)]
            if len(outside):
                raise IndexError(f"{name} {outside[0]} is out of range for {count} {counted}")
            return indices
        if _can_assert(indices):  # The indexing does, but may count a negative index from the end.
            return indices.masked_fill(indices < 0, count)
        safe = indices.clamp(0, count - 1)
        self._note(safe != indices)
        return safe

    def offsets(self, batch_offset: Tensor, cells: Tensor, total: int, formula: str) -> None:
        """`cells` has each sequence's number of them, and `total` is how many the caller counts."""
        check_integers("batch_offset", batch_offset, tuple(cells.shape), cells)
        self.values("batch_offset", batch_offset, batch_offset == cells.cumsum(0), formula)
        found = cells.sum()[None]
        self.values(f"the end of {formula}", found, found == total, "the number of packed cells")

    def spoil(self, result: Tensor) -> Tensor:
        if self._wrong is None:
            return result
        wrong = self._wrong[(..., *[None] * (result.dim() - self._wrong.dim()))]
        return result * result.new_ones(wrong.shape).masked_fill_(wrong, math.nan)

    def _note(self, wrong: Tensor) -> None:
        self._wrong = wrong if self._wrong is None else self._wrong | wrong


def _can_assert(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or x.is_meta or _has_assertion(x.device.type)


def _has_assertion(device_type: str) -> bool:
    key = _torch.dispatch_key_for_device(device_type)
    return _torch.has_kernel_for_dispatch_key("aten::_assert_async.msg", key)


def packed_positions(ends: Tensor, widths: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix, the row and the column of each of `total` cells, of matrices laid end to end.

    Whatever `ends` holds, only the row can be out of range, and only by being too large.
    """
    ends, cells = ends.long().contiguous(), torch.arange(total, device=ends.device)
    matrix = torch.searchsorted(ends, cells, right=True).clamp(max=len(ends) - 1)
    within, width = (cells - F.pad(ends, (1, 0))[matrix]).clamp(min=0), widths[matrix].clamp(min=1)
    return matrix, within // width, within % width
