"""The three schedules, which differ only in their timetables.

Each takes `(forward_step_func, batch, model, *, forward_only, ...)`, runs every micro-batch of one
step, and leaves the gradients added up. docs/transformer.md describes the keywords.
"""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch import nn

from ...dispatch import device
from .._autograd import ModelType
from . import parallel_state, stray_ids
from .batches import get_kth_microbatch
from .microbatches import get_num_microbatches
from .models import listify_model, unwrap_model
from .parallel_state import DATA, PIPELINE, TENSOR, Axis, take_largest
from .scaling import loss_scale
from .sizes import require, share
from .stage import Stage, Syncing, Wire
from .timetable import Pass, Pipeline

_TUNING = """
    async_comm batch_p2p_comm deallocate_pipeline_outputs overlap_p2p_comm sync_batch_comm
"""
"""These choose among apex's ways to send, and change no result."""


def get_forward_backward_func(
    virtual_pipeline_model_parallel_size: int | None, pipeline_model_parallel_size: int
) -> Callable[..., list[Any]]:
    if pipeline_model_parallel_size == 1:
        return forward_backward_no_pipelining
    if virtual_pipeline_model_parallel_size is None:
        return forward_backward_pipelining_without_interleaving
    _require_whole_rounds(pipeline_model_parallel_size)
    return _forward_backward_pipelining_with_interleaving


def forward_backward_no_pipelining(
    forward_step_func: Any, batch: Any, model: Any, **options: Any
) -> list[Any]:
    return _run(forward_step_func, batch, _only_chunk(model), 1, False, **options)


def forward_backward_pipelining_without_interleaving(
    forward_step_func: Any, batch: Any, model: Any, **options: Any
) -> list[Any]:
    return _run(forward_step_func, batch, _only_chunk(model), PIPELINE.size(), False, **options)


def _forward_backward_pipelining_with_interleaving(
    forward_step_func: Any, batch: Any, model: Any, **options: Any
) -> list[Any]:
    if not isinstance(model, list) or PIPELINE.size() == 1:
        raise RuntimeError("interleaving needs several stages, and a list of this stage's chunks")
    _require_whole_rounds(PIPELINE.size())
    return _run(forward_step_func, batch, model, PIPELINE.size(), True, **options)


def _only_chunk(model: Any) -> list[nn.Module]:
    chunks = listify_model(model)
    if len(chunks) != 1:
        raise RuntimeError(f"only the interleaved schedule takes {len(chunks)} modules; pass one")
    return chunks


def _require_whole_rounds(stages: int) -> None:
    if get_num_microbatches() % stages:
        raise RuntimeError(
            f"to interleave, the number of micro-batches, {get_num_microbatches()}, must be a "
            f"multiple of the {stages} stages"
        )


def _run(
    forward_step_func: Any,
    batch: Any,
    chunks: list[nn.Module],
    stages: int,
    interleaves: bool,
    *,
    forward_only: bool,
    tensor_shape: Sequence[int] | None = None,
    decoder_sequence_length: int | None = None,
    dtype: torch.dtype | None = None,
    grad_scaler: Any = None,
    disable_autocast: bool = False,
    sequence_parallel_enabled: bool = False,
    custom_sync_context_handler: Any = None,
    custom_grad_sync_func: Any = None,
    custom_param_sync_func: Any = None,
    num_micro_batches_with_partial_activation_checkpoints: int | None = None,
    **others: Any,
) -> list[Any]:
    if unknown := sorted(others.keys() - _TUNING.split()):
        warnings.warn(f"the schedule has no use for {', '.join(unknown)}", stacklevel=3)
    pipeline = Pipeline(stages, len(chunks), get_num_microbatches(), forward_only)
    shapes = []
    if stages > 1:
        parts = TENSOR.size() if sequence_parallel_enabled else 1
        shapes = _shapes(chunks[0], tensor_shape, decoder_sequence_length, parts)

    syncing = Syncing(custom_sync_context_handler)
    if interleaves and custom_grad_sync_func:
        syncing.send_grads = lambda chunk: custom_grad_sync_func(chunk.parameters())
    elif stages > 1 and PIPELINE.rank() > 0 and custom_grad_sync_func:
        syncing.send_grads = lambda chunk: custom_grad_sync_func()
    if interleaves and custom_param_sync_func:
        syncing.fetch_weights = lambda chunk: custom_param_sync_func(chunk.parameters())

    # Replicas may evaluate different numbers of batches.
    axes = [TENSOR, *[PIPELINE] * (stages > 1), *[DATA] * (not forward_only)]
    _check_batch(batch, pipeline.microbatches, axes)
    partly = num_micro_batches_with_partial_activation_checkpoints

    def forward(chunk: nn.Module, work: Pass) -> tuple[Any, Any]:
        arguments = [get_kth_microbatch(batch, work.microbatch), chunk]
        if partly is not None and stages > 1:  # The third says to checkpoint every layer.
            arguments.append(work.microbatch % (pipeline.warm_up(PIPELINE.rank()) + 1) >= partly)
        return forward_step_func(*arguments)

    casts = _casts(None if disable_autocast else dtype)
    stage = Stage(pipeline, chunks, forward, casts, Wire(shapes, dtype or torch.float32), syncing)
    scaling = nullcontext(1.0) if forward_only else loss_scale(chunks, grad_scaler)
    with scaling as scale, stray_ids.postponed(axes):
        return stage.run(scale)


def _casts(dtype: torch.dtype | None) -> Callable[[], Any]:
    """The autocast of a forward pass. O1's is noted now, since `scale_loss` switches it off."""
    kind = device().type
    if dtype in (torch.float16, torch.bfloat16):
        return partial(torch.autocast, kind, dtype, cache_enabled=False)
    if torch.is_autocast_enabled(kind):
        return partial(torch.autocast, kind, torch.get_autocast_dtype(kind))
    return nullcontext


def _shapes(
    chunk: nn.Module, tensor_shape: Sequence[int] | None, decoder_length: int | None, parts: int
) -> list[list[tuple[int, ...]]]:
    """The shapes of what each stage sends forward."""
    if not tensor_shape:
        raise ValueError("a pipeline needs tensor_shape: (sequence, micro-batch, hidden)")

    def of_length(length: int) -> tuple[int, ...]:
        return (share("the sequence's length", length, parts), *tensor_shape[1:])

    hidden, stages = of_length(tensor_shape[0]), range(PIPELINE.size())
    if getattr(unwrap_model(chunk), "model_type", None) is not ModelType.encoder_and_decoder:
        return [[hidden] for _ in stages]
    if decoder_length is None:
        raise ValueError("a model with an encoder and a decoder needs decoder_sequence_length")
    encodes = map(parallel_state.is_pipeline_stage_before_split, stages)
    return [[hidden] if only else [of_length(decoder_length), hidden] for only in encodes]


def _check_batch(batch: Any, count: int, axes: Sequence[Axis]) -> None:
    """Refuses a short batch on every rank, also on those that were given none.

    NCCL also needs a group's first call to be one that all of its ranks make.
    """
    try:
        get_kth_microbatch(batch, count - 1)
    except AssertionError:
        take_largest(torch.ones((), device=device()), axes, "the size of the batch")
        raise
    is_short = torch.zeros((), device=device())
    take_largest(is_short, axes, "the size of the batch")
    require(not is_short, f"another rank's batch is too short for {count} micro-batches")
