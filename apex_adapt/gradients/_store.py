"""Moves some weights' gradients between autograd's slots and where a script or a step reads them.

Between blocks the gradients are in one of two states:

- *deferred*: nobody has read them, so they wait in the `Ledger` with the factor that they lack.
- *settled*: each is true, and in its slot or, if it is wider than its weight, in its `Gradient`.
"""

from __future__ import annotations

from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..combine._ranks import has_peers
from ..dispatch import _walk
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import GradStats, Scale
from ..weights._weight import Ledger, gradient_of
from ._averaged import Averaged
from ._narrow_sums import NarrowSums
from ._reader import SLOT, GradReader, any_slot, slots_of, zero_grads
from ._views import CombineOptions, FlatGrads


class GradStore:
    """The gradients of `weights`.

    Attributes:
        wide: the rows whose true gradient is wider than the weight.
        slots, sums: read what is in autograd's slots, and the settled gradients.
        flat: None without `combine_grad`.
        narrow: adds to the sums that have only 16 bits.
        is_sent: something that we know of may average the open block's slots.
        may_defer: every weight has a `Gradient`, so a read of `.grad` cannot go unnoticed.
    """

    def __init__(
        self,
        weights: list[Tensor],
        combine: CombineOptions | None = None,
        lent: bool = False,
        narrow: bool = False,
        owns: bool = True,
    ) -> None:
        """
        Args:
            lent: backward leaves the gradients in memory that DDP will use again.
            narrow: unread gradients add up without being widened.
            owns: false for an optimizer outside amp, which reads `.grad` as a script does.
        """
        self.weights, self.slots = weights, GradReader(weights, SLOT if owns else "grad")
        records: list[Any] = list(map(gradient_of, weights)) if owns else [None] * len(weights)
        self._records = list(filter(None, records))
        self._dtypes = [record and record.dtype for record in records]
        self.wide = [row for row, dtype in enumerate(self._dtypes) if dtype]
        self._wide_records = [records[row] for row in self.wide]
        self.sums = self._slots_and_sums = self.slots
        if self.wide:
            self.sums = GradReader([x if x and x.dtype else w for x, w in zip(records, weights)])
            self._slots_and_sums = GradReader([*weights, *self._wide_records])
        self.flat = combine and FlatGrads(weights, self._dtypes, combine, lent)
        self._kept = self.flat.kept if self.flat else []
        self.may_defer = all(records) and not lent
        rows = {id(weight): row for row, weight in reversed(list(enumerate(weights)))}
        self.ledger = Ledger(self, rows)
        self._ledgers = [self.ledger] * len(self._records)
        self._is_on_host = all(_walk.attributes(weights, "is_cpu"))
        self.narrow = NarrowSums()
        self._averaged: Averaged | None = None
        self._stats, self._rescale, self._unscale = GradStats(), Scale(), Scale()
        self._scale: Tensor | None = None  # that of the open block
        self._is_narrow, self._is_shown, self.is_sent = narrow, False, False
        self._defers_sums = False  # What is deferred has been unscaled and widened already.

    def enlist(self) -> None:
        """From now on, the weights look for their gradients here."""
        if _walk.same_objects(_walk.attributes(self._records, "ledger"), self._ledgers):
            return
        moved = []  # to or from the host
        for record in self._records:
            weight, former = record.weight(), record.ledger
            if former is not self.ledger and (former.twins or self.ledger.twins):
                moved.append((record, weight.grad))
                weight.grad = None
            elif former is not self.ledger and former.deferred is not None:
                record.get(weight)
        _walk.set_attributes(self._records, "ledger", self._ledgers)
        for record, grad in moved:
            weight = record.weight()
            if grad is not None and grad.shape == weight.shape:
                device = grad.device if self.ledger.twins else weight.device
                weight.grad = grad.to(device, record.dtype or weight.dtype)

    def any(self) -> bool:
        deferred = self.ledger.deferred
        if deferred is not None and any(map(is_not, deferred.tensors, repeat(ABSENT))):
            return True
        return self._slots_and_sums.any()

    def first_grad(self) -> Tensor | None:
        deferred = self.ledger.deferred
        grads = deferred.tensors if deferred else slots_of(self.sums.holders)
        return next((grad for grad in grads if grad is not ABSENT), None)

    # A backward pass.

    def unless_zeroed(self, overflowed: Tensor) -> Tensor:
        """The flag, or a zero if the script has since filled every gradient with zeros."""
        if self.ledger.deferred is not None or (overflowed.is_cpu and not overflowed):
            return overflowed
        largest = self._stats(self.read()[0], torch.inf, None)
        return overflowed if largest is None else overflowed * largest.any().to(overflowed.device)

    def rescale(self, scale: Tensor | None, overflowed: Tensor | None) -> None:
        """Brings what backward will add to to its `scale`, or to zero if the flag is set."""
        factor, ledger, overflowed = None, self.ledger, self._beside_grads(overflowed)
        stays_narrow = self._is_narrow and not self._defers_sums
        if ledger.deferred is not None and (stays_narrow or not self.wide):
            grads, factor = self._take_deferred()
            self.slots.put(grads.tensors)  # They are still unread.
        else:
            self.settle()
            self._is_shown = True
        if overflowed is not None and overflowed.is_cpu:
            self.wipe(overflowed)
        factor = _product(_unless(overflowed, scale), factor)
        if factor is not None:
            grads = self.slots.read()
            with_graphs = self._take_differentiable(grads)
            self._rescale(factor, x=self.slots.apart(self.slots.read() if with_graphs else grads))
            for row, grad in with_graphs.items():
                self.weights[row]._grad = _times(grad, factor, grad.dtype)

    def note_averaged(self, scale: Tensor | None) -> None:
        """The sums are the same on every rank, and the coming backward adds to each its own."""
        self._averaged = Averaged(self.sums.holders, scale)

    def carry_unsent(self, scale: Tensor | None, overflowed: Tensor | None) -> None:
        """Leaves in the slots what the ranks have yet to average."""
        averaged, self._averaged = self._averaged, None
        wide = averaged.take_out(scale, self.narrow) if averaged else []
        self.narrow.even_out(is_later_round=averaged is not None)
        self.carry(scale, overflowed)
        for holder, part in wide:
            holder._grad = part

    def begin_block(self, scale: Tensor | None, is_sent: bool) -> None:
        self._scale, self.is_sent, self.ledger.in_block = scale, is_sent, True
        for views in self._kept:
            views.attach_zeros(self.narrow.is_aside)

    def carry(
        self, scale: Tensor | None, overflowed: Tensor | None, rows: list[int] | None = None
    ) -> None:
        """Rounds the wide sums into the slots, where a reducer looks for what to average."""
        holders, sums, scaled, scale = self.sums.holders, [], [], _unless(overflowed, scale)
        for row in self.wide if rows is None else rows:
            weight, total = self.weights[row], holders[row]._grad
            if total is None:
                continue
            holders[row]._grad = None
            if total.is_sparse or weight._grad is not None:
                total = total if scale is None else total * scale.to(total.device)
                total = total.to(weight.dtype)
                weight._grad = total if weight._grad is None else _add(weight._grad, total)
            else:
                weight._grad = torch.empty_like(weight)
                sums.append(total)
                scaled.append(weight._grad)
        self._rescale(scale, x=Column.of(sums), out=Column.of(scaled))

    def complete_in_block(self, weight: Tensor) -> None:
        """Puts the sum so far in the slot, if a script that reads `.grad` in a block needs it."""
        is_before_backward = weight._grad is None and _torch.current_graph_task_id() < 0
        may_average_by_hand = not self.is_sent and has_peers()
        if is_before_backward or may_average_by_hand:
            self.narrow.add(weight)
            row = self.ledger.rows[id(weight)]
            if self._dtypes[row] and self.sums.holders[row]._grad is not None:
                self.carry(self._scale, None, [row])

    def forget_in_block(self, weight: Tensor) -> None:
        self.narrow.forget(weight)

    def end_backward(self) -> None:
        """Comes after any averaging."""
        for views in self._kept:
            views.detach_unwritten()
        self.narrow.finish()

    def close(
        self, inv_scale: Tensor | None, found_inf: Tensor | None, defers: bool, hides: bool
    ) -> None:
        """Unscales and checks what is in the slots.

        With `hides`, unread gradients go to the ledger, so that a clip can be left pending on them.
        With `defers` as well, they are only checked, and the inverse scale is left pending too.
        The caller must then replace `ledger.factor` with a tensor that will not change.
        """
        ledger, flat = self.ledger, self.flat
        hides &= self.may_defer and not (self._is_shown or (flat and flat.was_shown))
        grads, self._is_shown = self.slots.read(is_fresh=True), False
        hides &= not grads.survey.has_opaque
        self._defers_sums = not defers
        for views in self._kept:
            if (hides and defers) or (flat and views is not flat.sums):  # or the unscale gathers
                grads = views.gather(self.slots, grads)
        if hides and defers:
            ledger.norms = self._stats(grads, 2.0, inv_scale, found_inf)
            ledger.factor, ledger.deferred = inv_scale, grads
            self.slots.drop()
        else:
            self._add_to_sums(grads, inv_scale, found_inf)
            if hides:
                ledger.deferred = self.sums.read(is_fresh=True)
                self.sums.drop()
        ledger.in_block = False

    # Between the passes.

    def settle(self) -> None:
        ledger = self.ledger
        if ledger.in_block:
            return
        with torch.inference_mode(False):
            if ledger.deferred is not None:
                grads, factor = self._take_deferred()
                if self._defers_sums:
                    self.sums.put(grads.tensors)
                    self.multiply(factor)
                else:
                    self.slots.put(grads.tensors)
                    self._add_to_sums(self.slots.read(is_fresh=True), factor, None)
            elif self.wide and any(self.weights[row]._grad is not None for row in self.wide):
                self._add_to_sums(self.slots.read(), None, None)  # A plain backward left these.

    def read(self) -> tuple[Column, Tensor | None]:
        """The gradients as they are kept, and the factor that makes them true."""
        ledger = self.ledger
        if ledger.deferred is None:
            self.settle()
            return self.sums.read(), None
        if ledger.deferred.layout is None:  # The script has dropped some.
            ledger.deferred = Column.of(ledger.deferred.tensors)
        return ledger.deferred, ledger.factor

    def multiply(self, factor: Tensor | None) -> None:
        """Multiplies the settled gradients."""
        if factor is not None:
            self._rescale(factor, x=self.sums.read_for_writing())

    def wipe(self, overflowed: Tensor) -> None:
        """Zeroes the gradients if the flag is set, with no sync."""
        overflowed = self._beside_grads(overflowed)
        if overflowed.is_cpu and overflowed:
            self.zero(set_to_none=False)
        elif not overflowed.is_cpu:
            self.settle()
            self.multiply(_unless(overflowed, None))

    def zero(self, set_to_none: bool) -> None:
        ledger = self.ledger
        self.end_accumulation()
        if set_to_none:
            if ledger.deferred is None:  # or else they are all there
                self._slots_and_sums.drop()
            ledger.deferred = ledger.factor = ledger.norms = None
            self._is_shown = False
        elif ledger.deferred is not None:
            zero_grads(ledger.deferred.tensors)
            ledger.factor = ledger.norms = None
        else:
            self._slots_and_sums.zero()
        if self.flat:
            self.flat.zero_if_shown()

    def end_accumulation(self) -> None:
        self.narrow.clear()
        self._averaged = None

    def _beside_grads(self, flag: Any) -> Any:
        return flag.cpu() if flag is not None and self._is_on_host else flag

    def _take_deferred(self) -> tuple[Column, Tensor | None]:
        ledger, taken = self.ledger, self.read()
        ledger.deferred = ledger.factor = ledger.norms = None
        return taken

    def _take_differentiable(self, grads: Column) -> dict[int, Tensor]:
        """Removes what `create_graph=True` has left in the slots. Our kernels record no graph."""
        flags = _walk.attributes(grads.tensors, "requires_grad")
        taken = dict(compress(enumerate(grads.tensors), flags)) if any(flags) else {}
        for row in taken:
            self.weights[row]._grad = None
        return taken

    def _add_to_sums(self, grads: Column, factor: Tensor | None, found_inf: Tensor | None) -> None:
        """Settles `grads`, which are in the slots: each sum becomes itself + grad * factor."""
        if with_graphs := self._take_differentiable(grads):
            self._add_to_sums(self.slots.read(), factor, found_inf)
            self._stats(Column.of([x.detach() for x in with_graphs.values()]), 2.0, None, found_inf)
            for row, grad in with_graphs.items():
                holder = self.sums.holders[row]
                with torch.enable_grad():
                    grad = _times(grad, factor, self._dtypes[row] or grad.dtype)
                    holder._grad = grad if holder._grad is None else _add(holder._grad, grad)
            return
        if len(self.wide) < len(self.weights):
            grads = self.slots.apart(grads)
        if not (self.wide or self.flat):
            if factor is not None:
                self._unscale(factor, found_inf, x=grads)
            elif found_inf is not None:
                self._stats(grads, torch.inf, None, found_inf)
            return
        sums = slots_of(self.sums.holders)
        adds = any_slot(self._wide_records)
        if grads.survey.has_opaque or (adds and any(_walk.attributes(sums, "is_sparse"))):
            grads = self._add_sparse(grads, sums, factor, found_inf)
        views = self.flat.sums.fit(grads) if self.flat else None
        out, addend = list(views.tensors) if views else [ABSENT] * len(sums), [ABSENT] * len(sums)
        for row in grads.present():
            if self._dtypes[row]:
                addend[row] = sums[row]
                if out[row] is ABSENT:
                    out[row] = sums[row]
                if out[row] is ABSENT:
                    out[row] = torch.empty_like(grads.tensors[row], dtype=self._dtypes[row])
            if out[row] is not ABSENT:
                sums[row] = out[row]
        columns = {"x": grads, "out": Column.of(out)}
        if adds:
            columns["addend"] = Column.of(addend)
        self._unscale(factor, found_inf, **columns)
        self.slots.drop()
        self.sums.put(sums)
        if self.flat:
            self.flat.sums.zero_idle(sums)

    def _add_sparse(
        self, grads: Column, sums: list[Tensor], factor: Tensor | None, found_inf: Tensor | None
    ) -> Column:
        """Settles the wide rows with a sparse side into `sums`, and returns the other gradients."""
        rest = list(grads.tensors)
        for row in self.wide:
            if rest[row] is not ABSENT and (rest[row].is_sparse or sums[row].is_sparse):
                new, rest[row] = rest[row].to(self._dtypes[row], copy=True), ABSENT
                new = new.coalesce() if new.is_sparse else new
                Scale()(factor, found_inf, x=Column.of([new]))
                sums[row] = new if sums[row] is ABSENT else _add(sums[row], new)
        return Column.of(rest)


@torch.enable_grad()
def _times(grad: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    return grad.to(dtype) if factor is None else grad.to(dtype) * factor.to(grad.device, copy=True)


def _add(first: Tensor, second: Tensor) -> Tensor:
    total = second + first if first.is_sparse else first + second
    return total.coalesce() if total.is_sparse else total


def _unless(overflowed: Tensor | None, scale: Tensor | None) -> Tensor | None:
    """`scale`, or on a device whose flag is set a zero, which wipes out an inf too."""
    if overflowed is None or overflowed.is_cpu:
        return scale
    return (torch.ones_like(overflowed) if scale is None else scale).masked_fill(overflowed != 0, 0)


def _product(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first * second
