"""Follows a backward pass, so that gradients can be sent while it is still running."""

from __future__ import annotations

import weakref
from functools import partial
from itertools import count
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from .. import _torch
from ._own_group import Turn, can_overlap

_ends: weakref.WeakValueDictionary[int, BackwardEnd] = weakref.WeakValueDictionary()  # oldest first
_serials = count()
_schedules: weakref.WeakSet[Schedule] = weakref.WeakSet()


def stop_overlapping() -> None:
    """Backward has more of our collectives in it, so from now on the buckets wait for its end.

    A rank that leaves a parameter unused sends its bucket later than the others do, and a
    collective in another group may hang with it.
    """
    for schedule in _schedules:
        schedule.sends_early = False


class GradHooks:
    """Calls `arrived(row)` whenever backward has added to `params[row].grad`.

    The call comes after those of the script's own hooks, which may edit the gradient. It does not
    keep `arrived`'s object alive, and its hooks go when it does.

    Nor does it keep an AccumulateGrad node alive. Such a node runs on the stream where it was made,
    and one from the default stream could not take part in the capture of a graph.
    """

    def __init__(self, params: Sequence[Tensor], arrived: Callable[[int], None]) -> None:
        method, streams = weakref.WeakMethod(arrived), _Streams()
        handles = []
        for row, param in enumerate(params):
            if param.requires_grad:
                last = param.register_post_accumulate_grad_hook(
                    partial(_notify, method, streams, row)
                )
                move = unserializable_hook(partial(_move_last, last))
                handles += [last, param.register_hook(move)]
        self.remove = weakref.finalize(self, _remove_all, handles)


class _Streams:
    """The streams on which this backward pass has brought gradients: those that forward ran on.

    Work on a bucket reads and frees the gradients of them all. So where there are several, that
    work comes after whatever each has been given, and before whatever each is given next.
    """

    def __init__(self) -> None:
        self._seen: set[Any] = set()
        self._end = BackwardEnd(self._forget, quiet=True)

    def call_in_order(self, call: Callable[[int], None], row: int, device: torch.device) -> None:
        self._end.expect()
        current = getattr(torch, device.type).current_stream(device)
        self._seen.add(current)
        others = [x for x in self._seen - {current} if x.device == device]
        for other in others:
            current.wait_stream(other)
        call(row)
        for other in others:
            other.wait_stream(current)

    def _forget(self) -> None:
        self._seen = set()


def renew_accumulators(params: Sequence[Tensor]) -> None:
    """Has the next forward make new AccumulateGrad nodes, whoever keeps the present ones.

    A parameter lets go of its node when its data changes dtype.
    """
    data: Any = Tensor.data
    for param in params:
        values = data.__get__(param)
        other = torch.float16 if values.dtype is torch.float32 else torch.float32
        try:
            data.__set__(param, values.new_empty(0, dtype=other))
        finally:
            data.__set__(param, values)


@_torch.disable_dynamo
def _move_last(handle: RemovableHandle, _: object) -> None:
    hooks: Any = handle.hooks_dict_ref()
    hooks[handle.id] = hooks.pop(handle.id)


@_torch.disable_dynamo
def _notify(method: Callable[[], Any], streams: _Streams, row: int, param: Tensor) -> None:
    arrived = method()
    if arrived is None:
        return
    if not param.is_cpu and hasattr(getattr(torch, param.device.type, None), "current_stream"):
        streams.call_in_order(arrived, row, param.device)
    else:
        arrived(row)


def _remove_all(handles: Sequence[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` as the running backward pass ends, after those that were queued before."""
    _torch.queue_callback(partial(_call_uncompiled, callback))


@_torch.disable_dynamo
def _call_uncompiled(callback: Callable[[], None]) -> None:
    callback()


class BackwardEnd:
    """Calls `ended` once, as the outermost of the running backward passes ends.

    Reentrant checkpointing nests one pass in another, and the inner one's end is not the end.
    Of several that share a pass, one that has its `turn` is called first, and then the oldest,
    whichever of them the pass reached first. A `quiet` one starts no collective, and comes last.
    """

    def __init__(
        self, ended: Callable[[], None], turn: Turn | None = None, quiet: bool = False
    ) -> None:
        self._ended, self._turn, self._is_quiet = weakref.WeakMethod(ended), turn, quiet
        self._passes: set[int] = set()
        self._handles: list[RemovableHandle] = []
        _ends[next(_serials)] = self

    def expect(self, *_: object) -> None:
        running = _torch.current_graph_task_id()
        if running not in self._passes:
            self._passes.add(running)
            after_backward(partial(self._pass_ended, running))

    def _pass_ended(self, task: int) -> None:
        outer: Any = _torch.current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if following:
            self._handles.append(following[0].register_prehook(self.expect))
            return
        due = [end for end in _ends.values() if task in end._passes]
        if sum(not end._is_quiet for end in due) > 1:
            stop_overlapping()
        for end in sorted(due, key=lambda x: (x._is_quiet, not (x._turn and x._turn.is_mine))):
            end._call()

    def _call(self) -> None:
        _remove_all(self._handles)
        self._passes, self._handles = set(), []
        ended = self._ended()
        if ended is not None:
            ended()


class Schedule:
    """Says when each bucket of rows can go. Every rank sends them all, in the order given.

    A gradient may arrive in several parts, as a weight in two checkpointed blocks does. So the
    first round sends nothing early, and shows how many parts to wait for from then on.
    """

    def __init__(
        self, params: Sequence[Tensor], buckets: Sequence[Sequence[int]], remedy: str, turn: Turn
    ) -> None:
        self._params = {id(params[row]): params[row] for rows in buckets for row in rows}
        self._sizes = list(map(len, buckets))
        self._bucket_of = {row: index for index, rows in enumerate(buckets) for row in rows}
        self._remedy, self._turn = remedy, turn
        self._expected: dict[int, int] = {}
        self.sends_early = can_overlap(turn.source)
        _schedules.add(self)
        self.restart()

    def restart(self) -> None:
        self.sent, self._is_early = 0, False
        self._counts: dict[int, int] = {}
        self._awaited = list(self._sizes)

    def arrive(self, row: int) -> range:
        """Notes a gradient, and returns the buckets to send now."""
        bucket = self._bucket_of.get(row)
        if bucket is None:
            return range(0)
        if not self._counts:
            self._is_early = self.sends_early and self._turn.is_mine and not self._shares_the_pass()
        parts = self._counts[row] = self._counts.get(row, 0) + 1
        if bucket < self.sent:
            raise RuntimeError(
                f"a parameter got {parts} gradients in one backward pass, more than in any before, "
                f"and its sum had already been sent to the other ranks. Pass {self._remedy}."
            )
        self._awaited[bucket] -= parts == self._expected.get(row)
        first, is_early = self.sent, self._is_early and self.sends_early
        while is_early and self.sent < len(self._sizes) and not self._awaited[self.sent]:
            self.sent += 1
        return range(first, self.sent)

    def finish(self) -> range:
        """Ends the round, and returns the buckets that are left."""
        left = range(self.sent, len(self._sizes))
        if self._counts and self._counts != self._expected:
            seen, known = self._counts, self._expected
            self._expected = {r: max(seen.get(r, 1), known.get(r, 1)) for r in self._bucket_of}
        self.restart()
        return left

    def _shares_the_pass(self) -> bool:
        """Another sender may wait in another group for a rank that is waiting for these buckets."""
        return any(
            key not in self._params and param.requires_grad and _torch.may_reach(param)
            for other in list(_schedules)
            if other is not self
            for key, param in other._params.items()
        )
