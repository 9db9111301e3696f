"""Keeps the head's weight as it was at the head's call, for logits that are computed later.

A view will do while every write shows in its version, which one through `.data` or numpy does not.
So the weight is copied if it has an alias already, and the logits are made before it gets one.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Sequence

from torch import Tensor, nn

from ... import _torch
from ._data_uses import listen
from ._logits import Projection
from ._swap import is_ordinary


class HeldWeight:
    """For one call of a model."""

    def __init__(self, path: Sequence[Any], projections: Sequence[Projection]) -> None:
        self._head, self._projections = path[-1], projections
        self._is_model_sharded = _is_sharded(path[0])
        # FSDP frees a unit's weight when the unit returns.
        self._copies = any(map(_is_sharded, path[1:]))
        self._viewed: list[Tensor] = []
        self.aliases = 0  # how many have been taken
        listen(self)

    @staticmethod
    @_torch.disable_dynamo
    def of(path: Sequence[Any], projections: Sequence[Projection]) -> HeldWeight:
        """`path` leads from the model to its head. `projections` will list the head's calls."""
        return HeldWeight(path, projections)

    def hold(self, weight: Tensor) -> Tensor:
        if self._copies or self._is_shared(weight):
            return weight.clone()
        self._viewed.append(weight.detach())
        return weight.view_as(weight) if weight.requires_grad else weight.detach()

    @_torch.disable_dynamo
    def note_alias(self, tensor: Tensor) -> None:
        if _overlaps(tensor, [self._head._parameters.get("weight"), *self._viewed]):
            self._copies = True
            self.aliases += 1
        if _overlaps(tensor, self._viewed):
            self._viewed = []
            for projection in self._projections:
                projection.need("the model takes an alias of the head's weight")

    def _is_shared(self, weight: Tensor) -> bool:
        """The aliases that FSDP and flat buffers keep are their own means to hold a weight."""
        if self._is_model_sharded or _overlaps(weight, self._viewed):
            return False
        is_whole = weight.untyped_storage().nbytes() == weight.numel() * weight.element_size()
        return is_whole and _torch.has_aliases(weight)


def _overlaps(tensor: Tensor, others: Sequence[Tensor | None]) -> bool:
    with suppress(RuntimeError):  # for a tensor without a storage, such as a sparse one
        return any(is_ordinary(other) and _torch.is_alias_of(tensor, other) for other in others)
    return False


def _is_sharded(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("torch.distributed.") for cls in type(module).__mro__)
