"""An optimizer's gradients from backward to the step, with or without amp."""

from __future__ import annotations

import warnings
import weakref
from itertools import chain
from operator import itemgetter
from typing import Callable, Iterable, NamedTuple, Optional, final

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..combine._flat import FlatBuffers
from ..combine._overlap import BackwardEnd, after_backward
from ..combine._ranks import Group
from ..dispatch import _split_model, _walk
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import GradStats, all_zero, launch_of
from ..weights._master import separate_of, unsettled
from ..weights._masters import publish
from ..weights._weight import clear_unread, make_weight, require_unwritten_originals, widened
from ._arrivals import Listeners
from ._combined import Combined, Flats
from ._overflow import Overflow, Scaler, no_overflow, share_flag
from ._policy import Policy
from ._reducer import Opening, Reducer, Sends
from ._rows import Rows
from ._store import GradStore

JoinNorms = Optional[Callable[[Optional[Tensor], float], Optional[Tensor]]]

_IN_BLOCK = (
    "the gradients are still scaled inside an amp.scale_loss block. Clip and step after the block, "
    "and do not nest two blocks of one optimizer."
)
_UNKNOWN_SCALE = (
    "the gradients are still scaled, because an amp.scale_loss block was interrupted. Call "
    "optimizer.zero_grad() to drop them."
)
_NEVER_SCALED = (
    "backward has only run outside amp.scale_loss, so the loss was not scaled, and small fp16 "
    "gradients have become zero. Call backward inside `with amp.scale_loss(loss, optimizer) as "
    "scaled:`, or for a trainer use apex_adapt.integrations. To train without a loss scale, pass "
    "loss_scale=1 to amp.initialize."
)


class Update(NamedTuple):
    """What a step applies: grads * factor, unless `skip` is set."""

    grads: Column
    factor: Tensor | None
    skip: Tensor | None


_live: weakref.WeakValueDictionary[int, Gradients] = weakref.WeakValueDictionary()


def live_gradients() -> list[tuple[Optimizer, Gradients]]:
    """Each optimizer that is fused or under amp, with its gradients, from the oldest on."""
    return [(optimizer, each) for each in list(_live.values()) if (optimizer := each._optimizer())]


@_torch.disable_dynamo
def zero_for_module(params: Iterable[Tensor], set_to_none: bool) -> None:
    """Comes before `Module.zero_grad`. To an optimizer that it covers, it is `zero_grad` too."""
    left = {id(param): param for param in params}
    covered = [each for _, each in live_gradients() if each.store.ledger.rows.keys() <= left.keys()]
    for gradients in covered:
        if gradients.policy.device is not None:
            gradients.zero(set_to_none)
    clear_unread(left.values(), set_to_none)


@final
class Gradients:
    """Takes the gradients through blocks, clips and steps. docs/internals.md follows one.

    Attributes:
        store: the gradients of the model's weights.
        own: those that a step reads. It is `store`, unless the optimizer is sharded or
            offloaded.
        combined: None without `combine_grad`.
        is_stepped: no backward pass has run since the last step or `zero_grad`.
        has_plain_part: one has run outside any block.
    """

    def __init__(
        self, optimizer: Optimizer, policy: Policy | None = None, reducer: Reducer | None = None
    ) -> None:
        self._optimizer = weakref.ref(optimizer)
        _live[id(optimizer)] = self
        self.policy, self.reducer = policy or Policy(), reducer or Reducer()
        self.overflow = Overflow(self.policy.backend, self.policy.report)
        self.is_stepped = True
        self.rows, self.store = Rows([], False), GradStore([])
        self.own = self.store
        self.combined: Combined | None = None
        self._listeners = Listeners(self, [])
        self._sharers: weakref.WeakSet[Gradients] = weakref.WeakSet()  # of some of the weights
        self._frozen: list[Tensor] = []  # weights that need a master once they are trainable
        self._is_stale = False
        self._admitted: set[int] = set()  # the ids of the masters that the groups have been given
        self._stats, self._plain_pass = GradStats(), BackwardEnd(self._end_plain_pass, quiet=True)
        self._open: list[GradStore] = []  # the stores that the open block has
        self._scaler: Scaler | None = None  # that of the latest block
        self._is_averaged = False  # The sums so far are the same on every rank.
        self._is_checked = False  # A block, a clip or a step has looked for inf in all of them.
        self.has_plain_part = self._in_plain_pass = self._has_unknown_scale = False
        self._adds_on_arrival = False  # The pass sends nothing, and may find 16-bit sums to add to.
        self.refresh()

    @property
    def is_in_block(self) -> bool:
        return bool(self._open)

    @property
    def shares_weights(self) -> bool:
        return bool(self._sharers)

    @property
    def is_complete_and_unread(self) -> bool:
        """The whole gradients wait in the ledger, checked, and a clip would need no other rank."""
        ledger = self.store.ledger
        if ledger.deferred is None or ledger.deferred.survey.of_shards or ledger.refusal:
            return False
        if self._open or self._sharers or self.own is not self.store:
            return False
        return self.policy.checks and self._is_checked and not self.reducer.has_unsent

    def state_buffers(self, slot: str) -> FlatBuffers | None:
        """Where one slot of optimizer state should live, if not in tensors of its own."""
        return self.combined.state_buffers(slot) if self.combined else None

    def refresh(self, again: bool = False) -> Rows:
        """Follows any edit of `param_groups`, and any unfreezing that calls for a master."""
        optimizer, rows = self._optimizer(), self.rows
        assert optimizer is not None
        groups = optimizer.param_groups
        lists = self.reducer.pieces() if self.reducer.is_apart else list(map(_params_of, groups))
        same = len(lists) == len(rows.lists) and all(map(_walk.same_objects, lists, rows.lists))
        again = again or bool(self._frozen and any(_walk.attributes(self._frozen, "requires_grad")))
        if same and not (again or self._is_stale):
            return rows
        if self._open:
            return rows  # Any new parameter is a stray until the block ends.
        self.store.settle()
        self.own.settle()
        frozen = [] if self.policy.admit is None else self.policy.admit(optimizer, groups)
        reducer, listed = self.reducer, [*chain.from_iterable(map(_params_of, groups))]
        keys = listed if reducer.is_apart and not reducer.is_sharded else None
        rows = Rows(lists, self.policy.device is not None, keys)
        self._admitted = set(map(id, rows.masters.tensors))
        self._use(rows, listed if reducer.is_apart else rows.weights)
        self._frozen, self._is_stale = frozen, False
        return rows

    def look_again(self) -> None:
        """Has the next `refresh` make the rows anew, as after a weight has changed its kind."""
        self._is_stale = True

    def replace_reducer(self, reducer: Reducer) -> None:
        self.reducer.stand_down()
        self.reducer = reducer
        self.refresh(again=True)

    def admit_last_group(self) -> None:
        """Follows `add_param_group`. The rows are made anew only when they are next needed."""
        optimizer = self._optimizer()
        if optimizer is None or self.policy.admit is None:
            return
        groups = optimizer.param_groups
        last = groups[-1]
        # torch has looked for the weights themselves. Their masters may be there in their place.
        masters = {id(x.param) for x in map(separate_of, last["params"]) if x} & self._admitted
        if masters and masters & set(map(id, chain.from_iterable(map(_params_of, groups[:-1])))):
            optimizer.param_groups.pop()
            raise ValueError("some parameters are already in another parameter group")
        self.policy.admit(optimizer, [last])
        self._admitted.update(map(id, last["params"]))

    # A `scale_loss` block.

    def prepare_block(self) -> None:
        """It may refuse the block."""
        self.refresh()
        if self._open or self._has_unknown_scale or widened:
            self._require_true_grads()
        if self.reducer.prepare(self.store):
            self._remake_stores()

    def open_block(self, opening: Opening, has_more_passes: bool) -> None:
        """Brings the sums so far to the scale of the coming backward."""
        sends = self.reducer.sends(opening.sends)
        self._open_stores(opening.scaler, sends)
        self._adds_on_arrival = has_more_passes and sends is Sends.NO
        self._listeners.mute(but_halves=self._adds_on_arrival)
        self.reducer.begin(opening)

    def expect_more_passes(self) -> None:
        """The open block has several, whose gradients autograd would add up in 16 bits."""
        self._adds_on_arrival = not self._open[0].is_sent
        self._listeners.mute(but_halves=self._adds_on_arrival)

    def end_backward(self, complete: bool) -> None:
        """Comes before any optimizer of the block is closed, since they may share weights."""
        self.reducer.end(complete)
        for store in self._open:
            store.end_backward()

    def close_block(self, found_inf: Tensor | None, has_graph: bool = False) -> None:
        scaler, policy = self._scaler, self.policy
        assert scaler is not None
        inv_scale = None if scaler.is_one else scaler.inv_scale
        hides = policy.fused and not (self._sharers or has_graph)
        for store in self._open:
            store.close(inv_scale, found_inf, policy.defers, hides and store is self.own)
        for other in self._sharers or ():
            other._is_checked &= other.is_in_block
        self._is_checked, self.overflow.had_grads = not self.has_plain_part, self.own.any()
        self._listeners.unmute()
        self._open = []

    def pin_inv_scale(self, before_update: Tensor | None = None) -> None:
        """The scaler changes its own tensor in place. An update's outcome saves making a copy."""
        ledger = self.own.ledger
        if ledger.factor is not None:
            ledger.factor = ledger.factor.clone() if before_update is None else before_update

    def wait_for(self, scaler: Scaler, loss: Tensor, reports: bool) -> bool:
        """Has the scaler's next update set the flag. True if the block sent nothing."""
        held_back = self.reducer.reduction(self.rows).held_back
        self._is_averaged &= not held_back
        self.overflow.wait_for(scaler, loss, reports)
        return held_back

    def flag_groups(self) -> list[Group]:
        """Those whose ranks must be told of an overflow in the latest backward."""
        of_reducer = self.reducer.reduction(self.rows).flag_groups
        return [*of_reducer, *self.policy.flag_groups, *_split_model.flag_groups()]

    def give_up_block(self) -> None:
        self._listeners.unmute()
        for store in self._open:
            store.end_backward()
            store.ledger.in_block = False
        self._has_unknown_scale, self._open = bool(self._open), []
        self.reducer.end(complete=False)

    def note_arrival(self, weight_id: int, is_plain: bool) -> None:
        """Backward is about to add to this weight's gradient, outside any block if `is_plain`."""
        if is_plain:
            self._plain_pass.expect()
            if not (self._open or self._in_plain_pass):
                self._begin_plain_pass()
        # One at a time, since nothing would put the sums back after an exception in a plain pass.
        if self._adds_on_arrival and (self._open or is_plain):
            store = self._open[-1] if self._open else self.own
            row = (self.store if self.reducer.is_apart else store).ledger.rows.get(weight_id)
            if row is not None:
                store.narrow.set_aside([store.weights[row]], is_sent=False)

    # Between backward and the step.

    def settled(self) -> Column:
        """Makes `.grad` hold the values that a step would use, and returns the gradients."""
        self._catch_up()
        self.own.settle()
        return self.own.sums.read()

    def clip(self, max_norm: float, norm_type: float, join: JoinNorms = None) -> Tensor:
        """Returns the gradients' norm. On unread gradients, the factor is left pending."""
        max_norm, order = float(max_norm), float(norm_type)
        if not (max_norm >= 0 and order > 0):
            raise ValueError(
                f"clipping needs max_norm >= 0 and norm_type > 0; got {max_norm} and {norm_type}"
            )
        self._catch_up()
        grads, factor = self.own.read()
        parts = self._measure(grads, order, factor, join)
        if parts is None:
            return torch.zeros((), dtype=torch.float32)
        norm, factor = clip_factor(parts, order, max_norm, factor)
        ledger = self.own.ledger
        if ledger.deferred is not None:
            ledger.factor, ledger.norms = factor, None
        elif self.policy.checks or max_norm == 0:
            self.own.multiply(factor)
        else:  # A factor of exactly 0 would wipe out the inf that caused it, and no flag has it.
            self.own.multiply(factor.clamp_(min=torch.finfo(torch.float32).tiny))
        return norm

    def norm(self, order: float, join: JoinNorms) -> Tensor:
        """The norm of this optimizer's gradients, as a step would read them."""
        self._catch_up()
        grads, factor = self.own.read()
        parts = self._stats(grads, order, factor)
        parts = join(parts, order) if join else parts
        return torch.zeros(()) if parts is None else torch.linalg.vector_norm(parts, order)

    def clipped(self, update: Update, max_norm: float, join: JoinNorms) -> Update:
        """`update`, with a factor that brings a norm above `max_norm` down to exactly that."""
        parts = self._measure(update.grads, 2.0, update.factor, join)
        if parts is None:
            return update
        return update._replace(factor=clip_factor(parts, 2.0, max_norm, update.factor, 1e-20)[1])

    def combined_grads(self, of_model: bool, masks: bool) -> Flats:
        combined = self._combined()
        inv_scale = None if self._scaler is None else self._scaler.inv_scale
        return [] if combined is None else combined.grads(of_model, masks, inv_scale)

    def combined_params(self, of_model: bool) -> Flats:
        combined = self._combined()
        return [] if combined is None else combined.params(of_model)

    def flush(self) -> None:
        """Sends the other ranks whatever is still on this one, as a block without a backward."""
        if not self.reducer.has_unsent:
            return
        self.reducer.require_whole()
        scaler = next(iter(self.overflow.awaited), None)
        if scaler is None:
            self._begin_backward([self.store], None, Sends.YES, is_plain=True)
            self.reducer.flush()
            self.own.end_backward()
            self._is_checked = False
        else:  # fp16 needs the scale on the way.
            self._open_stores(scaler, Sends.YES)
            self.reducer.flush()
            for store in self._open:
                store.end_backward()
            self.close_block(scaler.found_inf)
            self.pin_inv_scale()

    # The step.

    def begin_step(self) -> Update:
        self._catch_up()
        if unsettled:
            publish(list(unsettled))
        if self.overflow.awaited:
            for scaler, loss in list(self.overflow.awaited.items()):
                scaler.update(loss)
        self.reducer.before_step()
        if self.combined:
            self.combined.before_step(self.policy.fused)
        return Update(*self.own.read(), self.overflow.skip)

    def end_step(self) -> None:
        self.overflow.end_step(self.own.first_grad if self.policy.checks else None)
        self._end_accumulation()
        self.own.end_accumulation()
        if self.reducer.is_sharded:
            self.own.zero(set_to_none=True)  # Without amp, `model.zero_grad()` cannot reach them.
        self.reducer.after_step()

    def zero(self, set_to_none: bool) -> None:
        self.refresh()
        if self._sharers or self.own is not self.store:
            self._take_weights_back()
        self.reducer.discard()
        for store in self._open:
            store.end_accumulation()
        self.store.zero(set_to_none or self.own is not self.store)
        if self.own is not self.store:
            self.own.zero(set_to_none)
        self.overflow.clear()
        self._end_accumulation()
        self._has_unknown_scale = False

    # The steps that those are made of.

    def _use(self, rows: Rows, weights: list[Tensor]) -> None:
        policy, reducer = self.policy, self.reducer
        owns = policy.device is not None or reducer.needs_weights
        if policy.device is not None:
            self._listeners = Listeners(self, weights)
            for other in self._listeners.owners() - {self}:
                other.store.settle()
                other._sharers.add(self)
                self._sharers.add(other)
        if reducer.needs_weights:
            for weight in weights:
                make_weight(weight).outlives_amp = True
        store = GradStore(weights, policy.combine, reducer.owns_grads, policy.narrow, owns)
        reducer.follow(store)
        own = GradStore(rows.params, narrow=policy.narrow) if reducer.is_apart else store
        store.enlist()
        own.enlist()
        combined = Combined(rows, store, store.flat) if store.flat else None
        self.store, self.own, self.combined, self.rows = store, own, combined, rows

    def _remake_stores(self) -> None:
        self.store.settle()
        self._use(self.rows, self.store.weights)

    def _open_stores(self, scaler: Scaler, sends: Sends) -> None:
        store = self._without_open_weights() if self._sharers else self.store
        stores = [store] if self.own is self.store else [store, self.own]
        self._open, self._scaler, scale = stores, scaler, None if scaler.is_one else scaler.scale
        self._begin_backward(stores, scale, sends)
        for each in stores:
            each.begin_block(scale, is_sent=sends is not Sends.NO)

    def _without_open_weights(self) -> GradStore:
        """A weight that two optimizers share is scaled and unscaled by the first to be opened."""
        taken = {key for x in self._sharers for each in x._open for key in each.ledger.rows}
        if taken.isdisjoint(self.store.ledger.rows):
            return self.store
        return GradStore([weight for weight in self.store.weights if id(weight) not in taken])

    def _begin_backward(
        self, stores: list[GradStore], scale: Tensor | None, sends: Sends, is_plain: bool = False
    ) -> None:
        overflow, is_sent = self.overflow, sends is not Sends.NO
        stores[0].enlist()
        if is_plain:
            for store in stores:
                store.settle()
        has_sums = stores[0].any() or (self.own is not stores[0] and self.own.any())
        if has_sums:
            # An optimizer that shares a weight may have just wiped its inf.
            if overflow.skip is not None and not any(x.is_in_block for x in self._sharers):
                overflow.skip = self.own.unless_zeroed(overflow.skip)
            for store in stores:
                if overflow.repeated is not None:
                    store.wipe(overflow.repeated.skip)
                # An overflowed sum is wiped, or each later block would lower the scale for it.
                store.rescale(scale, None if is_plain else overflow.skip)
            if self._is_averaged and not is_sent:
                stores[0].note_averaged(scale)
            if is_sent and (self.reducer.is_sharded or not self._is_averaged):
                stores[0].carry_unsent(scale, overflow.skip)
            elif not self.is_stepped and (sends is Sends.YES or not is_plain):
                stores[-1].narrow.set_aside(stores[-1].weights, is_sent)
        else:
            self.has_plain_part = False
            if not self.is_stepped:  # The script has cleared the gradients by hand.
                stores[0].end_accumulation()
            if overflow.had_grads:  # The script has cleared whatever overflowed.
                overflow.clear()
        overflow.repeated, self.is_stepped = None, False
        self._is_averaged = sends is Sends.YES

    def _begin_plain_pass(self) -> None:
        if self.reducer.prepare(self.store):
            self._remake_stores()
        sends = self.reducer.sends(True)
        self._adds_on_arrival = sends is Sends.NO and not self.is_stepped
        self._in_plain_pass = True
        stores = list(dict.fromkeys([self.store, self.own]))
        self._begin_backward(stores, None, sends, is_plain=True)
        self.has_plain_part, self._is_checked = True, False

    def _end_plain_pass(self) -> None:
        self._in_plain_pass = False
        after_backward(self.own.end_backward)  # which comes after any wrapper's averaging

    def _end_accumulation(self) -> None:
        self.is_stepped, self._is_averaged, self._is_checked = True, False, False
        self.has_plain_part = self._in_plain_pass = False

    def _take_weights_back(self) -> None:
        """An offloaded or sharded optimizer takes a gradient only if it had the weight last."""
        if not any(each.is_in_block for each in (self, *self._sharers)):
            self.store.enlist()
        for other in self._sharers:
            other.store.settle()

    def _catch_up(self) -> None:
        """Sends what is unsent, and looks for inf in what no block has seen."""
        self.refresh()
        if self._open or self._has_unknown_scale or widened:
            self._require_true_grads()
        if self._sharers or self.own is not self.store:
            self._take_weights_back()
        if self.reducer.has_unsent:
            self.flush()
        if self.policy.checks and not self._is_checked:
            self._check()

    def _check(self) -> None:
        policy, overflow = self.policy, self.overflow
        assert policy.device is not None
        had_block = any(each._scaler for each in (self, *self._sharers))
        if policy.needs_scale and self.has_plain_part and not had_block and self.own.any():
            raise RuntimeError(_NEVER_SCALED)
        (grads, factor), found_inf = self.own.read(), no_overflow(policy.device)
        if overflow.repeated is not None and overflow.repeated.is_about(self.own.first_grad()):
            found_inf += overflow.repeated.skip.to(found_inf.device)
        self._stats(grads, torch.inf, factor, found_inf)
        share_flag(found_inf, self.flag_groups())
        overflow.record(None, found_inf.reshape(1))  # No loss scale moves for it.
        self._is_checked = True
        overflow.had_grads |= self.own.any()

    def _measure(
        self, grads: Column, order: float, factor: Tensor | None, join: JoinNorms
    ) -> Tensor | None:
        ledger, counted = self.own.ledger, _split_model.counted(grads, self.store.weights)
        is_known = order == 2 and counted is ledger.deferred and factor is ledger.factor
        parts = ledger.norms if is_known else None
        if parts is None:
            parts = self._stats(counted, order, factor)
        return _split_model.join(join(parts, order) if join else parts, order, self.store.weights)

    def _require_true_grads(self) -> None:
        if self._open:
            raise RuntimeError(_IN_BLOCK)
        if self._has_unknown_scale:
            grads = [grad for grad in self.store.read()[0].tensors if grad is not ABSENT]
            if (self.reducer.is_sharded and self.own.any()) or not all_zero(grads):
                raise RuntimeError(_UNKNOWN_SCALE)
            self.zero(set_to_none=False)
        require_unwritten_originals()

    def _combined(self) -> Combined | None:
        self.refresh()
        if self.combined is not None and self._scaler is not None:
            self.settled()
            return self.combined
        when = "before the first amp.scale_loss" if self.combined else "without combine_grad=True"
        warnings.warn(f"nothing is combined {when}", stacklevel=4)
        return None


_params_of = itemgetter("params")


def clip_factor(
    parts: Tensor, order: float, max_norm: float, factor: Tensor | None, *eps: float
) -> tuple[Tensor, Tensor]:
    launch = launch_of("clip_factor", parts.device)
    return launch.backend.clip_factor(parts, order, max_norm, launch.place(factor), *eps)
