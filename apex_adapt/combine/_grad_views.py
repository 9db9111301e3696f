"""Makes gradients views of flat buffers that last from step to step.

A gradient gets there in one of two ways. It is gathered by the pass that unscales it, which costs
no extra traffic. Or its view is attached before backward, which costs a zeroing and an accumulate
but no launch per tensor. Either way a parameter without a gradient keeps `None`.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import Tensor

from ..dispatch import _walk
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import Scale
from ._flat import FlatBuffers, fits, zero


class Layout(NamedTuple):
    rows: list[int]  # those that have a view
    buffers: FlatBuffers
    views: Column


class _Fit(NamedTuple):
    """The rows that have a dense gradient, in one layout of the gradients."""

    grad_layout: object
    layout: Layout
    rows: list[int]
    owners: list[Tensor]
    views: list[Tensor]


class GradViews:
    """A view for the gradient of `owners[row]`, for each of `rows` that `weights[row]` needs."""

    def __init__(self, owners: list[Tensor], weights: list[Tensor], rows: Sequence[int]) -> None:
        self.rows = rows
        self.sparse: set[int] = set()
        self._owners, self._weights = owners, weights
        self.layout = self._lay_out([])
        self._fit = _Fit(None, self.layout, [], [], [])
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
        self.sparse = self.sparse.union(present).difference(dense)
        self._used.update(dense)
        layout = self.reserve()
        owners, views = ([x[row] for row in dense] for x in (self._owners, layout.views.tensors))
        self._fit = _Fit(grads.layout, layout, dense, owners, views)
        return layout.views

    def reserve(self) -> Layout:
        """Makes sure of a view for each parameter that may get a dense gradient."""
        wanted = [
            row
            for row in self.rows
            if (self._weights[row].requires_grad or row in self._used) and row not in self.sparse
        ]
        layout = self.layout
        if layout.views.moved() or wanted != layout.rows or not all(map(self._fits, wanted)):
            self.layout = self._lay_out(wanted)
        return self.layout

    def attach(self) -> None:
        """Points `.grad` at the views that were just filled, and zeroes the unattached ones."""
        fit = self._fit
        _walk.set_attributes(fit.owners, "grad", fit.views)
        if len(fit.rows) < len(self._used):
            idle = sorted(self._used.difference(fit.rows, self.sparse))
            zero([fit.layout.views.tensors[row] for row in idle if self._owners[row].grad is None])

    def gather(self, grads: Column) -> None:
        """Copies the gradients into their views, as they are."""
        views = self.fit(grads)
        if any(grads.tensors[row] is not views.tensors[row] for row in self._fit.rows):
            self._gather(x=grads, out=views)
        self.attach()

    def attach_zeros(self) -> None:
        """Comes before backward, so that it accumulates straight into the buffers."""
        owners, (rows, _, column) = self._owners, self.layout
        if column.moved():
            return
        # A parameter's first gradient arrives on its own, since it may turn out to be sparse.
        empty = [row for row in rows if owners[row].grad is None]
        ready = [row for row in empty if row in self._used and owners[row] is self._weights[row]]
        ready = [row for row in ready if self._fits(row)]
        views = column.tensors
        if ready and len(empty) == len(rows):
            self.zero()
        else:
            zero([views[row] for row in ready])
        self._attached_early = [(row, views[row]._version) for row in ready]
        for row in ready:
            owners[row].grad = views[row]

    def detach_unwritten(self) -> None:
        """Takes back the views of `attach_zeros` that backward did not write to."""
        owners, views = self._owners, self.layout.views.tensors
        for row, version in self._attached_early:
            if owners[row].grad is views[row] and views[row]._version == version:
                owners[row].grad = None
        self._attached_early = []

    def zero(self) -> None:
        zero([*self.layout.buffers.flats, *self.layout.buffers.loose])

    def any_detached(self, grads: Column) -> bool:
        """Whether a gradient lies somewhere other than in its view."""
        present = (row for row in self.layout.rows if grads.tensors[row] is not ABSENT)
        return not all(self.layout.buffers.holds(row, grads.tensors[row]) for row in present)

    def _lay_out(self, rows: list[int]) -> Layout:
        buffers = FlatBuffers(self._owners, rows)
        return Layout(rows, buffers, Column.of(buffers.views))

    def _fits(self, row: int) -> bool:
        return fits(self.layout.views.tensors[row], self._owners[row])
