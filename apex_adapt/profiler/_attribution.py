"""Picks out of a timeline the ops that did the work, and finds the module and phase of each."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

from . import _marks
from ._costs import NO_COST, Cost, is_free, is_wrapper
from ._records import BACKWARD, FORWARD, NO_MODULE, OPTIMIZER, Kernel, Op, Span, Trace
from ._timeline import Node

_BACKWARD_NODE = "autograd::engine::evaluate_function: "
_OPTIMIZER = re.compile(r"Optimizer\.\w+#(.*)\.\w+$")
_TORCHS_OWN = re.compile(r"aten::|autograd::|torch::|\w+Backward\d$|detach$")
_LABEL = "layer:"
_ACCUMULATE = "AccumulateGrad"
_EXCHANGE = "(gradient exchange)"
_SKIPPED = Cost("fused", "", "(skipped)", "", 0, 0)


class _Place(NamedTuple):
    """The fields of an `Op` that come from the events around it."""

    phase: str = FORWARD
    module: str = NO_MODULE
    call: str = ""
    labels: str = ""
    stack: str = ""
    sequence: int = -1
    forward: int = -1


_OUTSIDE = _Place()


class Attribution:
    """Fills the tables of a trace with what lies between two times.

    What came earlier is visited too, as its backward may come later.
    """

    def __init__(self, trace: Trace, start: int, end: int, accelerated: bool) -> None:
        self._trace, self._origin, self._end, self._accelerated = trace, start, end, accelerated
        self._matmuls = 0
        # By sequence number, and whether the op was recomputed in backward: threads count apart.
        self._forward: dict[tuple[int, bool], _Place] = {}
        self._last_backward = _Place(BACKWARD)
        self._after_backward: int | None = None

    def visit(self, node: Node, place: _Place = _OUTSIDE) -> None:
        if node.mark is _marks.HIDDEN or node.start >= self._end:
            return
        if node.name.endswith("(dynamo_timed)"):  # the compiler runs ops on tensors without data
            self._add_span(node.name, node)
            return
        place, first = self._enter(node, place), len(self._trace.ops)
        if node.is_forward:  # of the ops with one number, the last made the node
            key = (node.sequence, place.phase == BACKWARD)
            place = self._forward[key] = place._replace(sequence=node.sequence)

        if self._is_whole(node):
            self._add_whole(node, place)
        else:
            self._add_parts(node, place)

        if node.is_forward and self._forward[key] is place and len(self._trace.ops) > first:
            self._forward[key] = place._replace(forward=len(self._trace.ops) - 1)
        if place.phase == BACKWARD:
            self._after_backward = len(self._trace.ops)

    def _enter(self, node: Node, place: _Place) -> _Place:
        name, mark = node.name, node.mark
        if isinstance(mark, _marks.Module):
            self._add_span(mark.name, node)
            if place.phase == FORWARD:
                self._after_backward = None
            phase = BACKWARD if place.phase == BACKWARD else FORWARD  # a closure runs in the step
            return _Place(phase, mark.name, labels=place.labels)
        if isinstance(mark, _marks.Call):
            return place if place.stack else place._replace(call=mark.name, stack=mark.stack)
        if name.startswith(_BACKWARD_NODE):
            self._add_span(name[len(_BACKWARD_NODE) :], node)
            return self._link(node, nested=place.phase == BACKWARD)
        if mark is None and (node.category == "user_annotation" or _is_range(name)):
            self._add_span(name, node)
            optimizer = _OPTIMIZER.match(name)
            if optimizer:
                self._claim_for_optimizer()
                return _Place(OPTIMIZER, f"({optimizer[1]})", labels=place.labels)
            if name.startswith(_LABEL):
                labels = f"{place.labels}:{name[len(_LABEL) :]}"
                return place._replace(labels=labels if place.labels else labels[1:])
            return place
        if name.startswith("c10d::") and place.call == _ACCUMULATE:  # a bucket of many modules
            return _Place(BACKWARD, _EXCHANGE, name)
        if place.call or not (mark is None or isinstance(mark, _marks.Fused)):
            return place
        return place._replace(call=mark.name if mark else name)

    def _link(self, node: Node, nested: bool) -> _Place:
        name = node.name[len(_BACKWARD_NODE) :]
        inner = next((x for x in node.children if x.name == name), node)  # a hook may come first
        sequence = inner.sequence
        forward = self._forward.get((sequence, nested)) or self._forward.get((sequence, not nested))
        if forward is not None:
            self._last_backward = forward._replace(phase=BACKWARD)
        elif name.endswith(_ACCUMULATE):  # it runs straight after the node that feeds it
            return self._last_backward._replace(call=_ACCUMULATE, sequence=-1, forward=-1)
        else:
            self._last_backward = _Place(BACKWARD, call=name, sequence=sequence)
        return self._last_backward

    def _claim_for_optimizer(self) -> None:
        """What ran between backward and the step is unscaling and clipping."""
        ops = self._trace.ops
        if self._after_backward is not None:
            for index in range(self._after_backward, len(ops)):
                ops[index] = ops[index]._replace(phase=OPTIMIZER)
        self._after_backward = None

    def _is_whole(self, node: Node) -> bool:
        """Whether a node is one op, rather than a wrapper around others."""
        if isinstance(node.mark, _marks.Fused) or node.is_wait:
            return True
        if not node.name.startswith("aten::") or is_wrapper(node.name):
            return False
        if any(child.name == node.name for child in node.children):
            return False  # autocast, or a dispatch mode, has called it again
        if not node.children or is_free(node.name) or _cost(node).bytes:
            return True
        return not any(_cost(inner).kind == "matmul" for inner in node.descendants())

    def _add_whole(self, node: Node, place: _Place) -> None:
        nodes = node.descendants()
        kernels = [kernel for inner in nodes for kernel in inner.kernels]
        if node.name.startswith("aten::") and is_free(node.name) and not kernels:
            return
        cost = _cost(node)
        if node.name in ("aten::_to_copy", "aten::clone"):  # only the copy inside has both dtypes
            cost = next((_cost(x) for x in nodes if x.name == "aten::copy_"), cost)
        if not place.stack:
            lines = (x.mark.source for x in nodes if isinstance(x.mark, _marks.Line))
            place = place._replace(stack=next(lines, ""))
        wait = sum(inner.end - inner.start for inner in nodes if inner.is_wait)
        hidden = sum(inner.end - inner.start for inner in nodes if inner.mark is _marks.HIDDEN)
        self._add_op(node, place, cost, kernels, max(node.end - node.start - hidden, 0), wait)

    def _add_parts(self, node: Node, place: _Place) -> None:
        """What a wrapper does by itself, such as a compiled graph or an extension, is an op too."""
        matmuls = self._matmuls
        for child in node.children:
            self.visit(child, place)
        is_foreign = node.category == "cpu_op" and not _TORCHS_OWN.match(node.name)
        if node.kernels or (is_foreign and not self._accelerated and not _only_passes_on(node)):
            own = node.end - node.start - sum(child.end - child.start for child in node.children)
            cost = _cost(node) if self._matmuls == matmuls else NO_COST
            self._add_op(node, place, cost, node.kernels, max(own, 0), 0)

    def _add_op(
        self, node: Node, place: _Place, cost: Cost, kernels: Sequence[Node], host: int, wait: int
    ) -> None:
        if node.end <= self._origin:
            return
        ops = self._trace.ops
        self._matmuls += cost.kind == "matmul"
        for kernel in sorted(kernels, key=lambda kernel: kernel.start):
            self._trace.kernels.append(self._kernel(len(ops), kernel))
        time = sum(kernel.end - kernel.start for kernel in kernels) if self._accelerated else host
        name = node.name if node.mark is None else getattr(node.mark, "name", "(no op)")
        timing = (node.thread, node.start - self._origin, host, time, wait)
        ops.append(Op._make((name, *cost, *place, *timing)))

    def _kernel(self, op: int, node: Node) -> Kernel:
        device, stream = (int(node.args.get(key, 0)) for key in ("device", "stream"))
        grid, block = (",".join(map(str, node.args.get(key, ()))) for key in ("grid", "block"))
        start, time = node.start - self._origin, node.end - node.start
        return Kernel(op, node.name, start, time, device, stream, grid, block)

    def _add_span(self, name: str, node: Node) -> None:
        start, end = max(node.start, self._origin), min(node.end, self._end)
        if node.end > self._origin:
            self._trace.spans.append(Span(name, node.thread, start - self._origin, end - start))


def _is_range(name: str) -> bool:
    """Some profilers file a range under ops."""
    return name.startswith(("Optimizer.", _LABEL))


def _only_passes_on(node: Node) -> bool:
    return any(isinstance(x.mark, _marks.Fused) or x.name == node.name for x in node.children)


def _cost(node: Node) -> Cost:
    if isinstance(node.mark, _marks.Fused):
        return _SKIPPED if node.mark.skip else node.mark.cost or NO_COST
    return node.cost
