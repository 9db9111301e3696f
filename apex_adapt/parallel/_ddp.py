"""apex's `DistributedDataParallel`, on torch's class and torch's reducer.

torch's wrapper decides in `forward` what the next backward will reduce. apex's scripts expect every
backward to reduce whatever it reached, so here the reducer is driven from backward alone.
"""

from __future__ import annotations

import math
import warnings
from contextlib import nullcontext
from typing import Any, Iterable, NamedTuple, NoReturn, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..combine._overlap import BackwardEnd, GradHooks, Schedule, after_backward, renew_accumulators
from ..combine._own_group import Turn
from ..combine._ranks import Group, UsedParameters, into_buckets, require_group, require_same

_c10d: Any = dist  # for the reducer's bindings, which are not annotated

# The attributes that a copy makes for itself.
_LOCAL = ("_groups", "_turn", "_schedule", "_hooks", "_end", "_used_anywhere", "allreduce_buffers")


class _Arithmetic(NamedTuple):
    """grad = after * the sum over the ranks of (grad / before)."""

    before: float
    after: float
    in_fp32: bool


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages the module's gradients over the default group, in every backward pass.

    Rank 0's parameters are broadcast once, and buffers never are. Parameters may go unused on
    any rank, so long as its backward reaches one. docs/parallel.md describes the arguments.
    """

    reducer: Any
    message_size: int
    delay_allreduce: bool
    allreduce_trigger_params: list[Tensor] | None

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Iterable[Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: tuple[Sequence[Group], Sequence[object]] | None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        params: list[Tensor] = list(module.parameters())
        triggers = None if allreduce_trigger_params is None else list(allreduce_trigger_params)
        if shared_param is not None:
            raise ValueError("shared_param is not needed: shared parameters work. Leave it out.")
        if delay_allreduce and (triggers is not None or num_allreduce_streams > 1):
            raise ValueError(
                "delay_allreduce=True sends everything at once, so it takes neither "
                "allreduce_trigger_params nor num_allreduce_streams. Leave one side out."
            )
        if not set(map(id, triggers or ())) <= set(map(id, params)):
            raise ValueError("allreduce_trigger_params must be parameters of the module")
        _require_positive(
            message_size=message_size,
            num_allreduce_streams=num_allreduce_streams,
            gradient_predivide_factor=gradient_predivide_factor,
        )
        if gradient_average_split_factor is not None:
            warnings.warn(
                "gradient_average_split_factor has no effect, as in apex. Use "
                "gradient_predivide_factor.",
                stacklevel=2,
            )
        require_group("DistributedDataParallel")
        require_same(params, "the module's parameters")

        before = gradient_predivide_factor
        after = before / dist.get_world_size() if gradient_average else 1.0
        vars(self).update(
            message_size=message_size,
            delay_allreduce=delay_allreduce,
            allreduce_trigger_params=triggers,
            prof=prof,
            _arithmetic=_Arithmetic(before, after, allreduce_always_fp32),
            _groups=_groups(num_allreduce_streams, allreduce_communicators),
        )
        with warnings.catch_warnings():  # its successor cannot spare buffers the first broadcast
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            super().__init__(
                module,
                broadcast_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=retain_allreduce_buffers,
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            trainable = _trainable(self.module)
            if trainable and trainable != self._built_for:
                self.__setstate__(self.__getstate__())
            self.require_forward_param_sync = self.require_backward_grad_sync  # as torch's does
        return self.module(*args, **kwargs)

    def disable_allreduce(self) -> None:
        """Keeps gradients on this rank. The first backward after `enable_allreduce` sends them."""
        self.require_backward_grad_sync = False

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "join() is not supported here. Use torch.nn.parallel.DistributedDataParallel."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key not in _LOCAL}

    def _ddp_init_helper(self, *args: Any, **kwargs: Any) -> None:
        """torch calls this to make the reducer, on construction and in `__setstate__`."""
        parameters, sparse = args[:2]
        self._params, self._built_for = parameters, _trainable(self.module)
        self._buckets = self._cut(sparse)
        limits = [0] * len(self._buckets)
        self.reducer = _c10d.Reducer(
            parameters,
            self._buckets,
            limits,
            self.process_group,
            sparse,
            gradient_as_bucket_view=self.gradient_as_bucket_view,
        )
        self.reducer._remove_autograd_hooks()
        renew_accumulators(parameters)  # The reducer still holds those that it hooked.
        self.logger = _c10d.Logger(self.reducer)
        self.reducer.set_logger(self.logger)
        self._turn = Turn(None)
        self._choose_comm_hook()
        self._sparse = [param for param, is_sparse in zip(parameters, sparse) if is_sparse]
        self._schedule = Schedule(parameters, self._buckets, "delay_allreduce=True", self._turn)
        self._used_anywhere = UsedParameters(len(parameters), parameters[0].device)
        self._hooks = GradHooks(parameters, self._arrive)
        self._end = BackwardEnd(self._finish, self._turn)

    def _cut(self, sparse: list[bool]) -> list[list[int]]:
        params, triggers = self._params, self.allreduce_trigger_params
        cuts = set(map(id, triggers or ()))

        def is_full(size: int, row: int) -> bool:
            if triggers is not None:
                return id(params[row]) in cuts
            return not self.delay_allreduce and size >= self.message_size

        rows = range(len(params))[::-1]  # backward's usual order
        dense = into_buckets(params, (row for row in rows if not sparse[row]), is_full)
        return [*dense, *([row] for row in rows if sparse[row])]

    def _choose_comm_hook(self) -> None:
        groups = vars(self).setdefault("_groups", [None])
        self.allreduce_buffers: list[Tensor | None] = []
        if self.gradient_as_bucket_view:
            self.allreduce_buffers = [None] * len(self._buckets)
        plain = self._arithmetic == (1, 1 / dist.get_world_size(), False) and groups == [None]
        if not plain or self.allreduce_buffers or self.prof:
            state = self._arithmetic, groups, self._turn, self.allreduce_buffers, self.prof
            _c10d._register_comm_hook(self.reducer, state, _all_reduce)
        for hook, state in vars(self).get("_comm_hooks", ()):
            _c10d._register_comm_hook(self.reducer, state, hook)

    def _arrive(self, row: int) -> None:
        self._end.expect()
        # The script's communication hook picks its own group, which other code may be using.
        may_overlap = not (self.delay_allreduce or vars(self).get("_comm_hooks"))
        if self.require_backward_grad_sync and may_overlap:
            self._send(self._schedule.arrive(row))

    def _send(self, buckets: range) -> None:
        for index in buckets:
            if index == 0:
                self.reducer._update_process_group(self._turn.group())
                self.reducer.prepare_for_backward([])
            for row in self._buckets[index]:
                _ = self._params[row].grad  # amp then adds what earlier blocks have left unsent.
                self.reducer._autograd_hook(row)

    def _finish(self) -> None:
        self.require_forward_param_sync = self.require_backward_grad_sync  # amp goes by it
        if not self.require_backward_grad_sync:
            return
        present = [param.grad is not None for param in self._params]
        for param in self._sparse:
            if param._grad is None:
                param._grad = param.new_zeros(1, *param.shape[1:]).expand_as(param).to_sparse(1)
        self._send(self._schedule.finish())
        used = self._used_anywhere(present, self._turn.group())
        self._turn.end_round()
        idle = [param for param, is_used in zip(self._params, used) if not is_used]

        def drop_zeros() -> None:
            for param in idle:
                param._grad = None

        after_backward(drop_zeros)  # the reducer hands out its results in a callback too


def _all_reduce(state: Any, bucket: Any) -> Any:
    (before, after, in_fp32), groups, turn, retained, prof = state
    flat, index = bucket.buffer(), bucket.index()
    group = groups[index % len(groups)] or turn.group()
    if retained:
        retained[index] = flat
    with torch.profiler.record_function(f"allreduce bucket {index}") if prof else nullcontext():
        sent = flat.float() if in_fp32 and flat.itemsize < 4 else flat
        if before != 1:
            sent.div_(before)
        work: Any = dist.all_reduce(sent, group=group, async_op=True)

    def rescale(done: Any) -> Tensor:
        total = done.value()[0].mul_(after)
        return total if sent is flat else flat.copy_(total)

    return work.get_future().then(rescale)


def _trainable(module: nn.Module) -> list[object]:
    return [(id(p), p.dtype, p.device) for p in module.parameters() if p.requires_grad]


def _groups(count: int, given: tuple[Sequence[Group], Sequence[object]] | None) -> list[Group]:
    """The buckets take turns on these. Each has a stream of its own."""
    if given is None:
        return [None] if count == 1 else [dist.new_group() for _ in range(count)]
    if [len(part) for part in given] != [count, count]:
        raise ValueError(
            f"allreduce_communicators must be (groups, streams), with num_allreduce_streams="
            f"{count} of each"
        )
    return list(given[0])


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, (int, float)) or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number; got {value!r}")
