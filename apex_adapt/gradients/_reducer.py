"""What the gradients ask of whatever averages them over the ranks. See `apex_adapt.reduce`."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple, Sequence

from torch import Tensor

from ..combine._ranks import Group
from ._overflow import Scaler
from ._rows import Rows
from ._store import GradStore


class Sends(Enum):
    """Whether a backward pass will average its gradients."""

    NO = auto()
    MAYBE = auto()
    YES = auto()


class Reduction(NamedTuple):
    """What a backward pass has left the ranks knowing of each other's overflows."""

    flag_groups: Sequence[Group] = ()
    """The groups to all-reduce the overflow flag over, since an inf may not reach their ranks."""

    held_back: bool = False
    """The gradients were kept to this rank, as under `no_sync`, for a later block to send."""


class Opening(NamedTuple):
    """A block, as one of its optimizers sees it."""

    scaler: Scaler
    loss: Tensor
    is_named: bool  # or else the optimizer is a guest
    sends: bool  # false with `delay_unscale`
    overlaps: bool  # or else nothing may be sent until backward has ended


class Reducer:
    """The reducer of a single process, and the interface of the others. They send the slots."""

    owns_grads = False
    """The model's gradients are views of the reducer's buckets, so they cannot be combined."""

    is_apart = False
    """The optimizer updates `pieces()`, and the gradients leave the model during backward."""

    is_sharded = False
    """Each rank has other pieces."""

    needs_weights = False
    """It takes the gradients away, so a read of `.grad` must be noticed even without amp."""

    has_unsent = False
    """Some gradient waits for `flush`."""

    def pieces(self) -> list[list[Tensor]]:
        """What stands for each parameter in the update, by group."""
        raise NotImplementedError

    def replicas(self) -> list[Group]:
        """The groups whose ranks all have the same weights and, by the step, the same gradients."""
        return []

    def follow(self, store: GradStore) -> None:
        """The optimizer has other parameters or buffers from now on."""

    def prepare(self, store: GradStore) -> bool:
        """Comes first in a block, and may refuse it. True if `owns_grads` has changed."""
        return False

    def refuse_block(self, sends: bool) -> None:
        """Comes next, if the block names the optimizer."""

    def stand_down(self) -> None:
        """Another reducer takes its place, until any later `follow`."""

    def sends(self, wanted: bool) -> Sends:
        """Of the coming backward. `wanted` is false in a block with `delay_unscale`."""
        return Sends.NO

    def begin(self, opening: Opening) -> None:
        """Comes before a block's backward."""

    def end(self, complete: bool) -> None:
        """Follows a block's backward, which is not `complete` if it raised."""

    def reduction(self, rows: Rows) -> Reduction:
        """Describes the latest backward."""
        return Reduction()

    def require_whole(self) -> None:
        """Refuses to send what an exception has left."""

    def flush(self) -> None:
        """Sends what is in the slots."""

    def before_step(self) -> None:
        """The gradients are about to be read for the update."""

    def after_step(self) -> None:
        """The parameters have been updated."""

    def discard(self) -> None:
        """The gradients are being cleared."""


INTERRUPTED = (
    "an exception ended the last amp.scale_loss block before its gradients had been averaged over "
    "the ranks. Call optimizer.zero_grad() to drop them."
)
