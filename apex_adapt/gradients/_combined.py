"""`combine_grad`: which of an optimizer's tensors live in flat buffers, and Ascend's getters."""

from __future__ import annotations

import warnings
from typing import Callable, Collection, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..combine._flat import FlatBuffers
from ..combine._grad_views import GradViews
from ._masters import Alias
from ._reader import Grads
from ._rows import Rows

Flats = List[Optional[Tensor]]
_EMPTY_KIND: Sequence[Tensor | None] = (None,)


class CombineOptions(NamedTuple):
    persistent: bool  # the profile's `combine.persistent`
    checks: bool  # `check_combined_tensors`


class _FlatParams(NamedTuple):
    rows: list[int]
    buffers: FlatBuffers
    alias: Alias
    state: dict[str, FlatBuffers]  # by slot


class Combined:
    """The flat buffers of `combine_grad`. `views` are those of the optimizer's own gradients.

    With `persistent`, backward accumulates straight into the buffers, and a fused optimizer's
    parameters and state lie in buffers of the same layout.

    Attributes:
        model_views: where the model's gradients live, each with the rows that it serves.
    """

    def __init__(
        self, rows: Rows, views: GradViews, options: CombineOptions, defers: bool, ddp_owns: bool
    ) -> None:
        self._rows, self._views, self._options = rows, views, options
        self._half_views = GradViews(rows.weights, rows.weights, rows.mastered)
        # Deferred gradients leave the masters' unused, so they must not share a buffer with them.
        apart = defers and rows.mastered
        plain = GradViews(rows.weights, rows.weights, rows.plain) if apart else views
        both = [(self._half_views, rows.mastered), (plain, rows.plain)]
        self.model_views = [] if ddp_owns else both
        self._params: _FlatParams | None = None
        self._was_shown = False

    def before_backward(self) -> None:
        if self._options.persistent:
            for views, _ in self.model_views:
                views.attach_zeros()

    def after_backward(self) -> None:
        if self._options.persistent:
            for views, _ in self.model_views:
                views.detach_unwritten()

    def gather_halves(self, served: Collection[int]) -> None:
        """A 16-bit gradient that arrived on its own gets its view.

        One of `served` stays, or the optimizer that watches it would take the move for an edit.
        """
        if self._options.persistent and self.model_views and self._rows.mastered:
            grads = self._rows.model_reader.read()
            self._half_views.gather(self._rows.without(grads, served) if served else grads)

    def gather_scaled(self) -> None:
        for views, _ in self.model_views:
            if views.rows:
                views.gather(self._rows.model_reader.read())

    def zero_if_shown(self) -> None:
        """A buffer that the user has been given should not go on showing cleared gradients."""
        if self._was_shown:
            self._views.zero()
            self._half_views.zero()

    def before_step(self, grads: Grads, scaled: bool, fused: bool) -> bool:
        """Returns whether any gradient was moved."""
        if self._options.persistent and fused:
            self._flat_params()
        if not self._options.checks:
            return False
        if self._params is not None:
            self._recombine_params(self._params)
        return not scaled and self._recombine_grads(grads)

    def state_buffers(self, slot: str) -> FlatBuffers | None:
        if not self._options.persistent:
            return None
        flat = self._flat_params()
        if slot not in flat.state:
            flat.state[slot] = FlatBuffers(self._rows.params, flat.rows, _at_least_fp32)
        return flat.state[slot]

    def combined_rows(self) -> list[int]:
        """Empty until the first gradients have arrived."""
        of_model = [row for views, _ in self.model_views for row in views.layout.rows]
        return self._views.layout.rows or of_model

    def grads(self, of_model: bool, masks: bool) -> Flats:
        """Nothing may be pending on the gradients."""
        self._was_shown = True
        grads = self._rows.reader.read()
        if not self._recombine_grads(grads):
            self._views.gather(grads)  # This zeroes the slot of a gradient that was dropped.
        first = self._views
        if of_model and self._rows.mastered:
            first = self._half_views
            first.gather(self._rows.model_reader.read())
        pick = FlatBuffers.masks if masks else FlatBuffers.spans
        return self._by_kind(pick, first.layout.buffers, self._views.layout.buffers)

    def params(self, of_model: bool) -> Flats:
        buffers = self._recombine_params(self._flat_params()).buffers
        self._rows.masters.show(as_plain_tensors=True)
        return self._by_kind(FlatBuffers.spans, None if of_model else buffers, buffers)

    def cover(self, rows: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        """The parts of the buffers that hold these rows' parameters, and their gradients."""
        return self._flat_params().buffers.cover(rows), self._views.layout.buffers.cover(rows)

    def _by_kind(
        self,
        pick: Callable[[FlatBuffers, Sequence[int]], list[Tensor]],
        of_mastered: FlatBuffers | None,
        of_plain: FlatBuffers,
    ) -> Flats:
        """Ascend's order: the masters' kind if there are any, then the rest; None for an empty."""
        kinds = [pick(of_plain, self._rows.plain)]
        if self._rows.mastered:
            kinds.insert(0, pick(of_mastered, self._rows.mastered) if of_mastered else [])
        return [flat for kind in kinds for flat in kind or _EMPTY_KIND]

    def _flat_params(self) -> _FlatParams:
        if self._params is None or self._params.rows != self.combined_rows():
            return self._flatten_params()
        return self._params

    def _flatten_params(self) -> _FlatParams:
        rows, masters, combined = self._rows, self._rows.masters, self.combined_rows()
        masters.adopt_weights()
        buffers = FlatBuffers(rows.params, combined)
        buffers.move_in(rows.params)
        masters.mark_equal()
        if self._options.persistent:
            halves = [row for row in combined if rows.weights[row] is not rows.params[row]]
            FlatBuffers(rows.weights, halves).move_in(rows.weights)
        self._params = _FlatParams(combined, buffers, Alias(buffers.flats, masters.links), {})
        return self._params

    def _recombine_params(self, flat: _FlatParams) -> _FlatParams:
        if all(flat.buffers.holds(row, self._rows.params[row]) for row in flat.rows):
            return flat
        self._report("param")
        return self._flatten_params()

    def _recombine_grads(self, grads: Grads) -> bool:
        detached = self._views.any_detached(grads)
        if detached:
            self._report("grad")
        moves = detached or not self._views.layout.rows
        if moves:
            self._views.gather(grads)
        return moves

    def _report(self, kind: str) -> None:
        if self._options.checks:
            warnings.warn(
                f"Combined {kind} has been destroyed: a tensor was replaced, or moved out of its "
                "flat buffer. It has been combined again, and no value was lost.",
                stacklevel=2,
            )


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
