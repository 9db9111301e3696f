"""`combine_grad` for a script: Ascend's getters, and the flat buffers of parameters and state."""

from __future__ import annotations

import warnings
from typing import Callable, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..combine._flat import FlatBuffers
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import Scale
from ..weights._masters import FlatMasters
from ._rows import Rows
from ._store import GradStore
from ._views import FlatGrads

Flats = List[Optional[Tensor]]
_EMPTY_KIND: Sequence[Tensor | None] = (None,)


class _FlatParams(NamedTuple):
    rows: list[int]
    buffers: FlatBuffers
    masters: FlatMasters
    state: dict[str, FlatBuffers]  # by slot


class Combined:
    """With `persistent`, a fused optimizer's parameters and state are laid out as its gradients."""

    def __init__(self, rows: Rows, store: GradStore, flat: FlatGrads) -> None:
        self._rows, self._store, self._flat = rows, store, flat
        self._params: _FlatParams | None = None

    def before_step(self, fused: bool) -> None:
        options = self._flat.options
        if options.persistent and fused:
            self._flat_params()
        if options.checks and self._params is not None:
            self._recombine_params(self._params)
        if options.checks and self._store.ledger.deferred is None:
            self._gather_grads()

    def state_buffers(self, slot: str) -> FlatBuffers | None:
        if not self._flat.options.persistent:
            return None
        flat = self._flat_params()
        if slot not in flat.state:
            flat.state[slot] = FlatBuffers(self._rows.params, flat.rows, _at_least_fp32)
        return flat.state[slot]

    def combined_rows(self) -> list[int]:
        """Empty until the first gradients have arrived."""
        of_backward = [row for views, _ in self._flat.of_backward for row in views.layout.rows]
        return self._flat.sums.layout.rows or of_backward

    def grads(self, of_model: bool, masks: bool, inv_scale: Tensor | None) -> Flats:
        """The gradients must be settled. The model's are the masters', scaled and rounded again."""
        flat, grads = self._flat, self._gather_grads()
        flat.was_shown, first = True, flat.sums
        if of_model and self._rows.mastered:
            first, wide = flat.halves, set(flat.halves.rows)
            sums = Column.of(x if row in wide else ABSENT for row, x in enumerate(grads.tensors))
            Scale()(None if inv_scale is None else 1 / inv_scale, x=sums, out=first.fit(sums))
            first.zero_idle(sums.tensors)
        pick = FlatBuffers.masks if masks else FlatBuffers.spans
        return self._by_kind(pick, first.layout.buffers, flat.sums.layout.buffers)

    def params(self, of_model: bool) -> Flats:
        buffers = self._recombine_params(self._flat_params()).buffers
        self._rows.masters.watch()
        return self._by_kind(FlatBuffers.spans, None if of_model else buffers, buffers)

    def cover(self, rows: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        """The parts of the buffers that hold these rows' parameters, and their gradients."""
        return self._flat_params().buffers.cover(rows), self._flat.sums.layout.buffers.cover(rows)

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
        with masters.stepping():
            buffers.move_in(rows.params)
        masters.mark_equal()
        if self._flat.options.persistent:
            halves = [row for row in combined if rows.weights[row] is not rows.params[row]]
            FlatBuffers(rows.weights, halves).move_in(rows.weights)
        self._params = _FlatParams(
            combined, buffers, FlatMasters(buffers.flats, masters.records), {}
        )
        return self._params

    def _recombine_params(self, flat: _FlatParams) -> _FlatParams:
        if all(flat.buffers.holds(row, self._rows.params[row]) for row in flat.rows):
            return flat
        self._report("param")
        return self._flatten_params()

    def _gather_grads(self) -> Column:
        grads, _ = self._store.read()
        if self._flat.sums.any_detached(grads):
            self._report("grad")
        return self._flat.sums.gather(self._store.sums, grads)

    def _report(self, kind: str) -> None:
        if self._flat.options.checks:
            warnings.warn(
                f"Combined {kind} has been destroyed: a tensor was replaced, or moved out of its "
                "flat buffer. It has been combined again, and no value was lost.",
                stacklevel=2,
            )


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
