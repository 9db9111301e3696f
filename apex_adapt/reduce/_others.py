"""Parameters that are averaged along with an optimizer's, though it does not have them."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _torch
from ..gradients._arrivals import OpenBlock, listener_of, open_blocks


class Cover:
    """Has a block cover weights that its loss may reach only on other ranks.

    Their averages arrive scaled, and past the hooks that tell the block of a gradient.
    """

    def __init__(self) -> None:
        self._handle: RemovableHandle | None = None

    def begin(self, loss: Tensor, weights: Sequence[Tensor]) -> None:
        """It waits for backward, by when the block has opened the optimizers that it names."""
        self.end()
        if weights and loss.requires_grad:
            self._handle = loss.register_hook(partial(_cover, open_blocks[-1], weights))

    def end(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None


@_torch.disable_dynamo
def _cover(reference: Callable[[], OpenBlock | None], weights: Sequence[Tensor], _: Tensor) -> None:
    if block := reference():
        for weight in weights:
            block.cover(listener_of(weight))
