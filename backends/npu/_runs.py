"""A table as the few tensors that the NPU's kernels are launched on."""

from __future__ import annotations

import math
from functools import lru_cache, reduce
from typing import Iterator, Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import Table

from ._chip import has_base_format


def runs(
    table: Table, keys: Sequence[object] | None = None
) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """`table.runs`, less the empty ones, and 1-D unless a tensor has a private format."""
    for rows, run in table.runs(keys):
        length = next(iter(run.values())).numel()
        if length and all(map(has_base_format, run.values())):
            yield rows, {role: x.detach().as_strided((length,), (1,)) for role, x in run.items()}
        elif length:
            yield rows, {role: x.detach() for role, x in run.items()}


class Members:
    """Where the rows of a run lie in a 1-D tensor that is laid out like it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._starts = [x.storage_offset() - tensors[0].storage_offset() for x in tensors]

    def flat(self, run: Tensor) -> list[Tensor]:
        """The rows that have elements."""
        return [run[at : at + x.numel()] for x, at in zip(self._tensors, self._starts) if x.numel()]

    def shaped(self, runs: list[Tensor]) -> list[Tensor]:
        tensors = (x for x in self._tensors if x.numel())
        return [
            row.as_strided(x.shape, x.stride()) if has_base_format(x) else row.view(x.shape)
            for x, row in zip(tensors, self.flat(*runs))
        ]

    def clear_padding(self, runs: list[Tensor]) -> None:
        ends = tuple(at + x.numel() for x, at in zip(self._tensors, self._starts))
        padding = _padding(tuple(self._starts), ends, runs[0].device)
        if padding is not None:
            for run in runs:
                run.scatter_(0, padding, 0)

    def spread(self, values: Tensor, length: int) -> Tensor:
        """Each row's value on each of its elements, in two launches for any number of rows."""
        if len(self._starts) == 1:
            return values
        owners, block = _blocks(tuple(self._starts), length, values.device)
        return values.index_select(0, owners)[:, None].expand(-1, block).reshape(-1)[:length]


@lru_cache(maxsize=1024)
def _blocks(starts: tuple[int, ...], length: int, device: torch.device) -> tuple[Tensor, int]:
    """The row of each block, and the size of a block: the most that the slots' alignment allows."""
    block = reduce(math.gcd, starts)
    places = torch.arange(0, length, block, device="cpu")
    owners = torch.bucketize(places, torch.tensor(starts, device="cpu"), right=True) - 1
    return owners.int().to(device), block


@lru_cache(maxsize=1024)
def _padding(starts: tuple[int, ...], ends: tuple[int, ...], device: torch.device) -> Tensor | None:
    """The places between the rows, if there are any."""
    places = [at for end, start in zip(ends, starts[1:]) for at in range(end, start)]
    return torch.tensor(places, device="cpu").to(device) if places else None


def suits_fused_kernels(tensor: Tensor) -> bool:
    """torch_npu hands a tensor to these kernels without checking any of their limits."""
    return tensor.dim() == 1 and has_base_format(tensor)
