"""Keeps the masters' gradients true to what is done to the model's.

After a `scale_loss` block a 16-bit `.grad` stays behind, still scaled. It is watched because
clearing it, as `model.zero_grad()` does, must clear the master's gradient too.
"""

from __future__ import annotations

import warnings
from typing import Collection, Sequence

import torch
from torch import Tensor

from ..dispatch._column import ABSENT, Column
from ..dispatch._router import Scale, all_zero
from ._reader import any_grad, drop_grads, zero_grads
from ._rows import Rows
from ._snapshot import Change, Snapshot


class MasterGrads:
    """`shared` holds the ids of weights that another optimizer has too, and may still need.

    Attributes:
        filled: false only if we have given no master a gradient since they were last dropped.
    """

    def __init__(self, rows: Rows, shared: Collection[int]) -> None:
        self._rows, self._shared = rows, shared
        self.filled = any_grad(rows.masters.tensors)
        self._carry = Scale()

    def any(self) -> bool:
        return bool(self.filled or self._shared) and any_grad(self._rows.masters.tensors)

    def sums(self) -> Column:
        """The masters' gradients, to which a new block's are added."""
        column = [ABSENT] * len(self._rows.params)
        for row in self._rows.mastered:
            grad = self._rows.params[row].grad
            column[row] = ABSENT if grad is None else grad
        return Column.of(column)

    def drop(self, shared_too: bool) -> None:
        masters = self._rows.masters
        if self._shared and not shared_too:
            pairs = zip(masters.weights, masters.tensors)
            drop_grads([master for weight, master in pairs if id(weight) not in self._shared])
        else:
            drop_grads(masters.tensors)
        self.filled = False

    def follow(self, changes: Sequence[Change], consumed: bool, plain_backward: bool) -> None:
        """Does to the masters' gradients what these changes did to the model's.

        With `consumed`, the earlier gradients were stepped on or cleared, so a new one is unscaled.
        """
        self.filled = True
        for row, grad, _, had_grad in changes:
            master, weight = self._rows.params[row], self._rows.weights[row]
            if master is weight:
                continue
            # Another optimizer's block also changes a shared gradient, and has served the master.
            is_ours = plain_backward or id(weight) not in self._shared
            if grad is ABSENT:
                master.grad = None
            elif is_ours and (consumed or not had_grad):
                master.grad = grad.detach().to(master.device, master.dtype, copy=True)
            elif all_zero([grad]):
                if consumed and master.grad is None:
                    master.grad = torch.zeros_like(master)
                zero_grads([master])
            elif is_ours:
                warnings.warn(_IGNORED_EDIT, stacklevel=2)

    def start_afresh(self, snapshot: Snapshot, plain_backward: bool) -> list[tuple[Tensor, Tensor]]:
        """Drops what is left after a step or a clearing, before the next block.

        Returns the weights whose gradients were zeroed in place, with those zeros. They should go
        back, because to an optimizer a gradient of zero is not the same as none.
        """
        rows, zeroed = self._rows, []
        if any_grad(rows.masters.weights):
            grads = rows.model_reader.read()
            changes = {change.row: change for change in snapshot.changes(grads)}
            suspects = []
            for row in rows.mastered:
                weight, grad = rows.weights[row], grads.tensors[row]
                followed = rows.params[row].grad is not None and id(weight) not in self._shared
                if grad is not ABSENT and (row in changes or followed):
                    zeroed.append((weight, grad))
                    if plain_backward or (row in changes and not changes[row].in_place):
                        suspects.append(grad)
            if not all_zero(suspects):
                warnings.warn(_DISCARDED, stacklevel=2)
            zero_grads([weight for weight, _ in zeroed])
        if self.filled:
            self.drop(shared_too=False)
        return zeroed

    def mark_idle_sums(self) -> bool:
        """Gives a zero `.grad` to weights that sat this block out, so that clearing it shows."""
        masters = self._rows.masters
        pairs = zip(masters.weights, masters.tensors)
        idle = [(w, m.grad) for w, m in pairs if w.grad is None and m.grad is not None]
        for weight, total in idle:
            weight.grad = torch.zeros_like(total, dtype=weight.dtype)
        return bool(idle)

    def split_off_sparse(
        self, columns: dict[str, Column], factor: Tensor | None, found_inf: Tensor | None
    ) -> None:
        """Unscales sparse gradients into their masters, and leaves `columns` all dense."""
        rows, grads, sums = self._rows, columns["x"].tensors, columns.get("addend")
        sparse = [row for row in rows.mastered if grads[row].is_sparse]
        for row in sparse:
            master = rows.params[row]
            total = grads[row].to(master.device, master.dtype, copy=True).coalesce()
            Scale()(factor, found_inf, x=Column.of([total]))
            if sums is not None and master.grad is not None:
                total = master.grad + total
            master.grad = total.coalesce() if total.is_sparse else total
        columns["x"] = rows.without(columns["x"], {id(rows.weights[row]) for row in sparse})
        if sums is not None and any(total.is_sparse for total in sums.tensors):
            pairs = zip(columns["x"].tensors, sums.tensors)
            columns["addend"] = Column.of(g if g is ABSENT else s.to_dense() for g, s in pairs)

    def carry_into_model(self, scale: Tensor, served: Collection[int]) -> None:
        """Moves the sums back to the model's `.grad`, where DDP will look for what to reduce."""
        sums = self._rows.without(self.sums(), served)
        scaled = [ABSENT] * len(sums.tensors)
        for row in sums.present():
            weight, total = self._rows.weights[row], sums.tensors[row]
            self._rows.params[row].grad = None
            if total.is_sparse:
                weight.grad = (total * scale.item()).to(weight.dtype)
                sums.tensors[row] = ABSENT
            else:
                weight.grad = scaled[row] = torch.empty_like(weight)
        self._carry(scale, x=Column.of(sums.tensors), out=Column.of(scaled))


_IGNORED_EDIT = (
    "a model's .grad was changed after amp.scale_loss, which has no effect on the update: with "
    "master weights that tensor is still scaled, and the optimizer reads the master's. Run every "
    "backward in a scale_loss block, and edit or clip amp.master_params(optimizer)."
)
_DISCARDED = (
    "the model had gradients from outside this optimizer's amp.scale_loss blocks. Their scale is "
    "unknown, so they were discarded. Call zero_grad() first, or run that backward in a block."
)
