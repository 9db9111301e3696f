"""Runs one stage of a pipeline through its timetable."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...combine._ranks import talking
from ...dispatch import device
from . import parallel_state
from .models import unwrap_model
from .parallel_state import PIPELINE
from .timetable import Pass, Pipeline, Tick, timetable


@dataclass
class Wire:
    """What travels between the stages. `shapes[s]` are those of what stage s sends forward."""

    shapes: Sequence[Sequence[tuple[int, ...]]]
    dtype: torch.dtype


@dataclass
class Syncing:
    """The trainer's means to reduce the gradients once for each step, and to fetch the weights."""

    hold_back: Callable[[], ContextManager[Any]] | None = None
    send_grads: Callable[[nn.Module], Any] | None = None
    fetch_weights: Callable[[nn.Module], Any] | None = None


class Stage:
    """`forward` takes a chunk and a pass. It returns the output, and the function for its loss."""

    def __init__(
        self,
        pipeline: Pipeline,
        chunks: Sequence[nn.Module],
        forward: Callable[[nn.Module, Pass], tuple[Any, Any]],
        casts: Callable[[], ContextManager[Any]],
        wire: Wire,
        syncing: Syncing,
    ) -> None:
        self._pipeline, self._chunks, self._step = pipeline, chunks, forward
        self._casts, self._wire, self._syncing = casts, wire, syncing
        self._own = PIPELINE.rank() if pipeline.stages > 1 else 0
        self._received: dict[Pass, list[Tensor]] = {}
        self._graphs: dict[Pass, tuple[list[Tensor], list[Tensor]]] = {}  # inputs and outputs
        self._transfers: list[Any] = []
        self._in_transit: dict[Pass | None, list[Tensor]] = {}  # None has what is being sent
        self._reports: list[Any] = []

    def run(self, scale: Tensor | float) -> list[Any]:
        """Returns the loss function's reports, which only the last stage has."""
        chunk_before = parallel_state.get_virtual_pipeline_model_parallel_rank()
        try:
            for tick in timetable(self._pipeline, self._own):
                self._exchange(tick, self._compute(tick.work, scale) if tick.work else [])
            self._wait()
        finally:
            parallel_state.set_virtual_pipeline_model_parallel_rank(chunk_before)
        return self._reports

    def _compute(self, work: Pass, scale: Tensor | float) -> list[Tensor]:
        if work in self._in_transit:
            self._wait()
        if len(self._chunks) > 1:
            parallel_state.set_virtual_pipeline_model_parallel_rank(work.chunk)
        chunk, received = self._chunks[work.chunk], self._received.pop(work, [])
        syncing, is_last = self._syncing, work.microbatch == self._pipeline.microbatches - 1
        if work.is_forward and work.microbatch == 0 and syncing.fetch_weights:
            syncing.fetch_weights(chunk)

        # In a pipeline, other backward passes come between the last forward and its own.
        syncs = is_last and (not work.is_forward or self._pipeline.stages == 1)
        with ExitStack() as held:
            if isinstance(chunk, DistributedDataParallel) and not syncs:
                held.enter_context(chunk.no_sync())
            if not syncs or syncing.send_grads:
                held.enter_context((syncing.hold_back or nullcontext)())
            if work.is_forward:
                return self._forward(chunk, work, received, scale)
            grads = self._backward(chunk, work, received)
        if syncs and syncing.send_grads:
            syncing.send_grads(chunk)
        return grads

    def _forward(
        self, chunk: nn.Module, work: Pass, inputs: list[Tensor], scale: Tensor | float
    ) -> list[Tensor]:
        trains, module = not self._pipeline.forward_only, unwrap_model(chunk)
        if inputs or hasattr(module, "set_input_tensor"):
            given: list[Any] = [x.requires_grad_(trains) for x in inputs]
            module.set_input_tensor(given or [None])
        with torch.set_grad_enabled(trains), self._casts():
            output, loss_func = self._step(chunk, work)
            if self._pipeline.neighbour(self._own, work, 1):
                outputs = self._to_send(output, inputs)
            else:
                loss, report = loss_func(output)
                self._reports.append(report)
                outputs = [loss * (scale / self._pipeline.microbatches)] if trains else []
        if trains:
            self._graphs[work._replace(is_forward=False)] = inputs, outputs
        return outputs

    def _to_send(self, output: Any, inputs: list[Tensor]) -> list[Tensor]:
        shapes = list(self._wire.shapes[self._own])
        outputs = list(output) if isinstance(output, (list, tuple)) else [output]
        if len(outputs) < len(shapes):  # A decoder's stage passes the encoder's output on.
            outputs.append(inputs[-1])
        given = [tuple(x.shape) for x in outputs]
        if given != shapes:
            raise ValueError(
                f"stage {self._own} returned tensors of shapes {given}, but by tensor_shape the "
                f"next stage expects {shapes}"
            )
        return [x.to(self._wire.dtype) for x in outputs]

    def _backward(self, chunk: nn.Module, work: Pass, grads: list[Tensor]) -> list[Tensor]:
        inputs, outputs = self._graphs.pop(work)
        live = [row for row, x in enumerate(outputs) if x.requires_grad]
        if live or not grads:  # A stage may be frozen, but a loss must have a gradient.
            if self._pipeline.stages > 1:
                _expect_backward(chunk, outputs)
            if grads:
                torch.autograd.backward([outputs[i] for i in live], [grads[i] for i in live])
            else:
                torch.autograd.backward(outputs)
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]

    def _exchange(self, tick: Tick, results: list[Tensor]) -> None:
        """Starts this tick's transfers, which then run beside the next tick's work."""
        if tick.send_to is None and not tick.arrivals:
            return
        self._wait()
        moves: list[tuple[Any, Tensor, int]] = []
        if tick.send_to is not None:
            sent = self._in_transit[None] = [x.detach().contiguous() for x in results]
            moves += [(dist.isend, x, tick.send_to) for x in sent]
        for sender, work in tick.arrivals:
            shapes = self._wire.shapes[sender if work.is_forward else self._own]
            empty = [torch.empty(x, dtype=self._wire.dtype, device=device()) for x in shapes]
            self._in_transit[work] = self._received[work] = empty
            moves += [(dist.irecv, x, sender) for x in empty]
        self._transfers = dist.batch_isend_irecv(
            [dist.P2POp(op, x, PIPELINE.member(peer), PIPELINE.group()) for op, x, peer in moves]
        )

    def _wait(self) -> None:
        with talking("activations"):
            while self._transfers:
                self._transfers.pop().wait()
        self._in_transit.clear()


def _expect_backward(chunk: nn.Module, outputs: list[Tensor]) -> None:
    """Does what the forward of torch's DDP does to have the next backward average the gradients."""
    if isinstance(chunk, DistributedDataParallel) and chunk.require_backward_grad_sync:
        chunk.require_forward_param_sync = True
        chunk.reducer.prepare_for_backward(outputs if chunk.find_unused_parameters else [])
