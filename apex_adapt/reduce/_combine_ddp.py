"""`combine_ddp`: averages the combined gradients over the ranks, where they lie."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..combine._flat import zero
from ..combine._overlap import GradHooks, Schedule
from ..combine._own_group import Turn
from ..combine._ranks import (
    Group,
    UsedParameters,
    average_grads,
    into_buckets,
    require_dense,
    require_same,
    share_of,
    talking,
)
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import Scale
from ..dispatch._runtime import home_device
from ..dispatch._walk import attributes, survey
from ..gradients._reader import slots_of
from ..gradients._reducer import Opening
from ..gradients._store import GradStore
from ..gradients._views import GradViews
from ..weights._master import weights_of
from ..weights._weight import gradient_of
from ._others import Cover
from ._sender import Sender
from ._torch_ddp import TorchDDP, broadcast_weights

_SMALLEST, _LARGEST_BYTES = 1 << 20, 96 << 20  # of a bucket: elements, and bytes
_LARGE = 1 << 17  # elements that are worth an op of their own on a CPU

AVERAGED_TWICE = (
    "combine_ddp=True takes the place of DistributedDataParallel, but the model is wrapped in one. "
    "Use only one of them."
)

# Each weight that has been broadcast. Until it is in an optimizer, it has those that went with it.
_equal = WeakIdKeyDictionary()


def start_equal(params: list[Tensor]) -> None:
    """Broadcasts those of rank 0's weights that have not been yet. A master means its weight."""
    weights = weights_of(params)
    new = list({id(weight): weight for weight in weights if weight not in _equal}.values())
    broadcast_weights(new)
    together = list(map(weakref.ref, new))
    _equal.update((weight, together) for weight in new)


def forget_equal() -> None:
    _equal.clear()


def _is_stray(weight: Tensor | None) -> bool:
    return weight is not None and bool(_equal.get(weight))


class _Bucket(NamedTuple):
    rows: list[int]
    weights: list[Tensor]
    views: Column
    spans: list[Tensor]  # the views, as few tensors
    gather: Scale


class _Key(NamedTuple):
    model: object  # This changes on all ranks or on none.
    layouts: object


class _Plan(NamedTuple):
    """The buckets, for as long as `key` holds."""

    key: _Key
    buckets: list[_Bucket]
    views: list[tuple[Tensor, Tensor]]  # each weight with the view for its gradient
    large: dict[int, Tensor]  # the views that are filled as their gradient arrives, by row
    schedule: Schedule
    used: UsedParameters


class CombinedDDP(Sender):
    """One optimizer's all-reduces over `group`, in about `count` buckets per dtype."""

    def __init__(self, count: int, group: Group) -> None:
        super().__init__(Turn(group))
        self._count, self._group = count, group
        self._wrapped, self._cover = TorchDDP(), Cover()
        self._plan: _Plan | None = None
        self._packed: set[int] = set()  # rows whose gradient is in its view, ahead of its bucket
        self._works: list[Any] = []
        self._companions: dict[int, list[weakref.ref[Tensor]]] = {}  # lists from `_equal`, by id

    @property
    def has_unsent(self) -> bool:  # type: ignore[override]
        return self._is_held

    def replicas(self) -> list[Group]:
        return [self._group]

    def follow(self, store: GradStore) -> None:
        assert store.flat is not None
        self._weights, self._model_views = store.weights, store.flat.of_backward
        self._plan, self._hooks = None, GradHooks(self._weights, self._arrive)
        for weight in self._weights:
            if together := _equal.get(weight):
                self._companions[id(together)], _equal[weight] = together, None
        self._others = [x for each in self._companions.values() for x in each if _is_stray(x())]
        self._share = share_of(dist.get_world_size(self._group), self._weights)

    def prepare(self, store: GradStore) -> bool:
        self._wrapped.prepare(store)
        if self._wrapped.wrappers:
            raise RuntimeError(AVERAGED_TWICE)
        return False

    def stand_down(self) -> None:
        self._hooks.remove()

    def begin(self, opening: Opening) -> None:
        super().begin(opening)
        if opening.sends and self._others:
            self._cover.begin(opening.loss, self._strays())

    def end(self, complete: bool) -> None:
        self._cover.end()
        super().end(complete)

    def discard(self) -> None:
        if self._overlaps or self._works:
            self._abandon()
        if self._interrupted:  # Otherwise zeros may be left, on some ranks only, for a step to use.
            self._is_held = self._interrupted = False

    def _start(self, overlap: bool) -> None:
        self._current_plan()
        self._overlaps = overlap and self._count > 1

    def _finish(self) -> None:
        plan = self._plan if self._overlaps and self._plan else self._current_plan()
        for views, _ in self._model_views:
            views.detach_unwritten()
        for index in plan.schedule.finish():
            self._send(plan.buckets[index])
        used = plan.used([weight._grad is not None for weight, _ in plan.views], self.turn.group())
        self._wait()
        for (weight, view), is_used in zip(plan.views, used):
            if is_used:
                weight._grad = view
        strays = self._strays()
        for weight in strays:  # In a plain pass, `.grad` would be only the part that it has added.
            if (gradient := gradient_of(weight)) and not gradient.ledger.in_block:
                gradient._settle(weight)
        average_grads(strays, self._group)

    def _strays(self) -> list[Tensor]:
        """Trainable weights in no optimizer. A clip over the model would bring them in."""
        weights = [x for other in self._others if (x := other()) is not None and x.requires_grad]
        return list(filter(_is_stray, weights))

    def _abandon(self) -> None:
        if self._plan is not None:
            self._plan.schedule.restart()
            while self._packed:
                row = self._packed.pop()
                self._weights[row]._grad = self._plan.large[row].div_(self._share)
        self._wait()

    def _arrive(self, row: int) -> None:
        self._is_held, plan = True, self._plan
        if self._block_sends is None:
            self._end.expect()
        if plan is None or not self._overlaps:
            return
        ready = plan.schedule.arrive(row)
        if row in plan.large:
            self._pack_now(row, plan.large[row])
        for index in ready:
            self._send(plan.buckets[index])

    @torch.no_grad()
    def _pack_now(self, row: int, view: Tensor) -> None:
        """The gradient is still in the cache, and the next one can reuse its memory."""
        weight = self._weights[row]
        if weight._grad is None or weight._grad is view or weight._grad.is_sparse:
            return
        if row in self._packed:
            view.add_(weight._grad * self._share)
        else:
            torch.mul(weight._grad, self._share, out=view)
        self._packed.add(row)
        weight._grad = None

    def _send(self, bucket: _Bucket) -> None:
        grads, views = slots_of(bucket.weights), bucket.views.tensors
        require_dense(grads)
        bucket.gather(self._share, x=Column.of(grads), out=bucket.views)
        missing = []
        for row, weight, grad, view in zip(bucket.rows, bucket.weights, grads, views):
            if grad is ABSENT and row not in self._packed:
                missing.append(view)
            else:
                weight._grad = view
        self._packed.difference_update(bucket.rows)
        zero(missing)
        group = self.turn.group()
        with talking("gradients"):
            for span in bucket.spans:
                self._works.append(dist.all_reduce(span, group=group, async_op=True))

    def _wait(self) -> None:
        works, self._works, self._overlaps = self._works, [], False
        with talking("gradients"):
            for work in works:
                work.wait()

    def _key(self) -> _Key:
        layouts = [views.layout.buffers for views, _ in self._model_views]
        model = attributes(self._weights, "requires_grad"), survey(self._weights).layout
        return _Key(model, layouts)

    def _current_plan(self) -> _Plan:
        weights, plan, key = self._weights, self._plan, self._key()
        if plan and plan.key == key and not any(bucket.views.moved() for bucket in plan.buckets):
            return plan
        # One rank alone may have moved its gradients, as by taking the model to the host and back.
        if plan is None or plan.key.model != key.model:
            require_same(weights, "the optimizer's parameters", self._group)
        buckets = [bucket for pair in self._model_views for bucket in self._cut(*pair)]
        buckets.sort(key=lambda bucket: -bucket.rows[-1])  # This is backward's usual order.
        views = {row: x for bucket in buckets for row, x in zip(bucket.rows, bucket.views.tensors)}
        self._hooks = GradHooks(weights, self._arrive)
        self._plan = _Plan(
            self._key(),
            buckets,
            [(weights[row], view) for row, view in views.items()],
            {row: view for row, view in views.items() if view.is_cpu and view.numel() >= _LARGE},
            Schedule(weights, [x.rows for x in buckets], "ddp_replica_count=1", self.turn),
            UsedParameters(len(views), home_device(weights)),
        )
        return self._plan

    def _cut(self, views: GradViews, served: list[int]) -> list[_Bucket]:
        weights, layout = self._weights, views.reserve()
        rows = sorted(set(served).intersection(layout.rows), reverse=True)
        share = sum(weights[row].numel() for row in rows) // self._count

        def is_full(size: int, row: int) -> bool:
            return size >= max(_SMALLEST, min(share, _LARGEST_BYTES // weights[row].itemsize))

        return [
            _Bucket(
                bucket,
                [weights[row] for row in bucket],
                Column.of(layout.buffers.views[row] for row in bucket),
                layout.buffers.cover(bucket),
                Scale(),
            )
            for bucket in into_buckets(weights, rows, is_full)
        ]
