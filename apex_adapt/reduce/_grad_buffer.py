"""Flat buffers into which a script adds gradients itself, for a sharded optimizer to send."""

from __future__ import annotations

from typing import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..combine._flat import FlatBuffers
from ..combine._ranks import Group, talking
from ..gradients._reader import drop_slots, slots_of


class GradBuffer:
    """It takes no memory until a view is first asked for."""

    def __init__(self) -> None:
        self._views: dict[Tensor, Tensor] = {}
        self._in_use: dict[Tensor, Tensor] = {}  # Their weights count as having a gradient.

    def __bool__(self) -> bool:
        return bool(self._views)

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._views

    def add(self, weights: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> None:
        buffers = FlatBuffers(weights, range(len(weights)), dtypes=dtypes)
        self._views.update(zip(weights, buffers.views))

    def view(self, weight: Tensor) -> Tensor:
        return self._in_use.setdefault(weight, self._views[weight])

    def take_grad(self, weight: Tensor) -> None:
        """Moves here the gradient that backward has just left, if it left one."""
        (grad,) = slots_of([weight])
        if weight in self and grad.is_floating_point():
            self.view(weight).add_(grad.detach())
            drop_slots([weight])

    def drain(self, weight: Tensor, into: Tensor, share: Tensor) -> bool:
        """Adds the weight's share to `into`, and says whether it had one."""
        view = self._in_use.get(weight)
        if view is not None:
            into += view * share
            view.zero_()
        return view is not None

    def zero(self) -> None:
        for view in self._in_use.values():
            view.zero_()

    def holds_any(self, group: Group) -> bool:
        """On any rank. Only the values can tell, as a kernel's writes leave no other trace."""
        if not self._in_use:
            return False
        found = torch.stack([view.any() for view in self._in_use.values()]).any().float()
        with talking("gradients"):
            dist.all_reduce(found, group=group)
        return bool(found)
