"""How the ranks come to have the same gradients."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import Tensor

from ..combine._ranks import Group
from ._buffers import GradBuffers
from ._overflow import Scaler

INTERRUPTED = (
    "an exception ended the last amp.scale_loss block before its gradients had been averaged over "
    "the ranks. Call optimizer.zero_grad() to drop them."
)


class Reduction(NamedTuple):
    """What a backward pass has left the ranks knowing of each other's overflows."""

    flag_groups: Sequence[Group] = ()
    """The groups to all-reduce the overflow flag over, since an inf may not reach their ranks."""

    held_back: bool = False
    """The gradients were kept to this rank, as under `no_sync`, for a later block to send."""


class Reducer:
    """The reducer of a single process, and the interface of the others.

    Those are `amp._ddp.TorchDDP`, `amp._combine_ddp.CombinedDDP` and `parallel._exchange.Exchange`.
    """

    owns_grads = False
    """The model's gradients are views of the reducer's buckets, so they cannot be combined."""

    is_sharded = False
    """The optimizer updates `pieces()`, and the gradients leave the model during backward."""

    has_unsent = False
    """Some gradient waits for `flush`."""

    def pieces(self) -> list[list[Tensor]]:
        """This rank's part of each parameter, by group."""
        raise NotImplementedError

    def replicas(self) -> list[Group]:
        """The groups whose ranks all have the same weights and, by the step, the same gradients."""
        return []

    def follow(self, buffers: GradBuffers) -> None:
        """The optimizer has other parameters or buffers from now on."""

    def prepare(self, buffers: GradBuffers) -> bool:
        """Comes first in a block, and may refuse it. True if `owns_grads` has changed."""
        return False

    def begin(self, scaler: Scaler, sends: bool, overlap: bool) -> None:
        """Comes before a block's backward. Without `overlap`, nothing is sent until `end`."""

    def end(self, scaler: Scaler, sends: bool, complete: bool) -> None:
        """Follows a block's backward, which is not `complete` if it raised."""

    def reduction(self, buffers: GradBuffers) -> Reduction:
        """Describes the latest backward."""
        return Reduction()

    def flush(self, checks: bool) -> None:
        """Sends what is unsent, unscaled, before a clip or a step. `checks` is amp's."""

    def after_step(self) -> None:
        """The parameters have been updated."""

    def discard(self) -> None:
        """The gradients are being cleared."""
