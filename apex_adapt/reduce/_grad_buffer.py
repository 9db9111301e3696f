"""Flat buffers into which a script adds gradients itself, for a sharded optimizer to send."""

from __future__ import annotations

from collections import defaultdict
from typing import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..combine._flat import packed_strides
from ..combine._ranks import Group, talking
from ..gradients._reader import drop_slots, slots_of


def flat_views(likes: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Zeros that are laid out as `likes` are, in one buffer for each device and dtype."""
    sizes: dict[tuple[torch.device, torch.dtype], int] = defaultdict(int)
    places = []
    for like, dtype in zip(likes, dtypes):
        places.append(((like.device, dtype), sizes[like.device, dtype]))
        sizes[like.device, dtype] += like.numel()
    flats = {kind: torch.zeros(size, device=kind[0], dtype=kind[1]) for kind, size in sizes.items()}
    return [
        flats[kind].as_strided(like.shape, packed_strides(like), offset)
        for like, (kind, offset) in zip(likes, places)
    ]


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
        self._views.update(zip(weights, flat_views(weights, dtypes)))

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
