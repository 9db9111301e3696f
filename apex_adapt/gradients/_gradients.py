"""An optimizer's gradients from backward to the step, with or without amp.

docs/internals.md has the table of phases.
"""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Callable, Collection, NamedTuple, Optional, final

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..combine._flat import FlatBuffers
from ..combine._overlap import after_backward
from ..combine._ranks import Group
from ..dispatch import _walk
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import GradStats, Scale, all_zero, launch_of
from . import _messages, _owners
from ._buffers import GradBuffers
from ._combined import Combined, Flats
from ._masters import count_step, links_of
from ._overflow import Overflow, Scaler, no_overflow
from ._policy import Policy
from ._reader import Grads, any_grad, drop_grads, grads_of, zero_grads
from ._reducer import Reducer
from ._rows import Rows
from ._snapshot import NO_GRADS, Snapshot, only_clear

JoinNorms = Optional[Callable[[Optional[Tensor], float], Optional[Tensor]]]


class Phase(Enum):
    CLEARED = auto()  # No block has run since `zero_grad`.
    IN_BACKWARD = auto()  # A `scale_loss` block is open.
    DELAYED = auto()  # The latest block had `delay_unscale`.
    READY = auto()  # The latest block has been checked for overflow.
    STEPPED = auto()  # No block has run since the step.
    UNKNOWN_SCALE = auto()  # A block was cut short, or the gradients were cleared inside it.


_CONSUMED = (Phase.CLEARED, Phase.STEPPED)


@dataclass(frozen=True)
class Pending:
    """What is still to be applied to `.grad`."""

    factor: Tensor | None = None
    """The inverse of the loss scale if that is still in the gradients, times any clip's factor."""

    unscale: Tensor | None = None
    """That inverse alone. If there is one, the gradients are still the model's."""

    norms: Tensor | None = None
    """The partial 2-norms of the unscaled gradients, where the check for overflow left them."""

    snapshot: Snapshot | None = None
    """The optimizer's own gradients as a clip found them, if they were unscaled."""


NOTHING = Pending()


class Update(NamedTuple):
    """What a step applies: grads * factor, unless `skip` is set."""

    grads: Grads
    factor: Tensor | None
    skip: Tensor | None


_live: weakref.WeakValueDictionary[int, Gradients] = weakref.WeakValueDictionary()


def live_gradients() -> list[tuple[Optimizer, Gradients]]:
    """Each optimizer that is fused or under amp, with its gradients, from the oldest on."""
    return [(optimizer, each) for each in list(_live.values()) if (optimizer := each._optimizer())]


@final
class Gradients:
    """The state machine between backward and step.

    Attributes:
        shared: the ids of the weights that another optimizer under amp has too.
    """

    def __init__(
        self, optimizer: Optimizer, policy: Policy | None = None, reducer: Reducer | None = None
    ) -> None:
        self._optimizer = weakref.ref(optimizer)
        _live[id(optimizer)] = self
        self.policy, self.reducer = policy or Policy(), reducer or Reducer()
        self.phase = Phase.CLEARED
        self.pending = NOTHING
        self.overflow = Overflow(self.policy.report)
        self.shared: set[int] = set()
        self._snapshot: Snapshot | None = None  # the model's gradients as we left them, if needed
        self._plain_backward: int | None = None  # the latest pass outside a block, by its id
        self._repeated_skip: Tensor | None = None  # for another step on unchanged gradients
        self._frozen: list[Tensor] = []  # weights that need a master once they are trainable
        self._admitted: set[int] = set()  # the ids of the masters that the groups have been given
        self._stats, self._scale = GradStats(), Scale()
        self.buffers = GradBuffers(Rows([], False), self.shared, None, False, False)
        self.refresh()

    @property
    def params(self) -> list[Tensor]:
        return self.buffers.rows.params

    @property
    def groups(self) -> list[int]:
        return self.buffers.rows.groups

    @property
    def is_complete(self) -> bool:
        """Whether a step could follow, with no block open or still to come."""
        return self.phase is Phase.READY or self.phase in _CONSUMED

    def state_buffers(self, slot: str) -> FlatBuffers | None:
        """Where one slot of optimizer state should live, if not in tensors of its own."""
        combined = self.buffers.combined
        return combined.state_buffers(slot) if combined else None

    def refresh(self) -> Rows:
        """Follows any edit of `param_groups`, and any unfreezing that calls for a master."""
        optimizer, rows = self._optimizer(), self.buffers.rows
        assert optimizer is not None
        groups = optimizer.param_groups
        lists = self.reducer.pieces() if self.reducer.is_sharded else list(map(_params_of, groups))
        same = len(lists) == len(rows.lists) and all(map(_walk.same_objects, lists, rows.lists))
        if same and not (self._frozen and any(_walk.attributes(self._frozen, "requires_grad"))):
            return rows
        under_amp = self.policy.device is not None
        frozen = [] if self.policy.admit is None else self.policy.admit(optimizer, groups)
        rows = Rows(lists, finds_masters=under_amp)
        self._admitted = set(map(id, rows.masters.tensors))
        if under_amp:
            of_model = (weight for group in groups for weight in group["params"])
            self._claims = _owners.claim(
                self, of_model if self.reducer.is_sharded else rows.weights
            )
        if rows.mastered and self._snapshot is None:
            self._snapshot = NO_GRADS
        self._use(rows)
        self._frozen = frozen
        return rows

    def admit_last_group(self) -> None:
        """Follows `add_param_group`. The rows are made anew only when they are next needed."""
        optimizer = self._optimizer()
        if optimizer is None or self.policy.admit is None:
            return
        groups = optimizer.param_groups
        last = groups[-1]
        # torch has looked for the weights themselves. Their masters may be there in their place.
        masters = {id(link.master) for link in links_of(last["params"])} & self._admitted
        if masters and masters & set(map(id, chain.from_iterable(map(_params_of, groups[:-1])))):
            optimizer.param_groups.pop()
            raise ValueError("some parameters are already in another parameter group")
        self.policy.admit(optimizer, [last])
        self._admitted.update(map(id, last["params"]))

    # A `scale_loss` block.

    def prepare_block(self) -> None:
        """Catches up with what the script did since the last block. It may refuse the next one."""
        rows = self.refresh()
        if self.reducer.prepare(self.buffers):
            self._use(rows)
        self._require_known_scale()
        scaled = self.pending.unscale is not None
        is_clipped = self.pending is not NOTHING and not scaled
        if scaled and self.reducer.owns_grads:  # DDP moves them when it rebuilds its buckets.
            self._snapshot = Snapshot(rows.model_reader.read())
        if self.phase not in _CONSUMED or self.shared or (scaled and self._any_new_grad()):
            self._follow_edits()
        if is_clipped:
            self.apply_pending()

    def open_block(self, scaler: Scaler, served: Collection[int]) -> None:
        """Brings the sum so far to the scale of the coming backward."""
        buffers, rows, pending = self.buffers, self.buffers.rows, self.pending
        consumed, plain_backward = self.phase in _CONSUMED, self._plain_backward is not None
        was_checked = self.phase is not Phase.DELAYED and not plain_backward
        self.phase = Phase.IN_BACKWARD
        zeroed = []
        if rows.mastered and consumed:
            zeroed = buffers.master_grads.start_afresh(self._snapshot or NO_GRADS, plain_backward)
        if rows.mastered and (consumed or pending is NOTHING):
            halves = rows.masters.weights
            drop_grads([x for x in halves if id(x) not in served] if served else halves)

        has_sums = any_grad(rows.weights) or buffers.master_grads.any()
        if has_sums:
            self._rescale_sums(scaler, served, self.overflow.skip if was_checked else None)
        elif self.overflow.had_grads:  # The script has cleared whatever overflowed.
            self.overflow.clear()
        for weight, grad in zeroed:
            if weight.grad is None:
                weight.grad = grad
        self.pending, self._plain_backward, self._repeated_skip = NOTHING, None, None
        self._snapshot = NO_GRADS if rows.mastered else None
        rows.reader.last = rows.model_reader.last = None

    def before_backward(self, scaler: Scaler, reduces: bool, overlap: bool) -> None:
        """Comes when all of the block's optimizers are open, since they may share weights."""
        if self.buffers.combined:
            self.buffers.combined.before_backward()
        self.reducer.begin(scaler, reduces, overlap)

    def after_backward(self, scaler: Scaler, reduces: bool, complete: bool) -> None:
        """Comes before any of them is closed."""
        self.reducer.end(scaler, reduces, complete)
        if self.buffers.combined:
            self.buffers.combined.after_backward()

    def close_block(
        self, scaler: Scaler, found_inf: Tensor | None, delay: bool, served: Collection[int]
    ) -> None:
        """Unscales the gradients or leaves that pending, and checks them unless `delay`."""
        buffers, rows, policy = self.buffers, self.buffers.rows, self.policy
        if buffers.combined:
            buffers.combined.gather_halves(served)
        defers = policy.defers or (policy.narrow and not (scaler.is_one or self.shared))
        if delay or (defers and not buffers.master_grads.any()):
            if delay:
                buffers.master_grads.mark_idle_sums()
            elif buffers.combined:
                buffers.combined.gather_scaled()
            grads, unscale = rows.model_reader.read(), scaler.inv_scale.clone()
            norms = None if delay else self._stats(grads, 2.0, unscale, found_inf)
            self.pending, self._snapshot = Pending(unscale, unscale, norms), Snapshot(grads)
        elif buffers.views.rows or not scaler.is_one:
            left = buffers.unscale(scaler.inv_scale, found_inf, served)
            self._snapshot = None if left is None else Snapshot(left)
        elif found_inf is not None:
            self._stats(rows.reader.read(), torch.inf, None, found_inf)
        self.overflow.had_grads = any_grad(rows.weights)
        self.phase = Phase.DELAYED if delay else Phase.READY

    def note_plain_backward(self, weight: Tensor) -> None:
        """A backward pass outside any block has just added to `weight.grad`."""
        running = _torch.current_graph_task_id()
        if running == self._plain_backward or self._optimizer() is None:
            return
        if self._plain_backward is None and self._is_only_gradient(weight):
            self._forget()  # The script has cleared the model's gradients, unseen until now.
        self._plain_backward = running
        if self.buffers.rows.mastered and running >= 0:
            # DDP writes the averages in a callback, which is queued later than this one.
            after_backward(partial(after_backward, self._fill_masters))

    # Between backward and the step.

    @_torch.disable_dynamo
    def expose(self) -> None:
        """The user is about to look at the optimizer's gradients, or at its weights."""
        rows = self.refresh()
        if self.reducer.is_sharded and any_grad(rows.params):
            raise RuntimeError(_messages.SHARDED)
        if self.phase in (Phase.IN_BACKWARD, Phase.UNKNOWN_SCALE):
            return
        if self.phase in _CONSUMED:
            rows.masters.show(as_plain_tensors=False)
        self._follow_edits()
        if self.phase is Phase.READY and self.pending.unscale is not None:
            self._apply_pending()

    @_torch.disable_dynamo
    def publish_masters(self) -> None:
        """Rounds the masters that the user has written to into their weights."""
        self.buffers.rows.masters.values()

    def flush(self) -> None:
        """Sends the other ranks whatever is still on this one."""
        if self.reducer.has_unsent:
            self._catch_up()

    def apply_pending(self) -> Grads:
        """Makes `.grad` hold the values that a step would use, and returns the gradients."""
        self._catch_up()
        self._apply_pending()
        return self.buffers.rows.reader.read()

    def multiply(self, factor: Tensor) -> None:
        self._scale(factor, x=self.buffers.rows.reader.read_for_writing())

    def clip(
        self, max_norm: float, norm_type: float, at_once: bool, join: JoinNorms = None
    ) -> Tensor:
        """Returns the gradients' norm, and leaves the factor that clips them pending."""
        max_norm, order = float(max_norm), float(norm_type)
        if not (max_norm >= 0 and order > 0):
            raise ValueError(
                f"clipping needs max_norm >= 0 and norm_type > 0; got {max_norm} and {norm_type}"
            )
        grads, parts = self._partial_norms(order, join, replaces_clip=True)
        if parts is None:
            return torch.zeros((), dtype=torch.float32)
        pending = self.pending
        norm, factor = _clip_factor(parts, order, max_norm, pending.factor)
        if pending is NOTHING:
            self.pending = Pending(factor, snapshot=Snapshot(grads))
        else:
            self.pending = replace(pending, factor=factor)
        if at_once:
            self._apply_pending()
        return norm

    def norm(self, order: float, join: JoinNorms) -> Tensor:
        """The norm of the gradients as a step would read them."""
        _, parts = self._partial_norms(order, join, replaces_clip=False)
        return torch.zeros(()) if parts is None else torch.linalg.vector_norm(parts, order)

    def clipped(self, update: Update, max_norm: float, join: JoinNorms) -> Update:
        """`update`, with a factor that brings a norm above `max_norm` down to exactly that."""
        parts = self._stats(update.grads, 2.0, update.factor)
        parts = join(parts, 2.0) if join else parts
        if parts is None:
            return update
        return update._replace(factor=_clip_factor(parts, 2.0, max_norm, update.factor, 1e-20)[1])

    def require_model_grads(self) -> None:
        """Refuses unless the model's own gradients are the ones that a step reads."""
        if self.refresh().mastered:
            raise RuntimeError(_messages.HAS_MASTERS)

    def combined_grads(self, of_model: bool, masks: bool) -> Flats:
        combined = self._combined()
        if combined is None:
            return []
        self.apply_pending()
        flats = combined.grads(of_model, masks)
        self._renew_snapshot()
        return flats

    def combined_params(self, of_model: bool) -> Flats:
        combined = self._combined()
        return [] if combined is None else combined.params(of_model)

    # The step.

    def begin_step(self) -> Update:
        grads, overflow, combined = self._catch_up(), self.overflow, self.buffers.combined
        for scaler, loss in list(overflow.awaited.items()):
            scaler.update(loss)
        factor = self.pending.factor
        unchecked = self.phase is not Phase.READY or self._plain_backward is not None
        if unchecked and self.policy.checks:
            self._check(grads, factor)
        scaled = self.pending.unscale is not None
        if combined and combined.before_step(grads, scaled, self.policy.fused):
            grads = self.buffers.rows.reader.read()
            if factor is not None:
                self.pending = replace(self.pending, snapshot=Snapshot(grads))
            self._renew_snapshot()
        return Update(grads, factor, overflow.skip)

    def end_step(self) -> None:
        rows, skip = self.buffers.rows, self.overflow.skip
        unscale = self.pending.unscale
        self.pending = NOTHING if unscale is None else Pending(unscale, unscale)
        self.phase, self._plain_backward = Phase.STEPPED, None
        may_be_set = skip is not None and (not skip.is_cpu or bool(skip))
        self._repeated_skip = skip if may_be_set and self.policy.checks else None
        if self._repeated_skip is not None and self._snapshot is None:
            self._snapshot = Snapshot(rows.reader.read())
            self._snapshot.release(by_identity=False)
        count_step()
        if rows.mastered:
            self.buffers.master_grads.drop(shared_too=False)
            _stepped.add(self)  # `optimizer.zero_grad` will most likely release them for less.
        else:
            self.release()
        if self.reducer.is_sharded:
            drop_grads(rows.params)  # `model.zero_grad()` cannot reach them.
            self.reducer.after_step()
        self.overflow.end_step()

    def zero(self, set_to_none: bool) -> None:
        rows, in_block = self.refresh(), self.phase is Phase.IN_BACKWARD
        self.reducer.discard()
        (drop_grads if set_to_none else zero_grads)(rows.weights)
        if self.buffers.combined:
            self.buffers.combined.zero_if_shown()
        self._forget(keeps_snapshot=not set_to_none)
        if in_block:  # Backward may go on, and its gradients are scaled until the block ends.
            self.phase = Phase.UNKNOWN_SCALE

    def release(self) -> None:
        """Lets go of the model's gradients, so that clearing them frees their memory."""
        rows = self.buffers.rows
        rows.reader.last = rows.model_reader.last = None
        if self._snapshot is not None and self._snapshot is not NO_GRADS:
            self._snapshot.release()

    # The steps that those are made of.

    def _use(self, rows: Rows) -> None:
        policy, ddp_owns = self.policy, self.reducer.owns_grads
        buffers = GradBuffers(rows, self.shared, policy.combine, policy.defers, ddp_owns)
        self.reducer.follow(buffers)
        self.buffers = buffers

    def _forget(self, keeps_snapshot: bool = False) -> None:
        """Enters CLEARED, for a model whose gradients are cleared or all new."""
        buffers = self.buffers
        buffers.master_grads.drop(shared_too=True)
        self.overflow.clear()
        self.pending, self._plain_backward, self._repeated_skip = NOTHING, None, None
        if not (buffers.rows.mastered and keeps_snapshot):
            self._snapshot = NO_GRADS if buffers.rows.mastered else None
        self.release()
        self.phase = Phase.CLEARED

    def _catch_up(self, replaces_clip: bool = False) -> Grads:
        """Sends what is unsent, follows the script's edits, and returns what a step would read."""
        rows = self.refresh()
        if self.phase is not Phase.READY:
            self._require_known_scale()
        if self.phase is Phase.DELAYED:
            self._require_cleared(_messages.DELAYED)
            self._follow_edits()
            self._apply_pending()
            self.phase = Phase.READY
        self._follow_edits()
        if self.reducer.has_unsent:
            self._apply_pending()
            self.reducer.flush(self.policy.checks)
            self._follow_edits()
        if self._plain_backward is not None and self.policy.scales and any_grad(rows.weights):
            self.policy = self.policy._replace(scales=False)
            warnings.warn(_messages.NOT_SCALED, stacklevel=2)

        pending = self.pending
        if pending.unscale is not None:
            return rows.model_reader.last or rows.model_reader.read()
        grads = rows.reader.read()
        changes = [] if pending.snapshot is None else pending.snapshot.changes(grads)
        if changes:
            if only_clear(changes):  # Any factor is right for a gradient that is cleared.
                self.pending = replace(pending, snapshot=Snapshot(grads))
            elif replaces_clip:
                self.pending = NOTHING
            else:
                raise RuntimeError(_messages.EDITED_AFTER_CLIP)
        return grads

    def _follow_edits(self) -> None:
        """Acts on whatever the script has done to the model's gradients since we left them."""
        snapshot, pending, rows = self._snapshot, self.pending, self.buffers.rows
        unscale = pending.unscale
        if snapshot is None or (unscale is None and snapshot.holds(rows.model_reader)):
            return
        grads = rows.model_reader.read()
        changes, consumed = snapshot.changes(grads), self.phase in _CONSUMED
        plain_backward = self._plain_backward is not None
        if unscale is not None:
            # After a step a new tensor comes from no block, and is the only kind that is unscaled.
            edits = [change for change in changes if change.in_place or not consumed]
            if edits and self.phase is not Phase.DELAYED and not only_clear(edits):
                raise RuntimeError(_messages.EDITED_WHILE_SCALED)
            if consumed:
                self._unscale_leftovers(unscale, {change.row for change in changes})
            elif changes:
                self.pending = replace(pending, norms=None)
        if changes or plain_backward:
            self._repeated_skip = None
        if changes and rows.mastered:
            if self.pending.unscale is None:
                self.buffers.master_grads.follow(changes, consumed, plain_backward)
            elif self.buffers.master_grads.any():
                self.buffers.master_grads.follow(changes, False, plain_backward)
        if changes:
            self._snapshot = Snapshot(grads)

    def _unscale_leftovers(self, unscale: Tensor, changed: Collection[int]) -> None:
        """Unscales what a deferred step has left. It has consumed the masters' gradients."""
        rows = self.buffers.rows
        grads, left = rows.model_reader.read_for_writing(), set(rows.plain).difference(changed)
        column = Column.of(x if row in left else ABSENT for row, x in enumerate(grads.tensors))
        self._scale(unscale, x=column)
        self.pending = NOTHING
        self._renew_snapshot()

    def _apply_pending(self) -> None:
        pending = self.pending
        if pending.factor is None:
            return
        if pending.unscale is None:
            self.multiply(pending.factor)
        else:
            self.buffers.unscale(pending.factor, None, ())
        self.pending = NOTHING
        self._renew_snapshot()

    def _renew_snapshot(self) -> None:
        """Follows a write of our own, which must not be taken for the script's."""
        rows = self.buffers.rows
        watches = rows.mastered or self.pending is not NOTHING or self._repeated_skip is not None
        self._snapshot = Snapshot(rows.model_reader.read()) if watches else None

    def _partial_norms(
        self, order: float, join: JoinNorms, replaces_clip: bool
    ) -> tuple[Grads, Tensor | None]:
        grads, pending = self._catch_up(replaces_clip), self.pending
        if pending.factor is not pending.unscale:  # A clip is pending.
            grads, pending = self.apply_pending(), NOTHING
        parts = pending.norms if order == 2 else None
        if parts is None:
            parts = self._stats(grads, order, pending.factor)
        return grads, join(parts, order) if join else parts

    def _check(self, grads: Grads, factor: Tensor | None) -> None:
        """Looks for inf and NaN in gradients that no block has checked as they now are."""
        assert self.policy.device is not None
        found_inf = no_overflow(self.policy.device)
        if self._repeated_skip is not None and grads.present():
            found_inf += self._repeated_skip.to(found_inf.device)
        self._stats(grads, torch.inf, factor, found_inf)
        groups: list[Group] = [*self.reducer.reduction(self.buffers).flag_groups]
        self.overflow.record_unscaled(found_inf, [*groups, *self.policy.flag_groups])

    def _rescale_sums(self, scaler: Scaler, served: Collection[int], skip: Tensor | None) -> None:
        rows, scale = self.buffers.rows, scaler.scale
        factor = None if scaler.is_one else scale
        if self.pending.factor is not None:
            factor = scale * self.pending.factor
        # An overflowed sum is wiped, or each later block would lower the scale for it again.
        if skip is not None and not skip.is_cpu:
            factor = (scale if factor is None else factor).masked_fill(skip != 0, 0)
            scale = scale.masked_fill(skip != 0, 0)
        elif skip:
            zero_grads([*rows.weights, *rows.masters.tensors])
            factor = None
        self.buffers.rescale(factor, scale, served)

    def _require_known_scale(self) -> None:
        if self.phase is Phase.IN_BACKWARD:
            raise RuntimeError(_messages.IN_BLOCK)
        if self.phase is Phase.UNKNOWN_SCALE:
            self._require_cleared(_messages.UNKNOWN_SCALE)
            self.zero(set_to_none=False)

    def _require_cleared(self, message: str) -> None:
        grads = [grad for grad in grads_of(self.buffers.rows.weights) if grad is not ABSENT]
        if (self.reducer.is_sharded and self.reducer.has_unsent) or not all_zero(grads):
            raise RuntimeError(message)

    def _any_new_grad(self) -> bool:
        rows = self.buffers.rows
        if self._snapshot is None or not any_grad(rows.weights):
            return False
        changes = self._snapshot.changes(rows.model_reader.read())
        is_new = (change.grad is not ABSENT and not change.in_place for change in changes)
        return self._plain_backward is not None or any(is_new)

    def _is_only_gradient(self, weight: Tensor) -> bool:
        """Whether backward made `weight.grad` afresh, and no other weight has a gradient."""
        others = (x for x in self.buffers.rows.weights if x is not weight and x.grad is not None)
        return weight.grad is not None and weight.grad._version == 0 and next(others, None) is None

    def _fill_masters(self) -> None:
        """Follows a plain backward, so that a clip of the optimizer's own parameters finds it."""
        is_nested = _torch.current_autograd_node() is not None
        if self.phase in _CONSUMED and self.pending is NOTHING and not is_nested:
            self._follow_edits()
            self.release()

    def _combined(self) -> Combined | None:
        self.refresh()
        combined = self.buffers.combined
        if combined is not None and combined.combined_rows():
            return combined
        when = "before the first amp.scale_loss" if combined else "without combine_grad=True"
        warnings.warn(f"nothing is combined {when}", stacklevel=4)
        return None


_params_of = itemgetter("params")
_stepped: weakref.WeakSet[Gradients] = weakref.WeakSet()


def release_stepped_grads() -> None:
    """Comes before a forward pass, by when `model.zero_grad()` should have freed their memory."""
    while _stepped:
        _stepped.pop().release()


def _clip_factor(
    parts: Tensor, order: float, max_norm: float, factor: Tensor | None, *eps: float
) -> tuple[Tensor, Tensor]:
    launch = launch_of("clip_factor", parts.device)
    return launch.backend.clip_factor(parts, order, max_norm, launch.place(factor), *eps)
