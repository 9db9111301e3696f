"""Finds the module that an op of backward belongs to."""

from __future__ import annotations

from .. import _torch
from ._ledger import Site
from ._records import BACKWARD


class Sites:
    """Where each node of autograd was made, by its sequence number.

    Threads count apart, so nodes that a checkpoint makes during backward are kept apart.
    """

    def __init__(self) -> None:
        self._forward: dict[int, Site] = {}
        self._earlier: dict[int, Site] = {}  # a GAN's backward comes after another's iteration
        self._recomputed: dict[int, tuple[int, Site]] = {}
        self._last = Site(phase=BACKWARD)

    def note(self, site: Site, task: int) -> None:
        number = _torch.next_sequence_number() - 1  # a node is made before its op runs
        if task < 0:
            self._forward.setdefault(number, site)
        else:
            self._recomputed.setdefault(number, (task, site))

    def of_backward(self, task: int) -> Site:
        """AccumulateGrad has no number, and runs straight after the node that feeds it."""
        node = _torch.current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        made_in, site = self._recomputed.get(number, (task, None))
        if made_in == task:
            site = self._forward.get(number) or self._earlier.get(number)
        if site is not None:
            self._last = Site(site.module, BACKWARD, site.in_loss)
        return self._last

    def age(self) -> None:
        self._earlier, self._forward, self._recomputed = self._forward, {}, {}
