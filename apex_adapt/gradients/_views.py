"""Gives gradients views of flat buffers that last from step to step.

A gradient gets there in one of two ways. It is gathered by the pass that unscales it, which costs
no extra traffic. Or its view is attached before backward, which costs a zeroing and an accumulate
but no launch per tensor. Either way a parameter without a gradient keeps `None`.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..combine._flat import FlatBuffers, fits, zero
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import Scale
from ..dispatch._shards import is_distributed
from ._reader import GradReader

Dtypes = Sequence[Optional[torch.dtype]]


class Layout(NamedTuple):
    rows: list[int]  # those that have a view
    buffers: FlatBuffers
    views: Column


class _Fit(NamedTuple):
    """The rows that have a dense gradient, in one layout of the gradients."""

    grad_layout: object
    layout: Layout
    rows: list[int]


class GradViews:
    """A view for the gradient of each of `rows` that needs one, in `dtypes[row]` if that is set."""

    def __init__(self, weights: list[Tensor], rows: Sequence[int], dtypes: Dtypes = ()) -> None:
        self.rows = rows
        self._weights, self._dtypes = weights, dtypes or [None] * len(weights)
        self.layout = self._lay_out([])
        self._fit = _Fit(None, self.layout, [])
        self._sparse: set[int] = set()
        self._used: set[int] = set()  # the rows that have had a dense gradient
        self._gather = Scale()
        self._attached_early: list[tuple[int, int]] = []  # each row with its view's version

    def fit(self, grads: Column) -> Column:
        """The views, laid out afresh if these gradients do not fit them."""
        known, layout = self._fit, self.layout
        is_known = known.grad_layout is grads.layout and known.layout is layout
        if is_known and not layout.views.moved():
            return layout.views
        present = [row for row in self.rows if grads.tensors[row] is not ABSENT]
        dense = [row for row in present if not grads.tensors[row].is_sparse]
        self._sparse = self._sparse.union(present).difference(dense)
        self._used.update(dense)
        self._fit = _Fit(grads.layout, self.reserve(), dense)
        return self.layout.views

    def reserve(self) -> Layout:
        """Makes sure of a view for each parameter that may get a dense gradient."""
        wanted = [
            row
            for row in self.rows
            if (self._weights[row].requires_grad or row in self._used) and row not in self._sparse
        ]
        layout = self.layout
        if layout.views.moved() or wanted != layout.rows or not all(map(self._fits, wanted)):
            self.layout = self._lay_out(wanted)
        return self.layout

    def gather(self, reader: GradReader, grads: Column) -> Column:
        """Moves what `reader` has just read into the views, and returns what it would read now."""
        views = self.fit(grads)
        strays = [row for row in self._fit.rows if grads.tensors[row] is not views.tensors[row]]
        self.zero_idle(grads.tensors)
        if not strays:
            return grads
        self._gather(x=grads, out=views)
        tensors = list(grads.tensors)
        for row in strays:
            tensors[row] = views.tensors[row]
        reader.put(tensors)
        return reader.read()

    def zero_idle(self, grads: Sequence[Tensor]) -> None:
        """Follows `fit`. An op on a whole buffer must find zeros where there is no gradient."""
        if len(self._fit.rows) < len(self._used):
            idle = sorted(self._used.difference(self._fit.rows, self._sparse))
            zero([self.layout.views.tensors[row] for row in idle if grads[row] is ABSENT])

    def attach_zeros(self, is_taken: Callable[[Tensor], bool]) -> None:
        """Comes before backward, so that it accumulates straight into the buffers."""
        weights, (rows, _, column) = self._weights, self.layout
        if column.moved():
            return
        empty = [row for row in rows if weights[row]._grad is None and not is_taken(weights[row])]
        # A parameter's first gradient arrives on its own, since it may turn out to be sparse.
        ready = [row for row in empty if row in self._used and not self._dtypes[row]]
        # FSDP2 adds to a gradient's local shard, which the gradient's own version does not show.
        ready = [row for row in ready if self._fits(row) and not is_distributed(weights[row])]
        views = column.tensors
        zero([views[row] for row in ready])
        self._attached_early = [(row, views[row]._version) for row in ready]
        for row in ready:
            weights[row]._grad = views[row]

    def detach_unwritten(self) -> None:
        """Takes back the views of `attach_zeros` that backward did not write to."""
        weights, views = self._weights, self.layout.views.tensors
        for row, version in self._attached_early:
            if weights[row]._grad is views[row] and views[row]._version == version:
                weights[row]._grad = None
        self._attached_early = []

    def zero(self) -> None:
        zero([*self.layout.buffers.flats, *self.layout.buffers.loose])

    def any_detached(self, grads: Column) -> bool:
        """Whether a gradient lies somewhere other than in its view."""
        present = (row for row in self.layout.rows if grads.tensors[row] is not ABSENT)
        return not all(self.layout.buffers.holds(row, grads.tensors[row]) for row in present)

    @torch.inference_mode(False)
    def _lay_out(self, rows: list[int]) -> Layout:
        buffers = FlatBuffers(self._weights, rows, dtypes=self._dtypes)
        return Layout(rows, buffers, Column.of(buffers.views))

    def _fits(self, row: int) -> bool:
        return fits(self.layout.views.tensors[row], self._weights[row], self._dtypes[row])


class CombineOptions(NamedTuple):
    persistent: bool  # the profile's `combine.persistent`
    checks: bool  # `check_combined_tensors`
    defers: bool  # The true gradients may never be needed.


class FlatGrads:
    """The views of one store's gradients, with `combine_grad`.

    Attributes:
        sums: where the settled gradients live, the wide ones first.
        halves: where backward leaves those of the wide rows.
        of_backward: where it leaves all, each with the rows that it serves.
        was_shown: the script has been given the buffers, and may read them at any time.
    """

    def __init__(
        self, weights: list[Tensor], dtypes: Dtypes, options: CombineOptions, lent: bool
    ) -> None:
        self.options, self.was_shown = options, False
        wide = [row for row, dtype in enumerate(dtypes) if dtype]
        rest = [] if lent else [row for row, dtype in enumerate(dtypes) if not dtype]
        self.sums = GradViews(weights, [*wide, *rest], dtypes)
        self.halves = GradViews(weights, wide)
        # Deferred gradients leave the wide sums unused, so they must not share a buffer with them.
        others = GradViews(weights, rest) if options.defers and wide else self.sums
        self.of_backward = [] if lent else [(self.halves, wide), (others, rest)]
        self.kept = [views for views, rows in self.of_backward if rows and options.persistent]
        """Those that backward accumulates into."""

    def zero_if_shown(self) -> None:
        """A buffer that the script has been given should not go on showing cleared gradients."""
        if self.was_shown:
            self.sums.zero()
            self.halves.zero()
