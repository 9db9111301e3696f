"""Watches training for infs, NaNs and underflows."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from ..amp._nested import leaves
from ..dispatch._intercept import intercepted
from ..dispatch._runtime import runtime
from . import _diagnosis, _magnitudes, _marks, _recorder
from ._ledger import NOWHERE, Ledger, Site, Value, is_measurable
from ._magnitudes import Sample
from ._modules import Follower, Models, Names, as_models
from ._records import BACKWARD, Fault, Trace
from ._report import Report
from ._scales import History, OverflowCheck
from ._sites import Sites

_MOST_VALUES = 20_000  # in a ledger, when no backward comes to end an iteration
_MOST_FAULTS = 100
_SAMPLE_EVERY = 10  # iterations, and whenever the scale has moved
_CAN_STOP_COMPILER = hasattr(torch.compiler, "set_stance")

_MULTIPLY = torch.ops.aten.mul.Tensor
_ONES_LIKE = torch.ops.aten.ones_like.default
_UPDATE_SCALE = torch.ops.aten._amp_update_scale_.default


@contextmanager
def numerics(model: Models = None) -> Iterator[Report]:
    """Finds where each inf or NaN of the block begins, and which gradients underflow.

    An iteration is a forward and its backward. Its faults and its scale reach the report when the
    next one begins, and the gradients do when the block ends, in any way.

    Args:
        model: a module, or a list of them, by which the modules are named. Others are watched too.
    """
    report = Report()
    watch = _Watch(Names(as_models(model)), report)
    try:
        with watch.running():
            yield report
    finally:
        watch.finish()


class _Iteration:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.has_backward = False
        self.outcomes: list[Value] = []  # where an inf or NaN does harm, in order of time
        self.outputs: set[Value] = set()  # those of the outcomes in which -inf may be meant
        self.checks: list[OverflowCheck] = []
        self.factor: Tensor | float = 1.0  # of the last product that may have scaled a loss
        self.samples: dict[tuple[str, str], Sample] = {}


class _Mode(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return not _CAN_STOP_COMPILER  # torch's guard against it would slow every op

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(op, args, kwargs or {})


class _Watch:
    def __init__(self, names: Names, trace: Trace) -> None:
        self._names, self._trace = names, trace
        self._follower = Follower(names, self._enter, self._leave)
        self._now, self._sites = _Iteration(), Sites()
        self._hooks: Any = WeakIdKeyDictionary()  # by parameter
        self._history = History(trace.scales)
        self._samples: dict[tuple[str, str], Sample] = {}
        self._has_cause = False  # for the next skip, while gradients accumulate
        self._is_on = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._follower.following())
            stack.enter_context(intercepted(self._update_scale, ["update_scale"]))
            if _CAN_STOP_COMPILER:  # or it gives up on a function for good
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_Mode(self._run))
            self._is_on = True
            yield

    def finish(self) -> None:
        self._is_on = False
        for handle in self._hooks.values():
            handle.remove()
        self._settle()
        with _unwatched():
            samples = reversed(self._samples.items())  # backward met them from last to first
            self._trace.gradients = [_magnitudes.summarize(*key, taken) for key, taken in samples]

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._follower.in_worker():
            return op(*args, **kwargs)
        call, task = self._follower.current, _torch.current_graph_task_id()
        if task >= 0 and call is None:
            site, self._now.has_backward = self._sites.of_backward(task), True
        else:
            site = call.site if call else NOWHERE
            self._sites.note(site, task)
            if len(self._now.ledger.values) > 10 * _MOST_VALUES and task < 0:
                self._settle()

        now = self._now
        if op is _MULTIPLY and task < 0 and call is None and _may_be_loss(args[0]):
            with _unwatched():
                now.factor = _as_factor(args[1])
        elif op is _ONES_LIKE and _may_be_loss(args[0]):  # this is how backward begins
            self._add_outcome(args[0])
            if type(args[0].grad_fn).__name__ != "MulBackward0":
                now.factor = 1.0
        elif op is _UPDATE_SCALE:  # of torch's GradScaler
            with _unwatched():
                now.checks.append(
                    OverflowCheck(args[0].data_ptr(), args[0].clone(), args[2].clone())
                )
        return _recorder.run(now.ledger, op, args, kwargs, site)

    def _update_scale(self, _: str, method: Callable[..., Any], state: Tensor, *args: Any) -> Any:
        with _unwatched():
            scale = state[0].clone()
        outcome = method(state, *args)
        self._now.checks.append(OverflowCheck(state.data_ptr(), scale, outcome[0]))
        return outcome

    def _enter(self, module: nn.Module, name: str, outermost: bool) -> _Call:
        outermost = outermost and _torch.current_graph_task_id() < 0
        if outermost:
            if self._now.has_backward or len(self._now.ledger.values) > _MOST_VALUES:
                self._settle()
            self._hook_parameters(module, name)
        in_loss = type(module).__name__.endswith(("Loss", "Criterion"))
        return _Call(Site(name, in_loss=in_loss), outermost, bool(module._parameters))

    def _leave(self, call: _Call, output: Any) -> None:
        if call.has_weights and is_measurable(output) and output.grad_fn is not None:
            output.register_hook(self._hook(call.site.module, "output"))
        if call.outermost:
            for x in leaves(output):
                self._now.outputs.update(self._add_outcome(x))

    def _hook_parameters(self, root: nn.Module, root_name: str) -> None:
        for module in root.modules():
            for name, param in module.named_parameters(recurse=False):
                if is_measurable(param) and param.requires_grad and param not in self._hooks:
                    hook = self._hook(self._names.of(module, root_name), name)
                    self._hooks[param] = param.register_hook(hook)

    def _hook(self, module: str, tensor: str) -> Callable[[Tensor], None]:
        def on_gradient(grad: Tensor) -> None:
            if not (self._is_on and is_measurable(grad)):
                return
            is_due = self._is_due(self._samples.get((module, tensor)))
            value = self._now.ledger.maker_of(grad)
            if is_due or value is None or value.site.phase != BACKWARD:
                with _unwatched():
                    value = self._now.ledger.value_of(grad)
                    narrowest = min(grad.dtype, value.dtype, key=lambda dtype: dtype.itemsize)
                    taken = Sample(_magnitudes.sample(grad), narrowest, self._trace.iterations)
                    self._now.samples[module, tensor] = taken
            if tensor != "output":
                self._now.outcomes.append(value)

        return unserializable_hook(on_gradient)

    def _is_due(self, last: Sample | None) -> bool:
        trace = self._trace
        if last is None or trace.iterations >= last.iteration + _SAMPLE_EVERY:
            return True
        return bool(trace.scales) and trace.scales[-1][2:] != (last.scale, False)

    def _add_outcome(self, x: Any) -> list[Value]:
        with _unwatched():
            values = [self._now.ledger.value_of(x)] if is_measurable(x) else []
        self._now.outcomes += values
        return values

    def _settle(self) -> None:
        ended, self._now, trace = self._now, _Iteration(), self._trace
        self._sites.age()
        with _unwatched():
            ended.ledger.read()
            scales = self._history.add(trace.iterations, ended.checks)
            scale = self._history.scale_of(scales, ended.factor)
        skipped = any(entry.skipped for entry in scales)

        flaws = (
            flaw
            for value in ended.outcomes
            if (flaw := value.flaw()) and not (flaw.may_be_mask and value in ended.outputs)
        )
        harmed = next(flaws, None)
        if harmed is not None:
            _add_fault(trace.faults, _diagnosis.diagnose(harmed, scale, trace.iterations))
        elif skipped and not self._has_cause:
            facts = (runtime().saturates, scale, trace.iterations)
            _add_fault(trace.faults, _diagnosis.explain_skip(ended.ledger.values, *facts))
        elif not skipped:
            self._samples.update({k: x._replace(scale=scale) for k, x in ended.samples.items()})
        self._has_cause = not scales and (self._has_cause or harmed is not None)
        trace.iterations += ended.has_backward
        trace.skipped += skipped


class _Call(NamedTuple):
    site: Site
    outermost: bool
    has_weights: bool


@contextmanager
def _unwatched() -> Iterator[None]:
    """Any other dispatch mode stays on."""
    is_ours = isinstance(_torch.current_dispatch_mode(), _Mode)
    without_ours = _torch.pop_mode_temporarily() if is_ours else nullcontext()
    with without_ours, _marks.marked(_marks.HIDDEN), torch.no_grad():
        yield


def _may_be_loss(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and x.numel() == 1


def _as_factor(x: Any) -> Tensor | float:
    """A copy, as a scaler changes its scale in place."""
    if isinstance(x, (int, float)):
        return x
    is_constant = is_measurable(x) and x.numel() == 1 and not x.requires_grad
    return x.clone() if is_constant else 1.0


def _add_fault(faults: list[Fault], new: Fault) -> None:
    for index, known in enumerate(faults):
        if known[:4] == new[:4]:
            count = known.iterations + 1
            faults[index] = known._replace(last_iteration=new.last_iteration, iterations=count)
            return
    if sum(known.kind == new.kind for known in faults) < _MOST_FAULTS:
        faults.append(new)
