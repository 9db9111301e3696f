"""`combine_ddp`: averages the combined gradients over the ranks, where they lie."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..combine import _stretches
from ..combine._flat import zero
from ..combine._homes import GradHomes
from ..combine._overlap import GradHooks, Schedule
from ..combine._ranks import RollCall, into_buckets, require_same, talking
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import Scale
from ..dispatch._runtime import home_device, runtime
from ..dispatch._walk import attributes, survey
from ..gradients._masters import link_of
from ..optimizers._watch import grads_of
from ._ddp import broadcast_weights

_SMALLEST, _LARGEST_BYTES = 1 << 20, 96 << 20  # of a piece: elements, and bytes
_LARGE = 1 << 17  # elements that are worth an op of their own on a CPU

AVERAGED_TWICE = (
    "combine_ddp=True takes the place of DistributedDataParallel, but the model is wrapped in one. "
    "Use only one of them."
)

_equal = WeakIdKeyDictionary()  # the weights that have been broadcast


def start_equal(params: list[Tensor]) -> None:
    """Broadcasts those of rank 0's weights that have not been yet. A master means its weight."""
    weights: list[Any] = [link.weight() if (link := link_of(p)) else p for p in params]
    new = list({id(weight): weight for weight in weights if weight not in _equal}.values())
    broadcast_weights(new)
    _equal.update((weight, True) for weight in new)


def forget_equal() -> None:
    _equal.clear()


class _Piece(NamedTuple):
    rows: list[int]
    weights: list[Tensor]
    views: Column
    spans: list[Tensor]  # the views, as few tensors
    inboxes: list[Tensor | None]  # for the spans that are summed here, not by the library
    gather: Scale


class _Situation(NamedTuple):
    model: object  # changes on all ranks or on none
    buffers: object


def _inbox(span: Tensor) -> Tensor | None:
    if span.itemsize < 4 and span.dim() == 1 and _stretches.goes_directly(span.device):
        return span.new_empty(_stretches.inbox_length(len(span), dist.get_world_size()))
    return None


class Averager:
    """One optimizer's all-reduces. `homes` pairs each set of homes with the rows that it serves."""

    def __init__(
        self, weights: list[Tensor], homes: Sequence[tuple[GradHomes, list[int]]], count: int
    ) -> None:
        start_equal(weights)
        self.is_behind = False  # some gradient has not been averaged
        self._weights, self._homes, self._count = weights, homes, count
        self._laid_out_for: _Situation | None = None
        self._pieces: list[_Piece] = []
        self._packed: set[int] = set()  # rows whose gradient is home, ahead of its piece
        self._works: list[Any] = []
        self._scattered: list[tuple[Tensor, list[Any], list[Tensor]]] = []
        self._overlaps = False
        self._hooks = GradHooks(weights, self._arrive)
        device = runtime().scalar_device("scale", home_device(weights))
        self._share = torch.full((), 1 / dist.get_world_size(), dtype=torch.float32, device=device)

    def start(self, overlap: bool) -> None:
        """Comes before a backward pass. Without `overlap` nothing is sent until `finish`."""
        if self._laid_out_for != self._situation() or any(p.views.moved() for p in self._pieces):
            self._lay_out()
        self._overlaps = overlap and self._count > 1

    def finish(self) -> None:
        for homes, _ in self._homes:
            homes.recall()
        for index in self._schedule.finish():
            self._send(self._pieces[index])
        used = self._roll_call([weight.grad is not None for weight, _ in self._housed])
        self._wait()
        for (weight, view), is_used in zip(self._housed, used):
            if is_used:
                weight.grad = view
        self.is_behind = False

    def abandon(self) -> None:
        self.is_behind = False  # only another block can put that right
        self._schedule.restart()
        while self._packed:
            row = self._packed.pop()
            self._weights[row].grad = self._large[row].div_(self._share)
        self._wait()

    def _arrive(self, row: int) -> None:
        self.is_behind = True
        if not self._overlaps:
            return
        ready = self._schedule.arrive(row)
        if row in self._large:
            self._pack_now(row)
        for index in ready:
            self._send(self._pieces[index])

    @torch.no_grad()
    def _pack_now(self, row: int) -> None:
        """The gradient is still in the cache, and the next one can reuse its memory."""
        weight, view = self._weights[row], self._large[row]
        if weight.grad is None or weight.grad is view or weight.grad.is_sparse:
            return
        if row in self._packed:
            view.add_(weight.grad * self._share)
        else:
            torch.mul(weight.grad, self._share, out=view)
        self._packed.add(row)
        weight.grad = None

    def _send(self, piece: _Piece) -> None:
        grads, views = grads_of(piece.weights), piece.views.tensors
        if any(attributes(grads, "is_sparse")):
            raise RuntimeError(
                "combine_ddp=True cannot average a sparse gradient. Leave it out, and wrap the "
                "model in torch.nn.parallel.DistributedDataParallel."
            )
        piece.gather(self._share, x=Column.of(grads), out=piece.views)
        missing = []
        for row, weight, grad, view in zip(piece.rows, piece.weights, grads, views):
            if grad is ABSENT and row not in self._packed:
                missing.append(view)
            else:
                weight.grad = view
        self._packed.difference_update(piece.rows)
        zero(missing)
        with talking("gradients"):
            for span, inbox in zip(piece.spans, piece.inboxes):
                if inbox is None:
                    self._works.append(dist.all_reduce(span, async_op=True))
                else:
                    self._scattered.append((span, *_stretches.scatter(span, inbox)))

    def _wait(self) -> None:
        works, self._works, self._overlaps = self._works, [], False
        scattered, self._scattered = self._scattered, []
        with talking("gradients"):
            for span, arrivals, parts in scattered:
                _stretches.wait(arrivals)
                own = parts.pop(dist.get_rank())
                for part in parts:
                    own.add_(part)
                works += _stretches.all_gather(span)
            _stretches.wait(works)

    def _situation(self) -> _Situation:
        buffers = [homes.buffers for homes, _ in self._homes]
        model = attributes(self._weights, "requires_grad"), survey(self._weights).layout
        return _Situation(model, buffers)

    def _lay_out(self) -> None:
        weights, before = self._weights, self._laid_out_for
        # One rank alone may have moved its gradients, as by taking the model to the host and back.
        if before is None or before.model != self._situation().model:
            require_same(weights, "the optimizer's parameters")
        pieces = [piece for homes, rows in self._homes for piece in self._cut(homes, rows)]
        self._pieces = sorted(pieces, key=lambda piece: -piece.rows[-1])  # backward's usual order
        self._housed = [pair for p in self._pieces for pair in zip(p.weights, p.views.tensors)]
        self._large = {
            row: view
            for piece in self._pieces
            for row, view in zip(piece.rows, piece.views.tensors)
            if view.is_cpu and view.numel() >= _LARGE
        }
        self._schedule = Schedule([piece.rows for piece in self._pieces], "ddp_replica_count=1")
        self._roll_call = RollCall(len(self._housed), home_device(weights))
        self._hooks = GradHooks(weights, self._arrive)
        self._laid_out_for = self._situation()

    def _cut(self, homes: GradHomes, served: list[int]) -> list[_Piece]:
        homes.reserve()
        weights, buffers = self._weights, homes.buffers
        rows = sorted(set(served).intersection(homes.housed), reverse=True)
        share = sum(weights[row].numel() for row in rows) // self._count

        def is_full(size: int, row: int) -> bool:
            return size >= max(_SMALLEST, min(share, _LARGEST_BYTES // weights[row].itemsize))

        return [
            _Piece(
                bucket,
                [weights[row] for row in bucket],
                Column.of(buffers.views[row] for row in bucket),
                spans := buffers.cover(bucket),
                list(map(_inbox, spans)),
                Scale(),
            )
            for bucket in into_buckets(weights, rows, is_full)
        ]
