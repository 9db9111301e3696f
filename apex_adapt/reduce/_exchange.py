"""A sharded optimizer's reducer: when its gradients are sent."""

from __future__ import annotations

import weakref
from typing import Callable

from torch import Tensor

from ..combine._overlap import GradHooks
from ..combine._own_group import count_other_collectives
from ..gradients._reducer import Reduction
from ..gradients._rows import Rows
from ..gradients._store import GradStore
from ..weights._spent import SPENT
from ..weights._weight import make_weight
from ._sender import Sender
from ._shards import Sharding, Shards
from ._torch_ddp import wrappers_of

AWAY = (
    "a sharded optimizer has taken the gradients off its parameters until its step, so they cannot "
    "be read, clipped or cleared there. Use its grad_norm(), clip_grad_norm(), "
    "unscale_grads() and zero_grad()."
)


class Exchange(Sender):
    """`pieces` brings `shards` up to date with the parameters, and returns this rank's pieces."""

    is_apart = is_sharded = needs_weights = True
    shards: Shards

    def __init__(self, sharding: Sharding, pieces: Callable[[], list[list[Tensor]]]) -> None:
        super().__init__(sharding.turn)
        self.sharding = sharding
        self.is_greedy = False  # Unsent gradients then go to the buffer, if there is one.
        self._others: int | None = None  # other code's collectives, at the round's first gradient
        self._store = GradStore([])
        self._stepped: set[int] = set()  # the ids of the weights that the running step updates
        self._pieces = weakref.WeakMethod(pieces)
        self._running = self._looked_for_wrappers = False

    def use(self, shards: Shards) -> None:
        """It also hooks the weights that have become trainable."""
        self.shards, self._hooks = shards, GradHooks(shards.weights, self._arrive)

    @property
    def has_unsent(self) -> bool:  # type: ignore[override]
        is_buffered = self.sharding.buffer.holds_any(self.sharding.everyone)  # a collective
        is_spent = bool(self._store.ledger.spent)  # `require_whole` refuses those.
        return is_buffered or is_spent or self._is_held or self._store.any()

    def pieces(self) -> list[list[Tensor]]:
        pieces = self._pieces()
        return [] if pieces is None else pieces()

    def follow(self, store: GradStore) -> None:
        former, self._store = self._store.ledger, store
        store.ledger.refusal, store.ledger.spent = former.refusal, former.spent

    def reduction(self, rows: Rows) -> Reduction:
        return Reduction([self.sharding.everyone], held_back=not self.syncs)

    def require_whole(self) -> None:
        super().require_whole()
        self._require_cleared()

    def before_step(self) -> None:
        pairs = zip(self.shards.weights, self.shards.pieces)
        self._stepped = {id(weight) for weight, piece in pairs if piece.grad is not None}

    def after_step(self) -> None:
        self._store.ledger.refusal, self._store.ledger.spent = None, self._stepped
        self.shards.share_weights()

    def discard(self) -> None:
        self._abandon()  # A backward pass may have failed halfway.
        self.sharding.buffer.zero()
        ledger = self._store.ledger
        self.shards.show_grads(ledger.spent)  # for `set_to_none=False` to fill with zeros
        ledger.refusal, ledger.spent = None, set()
        self._interrupted = self._is_held = False

    def _require_cleared(self) -> None:
        if self._store.ledger.spent:
            raise RuntimeError(SPENT)

    def _start(self, overlap: bool) -> None:
        self.pieces()
        if not self._looked_for_wrappers and wrappers_of(self.shards.weights):
            raise RuntimeError(
                "a sharded optimizer takes the place of DistributedDataParallel, but the model is "
                "wrapped in one. Use only one of them."
            )
        self._looked_for_wrappers = True
        self._store.ledger.refusal = AWAY
        self._running, self._overlaps = True, overlap and self.sharding.overlaps
        self._others = None

    def _finish(self) -> None:
        if not self._running:
            self._start(overlap=False)
        self._running = False
        # A bucket waits for an earlier one's buffer. A rank that is late with that one may itself
        # be waiting in another collective, for this rank.
        if self._others not in (None, count_other_collectives(self.sharding.everyone)):
            self.shards.schedule.sends_early = False
        self.shards.finish_sending()

    def _abandon(self) -> None:
        if self._running:
            self._running = False
            self.shards.abandon()

    def _arrive(self, row: int) -> None:
        if make_weight(self.shards.weights[row]).ledger is not self._store.ledger:
            return  # Another optimizer has had the weight since.
        self._require_cleared()
        if self.is_greedy and not self.syncs:
            self.sharding.buffer.take_grad(self.shards.weights[row])
        if self._block_sends is None and self.syncs:
            self._end.expect()
            if not self._running:
                self._start(overlap=True)
        if self._running and self._overlaps:
            if self._others is None:
                self._others = count_other_collectives(self.sharding.everyone)
            self.shards.send(self.shards.schedule.arrive(row))
