"""A sharded optimizer's reducer: when its gradients are sent."""

from __future__ import annotations

import weakref
from typing import Callable

from torch import Tensor

from ..combine._overlap import BackwardEnd, GradHooks
from ..combine._own_group import count_other_collectives
from ..gradients._reducer import INTERRUPTED, Opening, Reducer, Reduction, Sends
from ..gradients._rows import Rows
from ..gradients._store import GradStore
from ..weights._spent import SPENT
from ..weights._weight import make_weight
from ._shards import Sharding, Shards
from ._torch_ddp import wrappers_of

AWAY = (
    "a sharded optimizer has taken the gradients off its parameters until its step, so they cannot "
    "be read, clipped or cleared there. Use its grad_norm(), clip_grad_norm(), "
    "unscale_grads() and zero_grad()."
)


class Exchange(Reducer):
    """A round sends every bucket once. Backward starts and ends one, unless a block does.

    Args:
        pieces: brings `shards` up to date with the parameters, and returns this rank's pieces.
    """

    is_apart = is_sharded = needs_weights = True
    shards: Shards

    def __init__(self, sharding: Sharding, pieces: Callable[[], list[list[Tensor]]]) -> None:
        self.sharding = sharding
        self.syncs = True  # This is false under `no_sync`.
        self.is_greedy = False  # Unsent gradients then go to the buffer, if there is one.
        self._block_sends: bool | None = None  # None outside a block
        self._others: int | None = None  # other code's collectives, at the round's first gradient
        self._store = GradStore([])
        self._stepped: set[int] = set()  # the ids of the weights that the running step updates
        self._pieces = weakref.WeakMethod(pieces)
        self._end = BackwardEnd(self._send_all, sharding.turn)
        self._running = self._overlaps = self._interrupted = self._looked_for_wrappers = False
        self._is_held = False  # Another rank may have gradients, even if this one has none.

    def use(self, shards: Shards) -> None:
        self.shards = shards
        self.watch()

    def watch(self) -> None:
        self._hooks = GradHooks(self.shards.weights, self._arrive)

    @property
    def has_unsent(self) -> bool:  # type: ignore[override]
        is_buffered = self.sharding.buffer.holds_any(self.sharding.everyone)  # a collective
        is_refused = self._interrupted or bool(self._store.ledger.spent)  # by `require_whole`
        return is_buffered or is_refused or self._is_held or self._store.any()

    def pieces(self) -> list[list[Tensor]]:
        pieces = self._pieces()
        return [] if pieces is None else pieces()

    def follow(self, store: GradStore) -> None:
        former, self._store = self._store.ledger, store
        store.ledger.refusal, store.ledger.spent = former.refusal, former.spent

    def sends(self, wanted: bool) -> Sends:
        return Sends.YES if wanted and self.syncs else Sends.NO

    def begin(self, opening: Opening) -> None:
        self._block_sends = opening.sends and self.syncs
        if self._block_sends:
            self._start(opening.overlaps)
            if self._overlaps:
                self.sharding.turn.claim()

    def end(self, complete: bool) -> None:
        sends, self._block_sends = self._block_sends, None
        self.sharding.turn.release()
        if sends:
            self._interrupted = not complete
        if not complete:
            self._abandon()
        elif sends:
            self._send_all()
        else:
            self._is_held = True

    def reduction(self, rows: Rows) -> Reduction:
        return Reduction([self.sharding.everyone], held_back=not self.syncs)

    def require_whole(self) -> None:
        if self._interrupted:
            raise RuntimeError(INTERRUPTED)
        self._require_cleared()

    def flush(self) -> None:
        self._send_all()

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
        if not self._looked_for_wrappers:
            _refuse_wrappers(self.shards.weights)
            self._looked_for_wrappers = True
        self._store.ledger.refusal = AWAY
        self._running, self._overlaps = True, overlap and self.sharding.overlaps
        self._others = None

    def _send_all(self) -> None:
        if not self._running:
            self._start(overlap=False)
        self._running = self._is_held = False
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


def _refuse_wrappers(weights: list[Tensor]) -> None:
    if wrappers_of(weights):
        raise RuntimeError(
            "a sharded optimizer takes the place of DistributedDataParallel, but the model is "
            "wrapped in one. Use only one of them."
        )
