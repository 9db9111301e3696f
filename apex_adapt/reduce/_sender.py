"""When `combine_ddp` and a sharded optimizer begin and end their collectives."""

from __future__ import annotations

from ..combine._overlap import BackwardEnd
from ..combine._own_group import Turn
from ..gradients._reducer import INTERRUPTED, Opening, Reducer, Sends


class Sender(Reducer):
    """A round sends every bucket once. A block starts and ends one, or else backward does."""

    def __init__(self, turn: Turn) -> None:
        self.turn, self._end = turn, BackwardEnd(self.flush, turn)
        self.syncs = True  # This is false under `no_sync`.
        self._block_sends: bool | None = None  # None outside a block
        self._is_held = False  # Another rank may have gradients, even if this one has none.
        self._overlaps = self._interrupted = False

    def sends(self, wanted: bool) -> Sends:
        return Sends.YES if wanted and self.syncs else Sends.NO

    def begin(self, opening: Opening) -> None:
        self._block_sends = opening.sends and self.syncs
        if self._block_sends:
            self._start(opening.overlaps)
            if self._overlaps:
                self.turn.claim()

    def end(self, complete: bool) -> None:
        sends, self._block_sends, self._is_held = self._block_sends, None, True
        self.turn.release()
        if sends and complete:
            self.flush()
        elif sends:
            self._interrupted = True
            self._abandon()

    def require_whole(self) -> None:
        if self._interrupted:
            raise RuntimeError(INTERRUPTED)

    def flush(self) -> None:
        self._finish()
        self.turn.end_round()
        self._is_held = self._interrupted = False

    def _start(self, overlap: bool) -> None:
        """Sets `_overlaps` if buckets may go as their gradients arrive."""
        raise NotImplementedError

    def _finish(self) -> None:
        """Sends the buckets that are left, and waits for all."""
        raise NotImplementedError

    def _abandon(self) -> None:
        raise NotImplementedError
