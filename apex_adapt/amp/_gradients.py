"""An optimizer's gradients under loss scaling.

During a `scale_loss` block the model's `.grad` holds the sum so far at the current scale, less what
already lies in the masters' gradients. After the block the gradients are in one of two states:

- *unscaled*: the optimizer's parameters hold the true values;
- *held*, after `delay_unscale` or `defer_unscale`: the model's `.grad` is still scaled, and `_held`
  is the factor that it is owed.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Collection
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..combine._flat import FlatBuffers
from ..combine._ranks import Group, has_peers, share_flag
from ..dispatch._column import Column
from ..dispatch._router import Scale, all_zero
from ..gradients._masters import count_step
from ..optimizers._engine import runs_on_engine
from ..optimizers._gradients import Gradients, Update
from ..optimizers._watch import Grads, Stamp, any_grad, drop_grads, zero_grads
from . import _ddp, _model
from ._averaging import AVERAGED_TWICE, Averager
from ._combined import Combined, Flats
from ._forward import before_next_forward
from ._master_grads import MasterGrads
from ._overflow import Overflows
from ._rows import Rows
from ._scaler import LossScaler
from ._state import Call
from ._swap import swap_in_masters

_alive: WeakSet[ScaledGradients] = WeakSet()


def holders_of_grads(weights: list[Tensor]) -> list[Tensor]:
    """For each weight, the tensor whose `.grad` a step would go by: itself, or its master."""
    holders = {id(weight): weight for weight in weights}
    for gradients in _alive:
        rows = gradients.rows
        if gradients.is_complete and not holders.keys().isdisjoint(map(id, rows.trained)):
            gradients.settle()
            holders.update(zip(map(id, rows.trained), rows.params))
    return [holders[id(weight)] for weight in weights]


class ScaledGradients(Gradients):
    _manages_storage = True  # it may swap masters in, and move tensors into flat buffers

    def __init__(self, optimizer: Optimizer, call: Call) -> None:
        super().__init__(optimizer)
        options = call.options
        self.call = call
        self.fused = runs_on_engine(optimizer)
        lazy = options.master_weights and not getattr(optimizer, "materialize_master_grads", True)
        self.defers = self.fused and bool(options.defer_unscale or lazy)
        self.overflows = Overflows()
        self.shared: set[int] = set()  # the ids of parameters that another optimizer has too
        self._master_grads = MasterGrads(Rows([], self._reader), self.shared)
        self._held: Tensor | None = None
        self._delayed = False  # held, and not yet checked for overflow
        self._held_norms: Tensor | None = None  # the partial 2-norms that the check left
        self._spent = True  # stepped on or cleared since the last block
        self._interrupted = False  # an exception cut the exchange with the other ranks short
        self._repeats = False  # a step now would be the second on these gradients
        self._in_block = False
        self._layout: object = None  # of the gradients that were last unscaled
        self.ddp = _ddp.Wrappers()
        self._rescale, self._unscale = Scale(), Scale()
        self._track(self._param_lists())
        _alive.add(self)

    @property
    def is_complete(self) -> bool:
        """Whether a step could follow, with no block open or still to come."""
        return not (self._in_block or self._delayed)

    @property
    def uninformed(self) -> list[Group]:
        """The groups whose other ranks must be told of an overflow."""
        return [*self.ddp.uninformed(), *self.rows.shard_groups]

    def awaits_reduction(self) -> bool:
        """Whether the last backward was kept to this rank. FSDP2 then sets no `.grad`."""
        if self.rows.shard_groups and not any_grad(self.rows.trained):
            return True
        return self.ddp.await_reduction()

    def review(self) -> None:
        """Catches up with whatever was done to the gradients since the last block."""
        self.refresh()
        if self.ddp.meet(self.rows.trained):
            self._combine()
        if self._averager and self.ddp:
            raise RuntimeError(AVERAGED_TWICE)
        if self.ddp.own_grads and self._held is not None and self._stamp is not None:
            self._restamp(self.rows.reader.read())  # DDP moves them when it rebuilds its buckets
        if self._spent:
            if self._held is not None and any_grad(self.rows.trained):
                self._forget_if_replaced(self.rows.reader.read())
        elif not (self._delayed and any_grad(self.rows.trained)):
            self._current()
        elif self._master_grads.any():
            self._master_grads.follow_model(spent=False)
        if self._clip is not None and self._held is None:
            self.settle()

    def open_block(self, scaler: LossScaler, done: Collection[int]) -> None:
        """Brings the sum so far to the scale of the coming backward.

        `done` has the ids of the parameters that another optimizer of this block has served.
        """
        rows, masters, owed = self.rows, self._master_grads, self._factor()
        zeroed = masters.make_way(self._spent, done) if self._spent or owed is None else {}
        if not (any_grad(rows.trained) or masters.any()):
            self.overflows.disarm()
        else:
            self._rescale_sums(scaler, owed, done)
        for row, grad in zeroed.items():
            if rows.trained[row].grad is None:
                rows.trained[row].grad = grad
        self._forget()
        self._release()
        self._spent, self._in_block = False, True
        self._repeats = False
        self._combined.lend()

    def start_exchange(self, overlap: bool) -> None:
        """Comes before a backward pass whose gradients are to be averaged over the ranks."""
        if self._averager:
            self._averager.start(overlap and not self.shared)

    def end_exchange(self, complete: bool) -> None:
        if self._averager:
            self._interrupted = not complete
            (self._averager.finish if complete else self._averager.abandon)()

    def close_block(
        self, scaler: LossScaler, found_inf: Tensor | None, delay: bool, done: Collection[int]
    ) -> None:
        """Unscales the gradients or holds them, and checks them unless `delay`."""
        self._in_block = False
        self._combined.recall()
        if delay:
            self._held, self._delayed = scaler.inv_scale.clone(), True
            if self._master_grads.any():
                self._master_grads.mark_idle_sums()
                self._master_grads.watch(Stamp(self.rows.reader.read()), filled=True)
        elif self.defers and not self._master_grads.any():
            self._combined.gather_held()
            grads = self.rows.reader.read()
            self._held = scaler.inv_scale.clone()
            self._held_norms = self._stats(grads, 2.0, self._held, found_inf)
            self._stamp = Stamp(grads)
            self._master_grads.watch(self._stamp, filled=False)
        elif not scaler.is_one or found_inf is not None or self._combined.homes.rows:
            self._unscale_now(scaler.inv_scale, found_inf, done)

    def settle(self) -> None:
        self._current()
        if self._held is None:
            super().settle()
        else:
            self._unscale_now(self._factor(), None, ())
            self._forget()

    def expose(self) -> None:
        """The user is about to look at the optimizer's gradients."""
        self.refresh()
        if self._in_block:
            return
        if self._spent:  # then it may be the weights that they want
            self.rows.masters.show(as_plain_tensors=False)
        if self._held is None:
            self._master_grads.follow_model(self._spent)
        elif not (self._delayed or self._spent):
            self.settle()

    def combined_grads(self, of_model: bool, masks: bool) -> Flats:
        self.refresh()
        if not self._combined.is_ready():
            return []
        self.settle()
        flats = self._combined.grads(self._reader.read(), of_model, masks)
        self._master_grads.watch(Stamp(self.rows.reader.read()), filled=False)
        return flats

    def combined_params(self, of_model: bool) -> Flats:
        self.refresh()
        return self._combined.params(of_model) if self._combined.is_ready() else []

    def take(self) -> Update:
        if self._interrupted:
            raise RuntimeError(
                "an exception ended the last amp.scale_loss block before its gradients had been "
                "averaged over the ranks. Call optimizer.zero_grad() to drop them."
            )
        grads = self._current()
        self.overflows.demand_verdicts()
        if self._repeats:
            self._judge_again(grads)
        if self._combined.prepare_step(grads, self._held is not None, self.fused):
            grads = self._reader.read()
            self._stamp = self._stamp and Stamp(grads)
        return Update(grads, self._factor(), self.overflows.skip)

    def finish(self) -> None:
        count_step()
        self._clip, self._spent, self._repeats = None, True, True
        if self._held is None:
            self._master_grads.drop(shared_too=False)
            self._forget()
        if self.rows.mastered:  # `optimizer.zero_grad` will most likely make that unnecessary
            before_next_forward(self._release)
        else:
            self._release()
        self.overflows.end_step()

    def zero(self, set_to_none: bool) -> None:
        self.refresh()
        self._forget()
        self._spent, self._repeats, self._interrupted = not self._in_block, False, False
        if self._averager:
            self._averager.is_behind = False
        self._master_grads.drop(shared_too=True)
        if set_to_none:
            self._master_grads.forget()
        self._release()
        (drop_grads if set_to_none else zero_grads)(self.rows.trained)
        self._combined.zero_exposed()
        self.overflows.disarm()

    def require_model_grads(self) -> None:
        if self.rows.mastered:
            raise RuntimeError(
                "with master weights, the model's gradients are not what the optimizer applies. "
                "Use clip_optimizer_grad_norm_fused."
            )

    def targets(self) -> dict[str, Column]:
        return self.rows.targets()

    def state_buffers(self, slot: str) -> FlatBuffers | None:
        return self._combined.state_buffers(slot)

    def _track(self, lists: list[list[Tensor]]) -> None:
        if self.call.options.master_weights and self._manages_storage:
            swap_in_masters(self._optimizer)
            _model.watch_masters()
        super()._track(lists)
        self.rows = self._master_grads.rows = Rows(self.params, self._reader)
        self._combine()
        for other in _alive - {self}:
            overlap = set(map(id, self.params)).intersection(map(id, other.params))
            self.shared |= overlap
            other.shared |= overlap

    def _rescale_sums(self, scaler: LossScaler, owed: Tensor | None, done: Collection[int]) -> None:
        rows, skip = self.rows, self.overflows.skip
        # An overflowed sum is wiped, or each later block would lower the scale for it again.
        if skip is not None and skip.is_cpu:
            if skip:
                zero_grads(rows.trained)
                zero_grads(rows.masters.tensors)
                owed = None
            skip = None

        def factor(value: Tensor) -> Tensor:
            return value if skip is None else value.masked_fill(skip != 0, 0)

        if any_grad(rows.trained) and not (scaler.is_one and owed is None and skip is None):
            total = scaler.scale if owed is None else scaler.scale * owed
            self._rescale(factor(total), x=rows.without(rows.read_for_writing(), done))
        if has_peers() and self._master_grads.any():
            self._master_grads.carry_into_model(factor(scaler.scale), done)

    def _release(self) -> None:
        self.rows.reader.release()
        self._master_grads.release()
        if self._stamp is not None:
            self._stamp.release()

    def _combine(self) -> None:
        options = self.call.options
        wanted = options.combine_grad or getattr(self._optimizer, "is_npu_fused_optimizer", False)
        options = replace(options, combine_grad=wanted and self._manages_storage)
        call = replace(self.call, options=options)
        self._combined = Combined(self.rows, call, self.defers, self.ddp.own_grads)
        self._averager: Averager | None = None
        if self.call.options.combine_ddp:
            count = self.call.options.ddp_replica_count
            self._averager = Averager(self.rows.trained, self._combined.model_homes(), count)

    def _judge_again(self, grads: Grads) -> None:
        """A step that was skipped is skipped again, unless the gradients have been mended."""
        skipped = self.overflows.last_skip
        if skipped is not None:
            found_inf = torch.zeros_like(self.call.scalers[0].found_inf)
            self._stats(grads, torch.inf, None, found_inf)
            share_flag(found_inf, self.uninformed)
            self.overflows.arm(skipped * found_inf.to(skipped.device))

    def _unscale_now(
        self, factor: Tensor | None, found_inf: Tensor | None, done: Collection[int]
    ) -> None:
        grads = self.rows.read_for_writing()
        if grads.layout is not self._layout:
            self._layout = grads.layout
            self.rows.masters.follow_shapes()
        columns = {"x": self.rows.without(grads, done)}
        homes = self._combined.homes
        if homes.rows:
            columns["out"] = homes.fit(columns["x"])
        if self._master_grads.any():
            columns["addend"] = self._master_grads.sums()
        if self.rows.mastered and (homes.sparse or "addend" in columns):
            self._master_grads.split_off_sparse(columns, factor, found_inf)
        self._unscale(factor, found_inf, **columns)
        homes.attach()
        if self.rows.mastered:
            if "addend" in columns and self._master_grads.mark_idle_sums():
                grads = self.rows.reader.read()
            self._master_grads.watch(Stamp(grads), filled=True)
        elif homes.rows:
            self._reader.release()  # what was gathered from

    def _current(self, about_to_clip: bool = False) -> Grads:
        self.refresh()
        if self._in_block:
            raise RuntimeError(
                "the gradients are still scaled inside an amp.scale_loss block. Clip and step "
                "after the block, and do not nest two blocks of one optimizer."
            )
        if self._averager and self._averager.is_behind and not self._delayed:
            self._averager.start(overlap=False)  # there has been a backward outside any block
            self._averager.finish()
        if self._delayed:
            grads = self.rows.reader.read()
            if not all_zero([grads.tensors[row] for row in grads.present()]):
                raise RuntimeError(
                    "the gradients are still scaled, because the last amp.scale_loss block had "
                    "delay_unscale=True. Pass False for the last backward before a step."
                )
            self._forget()
        elif self._held is not None:
            grads = self.rows.reader.read()
            if not (self._spent and self._forget_if_replaced(grads)):
                if self._was_edited(grads):
                    raise RuntimeError(
                        "gradients were changed after amp.scale_loss, but with defer_unscale=True "
                        "they are still scaled. Clip with clip_optimizer_grad_norm_fused, edit "
                        "through amp.master_params(optimizer), or leave defer_unscale off."
                    )
                return grads
        self._master_grads.follow_model(self._spent)
        return super()._current(about_to_clip)

    def _forget_if_replaced(self, grads: Grads) -> bool:
        """After a step, a set of all-new gradients comes from a backward without scaling."""
        assert self._stamp is not None
        replaced = {change.row for change in self._stamp.changes(grads) if not change.in_place}
        if replaced.issuperset(grads.present()):
            self._forget()
        return self._held is None

    def _restamp(self, grads: Grads) -> None:
        super()._restamp(grads)
        self._held_norms = None

    def _partial_norms(self, grads: Column, order: float) -> Tensor | None:
        if order == 2 and self._held_norms is not None:
            return self._held_norms
        return self._stats(grads, order, self._held)

    def _factor(self) -> Tensor | None:
        return self._held if self._clip is None else self._clip

    def _forget(self) -> None:
        super()._forget()
        self._held, self._held_norms, self._delayed = None, None, False
