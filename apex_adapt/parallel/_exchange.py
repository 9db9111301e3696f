"""A sharded optimizer's reducer: when its gradients are sent."""

from __future__ import annotations

import weakref
from typing import Callable

from torch import Tensor

from ..amp._ddp import wrappers_of
from ..combine._overlap import BackwardEnd, GradHooks
from ..dispatch._router import Scale
from ..gradients._buffers import GradBuffers
from ..gradients._overflow import Scaler
from ..gradients._reader import GradReader, any_grad, drop_grads
from ..gradients._reducer import INTERRUPTED, Reducer, Reduction
from ._shards import Sharding, Shards


class Exchange(Reducer):
    """A round sends every bucket once. Backward starts and ends one, unless amp's blocks do.

    What `no_sync` or `delay_unscale` leaves on the model stays scaled until it is sent.

    Args:
        pieces: brings `shards` up to date with the parameters, and returns this rank's pieces.
    """

    is_sharded = True
    shards: Shards

    def __init__(self, sharding: Sharding, pieces: Callable[[], list[list[Tensor]]]) -> None:
        self.sharding = sharding
        self.syncs = True  # This is false under `no_sync`.
        self.follows_backward = True
        self._pieces = weakref.WeakMethod(pieces)
        self._end = BackwardEnd(self._send_all)
        self._unscale: tuple[Scaler, Tensor] | None = None  # for what a block left on the model
        self._running = self._overlaps = self._interrupted = self._looked_for_wrappers = False

    def use(self, shards: Shards) -> None:
        self.shards = shards
        self.watch()

    def watch(self) -> None:
        self._hooks = GradHooks(self.shards.weights, self._arrive)

    @property
    def has_unsent(self) -> bool:  # type: ignore[override]
        return self._interrupted or any_grad(self.shards.weights)

    def pieces(self) -> list[list[Tensor]]:
        pieces = self._pieces()
        return [] if pieces is None else pieces()

    def begin(self, scaler: Scaler, sends: bool, overlap: bool) -> None:
        if any_grad(self.shards.weights):
            factor = scaler.scale if self._unscale is None else scaler.scale * self._unscale[1]
            self._scale_unsent(factor, None)
        if sends and self.syncs:
            self._start(overlap)

    def end(self, scaler: Scaler, sends: bool, complete: bool) -> None:
        if sends:
            self._interrupted = not complete
        if not complete:
            self._abandon()
        elif sends and self.syncs:
            self._send_all()
        is_left = any_grad(self.shards.weights)
        self._unscale = (scaler, scaler.inv_scale.clone()) if is_left else None

    def reduction(self, buffers: GradBuffers) -> Reduction:
        return Reduction([self.sharding.everyone], held_back=not self.syncs)

    def flush(self, checks: bool) -> None:
        if self._interrupted:
            raise RuntimeError(INTERRUPTED)
        if self._unscale is not None:
            (scaler, factor), self._unscale = self._unscale, None
            self._scale_unsent(factor, scaler.found_inf if checks else None)
        self._send_all()

    def after_step(self) -> None:
        self.shards.share_weights()

    def discard(self) -> None:
        self._abandon()  # A backward pass may have failed halfway.
        drop_grads(self.shards.weights)
        self._unscale, self._interrupted = None, False

    def _scale_unsent(self, factor: Tensor, found_inf: Tensor | None) -> None:
        Scale()(factor, found_inf, x=GradReader(self.shards.weights).read_for_writing())

    def _start(self, overlap: bool) -> None:
        self.pieces()
        if not self._looked_for_wrappers:
            _refuse_wrappers(self.shards.weights)
            self._looked_for_wrappers = True
        self._running, self._overlaps = True, overlap and self.sharding.overlaps

    def _send_all(self) -> None:
        if not self._running:
            self._start(overlap=False)
        self._running = False
        self.shards.finish_sending()

    def _abandon(self) -> None:
        if self._running:
            self._running = False
            self.shards.abandon()

    def _arrive(self, row: int) -> None:
        if self.follows_backward and self.syncs:
            self._end.expect()
            if not self._running:
                self._start(overlap=True)
        if self._running and self._overlaps:
            self.shards.send(self.shards.schedule.arrive(row))


def _refuse_wrappers(weights: list[Tensor]) -> None:
    if wrappers_of(weights):
        raise RuntimeError(
            "a sharded optimizer takes the place of DistributedDataParallel, but the model is "
            "wrapped in one. Use only one of them."
        )
