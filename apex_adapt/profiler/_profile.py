"""Records the per-op profile."""

from __future__ import annotations

import gc
import warnings
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, Iterable, Iterator
from weakref import ref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _torch
from ..dispatch._runtime import home_device, runtime
from ..dispatch._tracing import Event
from . import _fused, _limits, _marks, _reads, _timeline
from ._attribution import Attribution
from ._modules import Follower, Models, Names, as_models, ignoring
from ._records import Trace
from ._report import Report

_MOST_MARKS = 20_000  # with `steps`, in case the steps never come


@contextmanager
def profile(model: Models = None, *, skip: int = 0, steps: int | None = None) -> Iterator[Report]:
    """Records every op of the block. The report is filled in when the block ends, in any way.

    Args:
        model: a module, or a list of them, by which the modules are named and the device is
            known. Modules outside it are recorded too.
        skip: optimizer steps to leave out at the start. The last of them is recorded, and
            reported if no other follows.
        steps: the most optimizer steps to record. The block runs on after them. With this, the
            recording also ends after 20,000 calls of modules.
    """
    models = as_models(model)
    if type(skip) is not int or skip < 0:
        raise ValueError(f"skip must be a whole number of at least 0; got {skip!r}")
    if steps is not None and (type(steps) is not int or steps < 1):
        raise ValueError(f"steps must be None or a whole number of at least 1; got {steps!r}")
    _refuse_another_profiler()
    report, recording = Report(), _Recording(models, skip, steps)
    try:
        with recording.running():
            yield report
    finally:
        with _without_collections():
            recording.close()
            recording.fill(report)


class _Recording:
    def __init__(self, models: list[nn.Module], skip: int, steps: int | None) -> None:
        self._models, self._skip, self._limit = models, skip, steps
        self._follower = Follower(Names(models), self._enter, lambda mark, _: _marks.end(mark))
        self._optimizer: ref[Optimizer] | None = None
        self._steps = 0
        self._device: torch.device | None = None  # known once the recording has begun
        self._recorder = ExitStack()
        self._marks: list[Any] = []
        self._events: Iterable[Event] = ()

    @contextmanager
    def running(self) -> Iterator[None]:
        counting = register_optimizer_step_post_hook(self._after_step)
        with counting, self._follower.following():
            if not self._skip:
                self._start()
            yield

    def _enter(self, module: nn.Module, name: str, outermost: bool) -> Any:
        # As late as this, so that a script can choose its device first.
        if self._device is None and self._steps >= self._skip - 1:
            self._start()
        elif outermost and self._limit and _marks.active and len(self._marks) > _MOST_MARKS:
            self.close()
            message = f"the profile is full after {self._steps} optimizer steps, and ends here"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return _marks.begin(_marks.Module(name))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Of several optimizers, the first to step is the one that counts."""
        if self._optimizer is None or self._optimizer() is None:
            self._optimizer = ref(optimizer)
        if self._optimizer() is optimizer:
            self._steps += 1
            _marks.end(_marks.begin(_marks.STEP))
            if self._limit and self._steps == self._skip + self._limit:
                self.close()

    def _start(self) -> None:
        _refuse_another_profiler()
        tensors = [x for model in self._models for x in chain(model.parameters(), model.buffers())]
        self._device = device = home_device(tensors) if tensors else runtime().backend.device()
        backend = runtime().on(device).backend
        backend.synchronize(device)
        self._recorder.enter_context(ignoring(".*Profiler clears events at the end of each cycle"))
        self._events = self._recorder.enter_context(backend.record(device))
        self._recorder.enter_context(_as_the_only_profiler())
        self._recorder.enter_context(_fused.marked())
        self._recorder.enter_context(_reads.marked())
        self._recorder.callback(self._stop)
        _marks.active = self._marks

    def close(self) -> None:
        with _surviving_a_loss(), _without_collections():
            self._recorder.close()

    def _stop(self) -> None:
        _marks.end(_marks.begin(_marks.END))
        _marks.active = None

    def fill(self, trace: Trace) -> None:
        if self._device is None:
            warnings.warn(
                f"nothing was profiled: recording begins at a module's forward in step "
                f"{self._skip}, and {self._steps} steps ran. Set skip to 0.",
                RuntimeWarning,
                stacklevel=4,
            )
            return
        roots: list[_timeline.Node] = []
        with _surviving_a_loss():
            roots, accelerated = _timeline.build(self._events, self._marks)
        self._events = ()
        if not roots:
            return
        start, end = self._window(roots, trace)
        attribution = Attribution(trace, start, end, accelerated)
        for root in roots:
            attribution.visit(root)
        ends = (kernel.start_ns + kernel.time_ns for kernel in trace.kernels)
        trace.wall_ns = max(end - start, max(ends, default=0))
        trace.watched = _marks.HIDDEN in self._marks

        device = self._device if accelerated else torch.device("cpu")
        chosen = runtime().on(device)
        facts = ", ".join(map(str, (chosen.backend.hardware() or {}).values()))
        trace.device = f"{device} ({facts})" if facts else str(device)
        trace.matmul_multiple = chosen.profile.matmul_multiple
        trace.limits = _limits.measure(
            device, {op.dtype for op in trace.ops if op.kind == "matmul"}
        )

    def _window(self, roots: list[_timeline.Node], trace: Trace) -> tuple[int, int]:
        """The times between which events count: not the warm-up, nor the profiler's own end."""
        nodes = [node for root in roots for node in root.descendants() if node.mark is not None]
        steps = sorted(node.end for node in nodes if node.mark is _marks.STEP)
        end = next((node.start for node in nodes if node.mark is _marks.END), roots[-1].end)
        has_warm_up = bool(self._skip) and len(steps) > 1
        trace.steps = len(steps) - has_warm_up
        return steps[0] if has_warm_up else roots[0].start, end


def _refuse_another_profiler(*_: Any, **__: Any) -> None:
    if _marks.active is not None or _torch.is_profiler_enabled():
        raise RuntimeError(
            "a profiler is already running, and torch allows one. End that first; under "
            "`apex-adapt trace`, turn off the script's own."
        )


@contextmanager
def _as_the_only_profiler() -> Iterator[None]:
    """torch would let a second one take over, and then crash the process as the first ends."""
    functions = vars(torch.autograd.profiler)
    original = functions["_prepare_profiler"]
    functions["_prepare_profiler"] = _refuse_another_profiler
    try:
        yield
    finally:
        functions["_prepare_profiler"] = original


@contextmanager
def _surviving_a_loss() -> Iterator[None]:
    """A profiler's failure must not end the user's training."""
    try:
        yield
    except RuntimeError as error:
        warnings.warn(f"the profile is lost: {error}", RuntimeWarning, stacklevel=2)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A million new objects, none of them garbage, would be scanned again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
