"""The part of a sum that the ranks have averaged, kept while micro-batches of their own join it.

A reducer sends 16 bits, so to send the whole sum at each of many rounds would round it each time.
With a copy that is the same on every rank only the difference is sent, and the result is the same
whatever the script has done to the sum since.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..dispatch._walk import has_plain_storage
from ._narrow_sums import NarrowSums, is_narrow


class Averaged:
    """`holders` have the sums: a weight a 16-bit one at `scale`, and a `Gradient` a true one."""

    def __init__(self, holders: list[Any], scale: Tensor | None) -> None:
        self._scale = 1.0 if scale is None else scale.clone()
        self._parts = [(holder, holder._grad.clone()) for holder in holders if _has_sum(holder)]

    @torch.no_grad()
    def take_out(self, scale: Tensor | None, narrow: NarrowSums) -> list[tuple[Any, Tensor]]:
        """Subtracts each part from its sum. Returns the wide ones, which are to be put back."""
        wide, ratio = [], torch.as_tensor((1.0 if scale is None else scale) / self._scale)
        for holder, part in self._parts:
            if not _has_sum(holder) or _form(holder._grad) != _form(part):
                continue
            if isinstance(holder, Tensor):
                narrow.split(holder, part.mul_(ratio.to(part.device)))
            else:
                holder._grad = holder._grad - part
                wide.append((holder, part))
        return wide


def _has_sum(holder: Any) -> bool:
    total = holder._grad
    if isinstance(holder, Tensor):
        return is_narrow(holder)
    return total is not None and has_plain_storage(total) and not total.requires_grad


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
