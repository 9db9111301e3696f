"""Prepares a batch for a model-parallel step, and averages its losses."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ...dispatch import device
from .microbatches import get_micro_batch_size
from .parallel_state import DATA, TENSOR
from .sizes import require


def get_kth_microbatch(batch: Any, k: int) -> Any:
    """Slices each tensor of a list or a tuple. Anything else, such as an iterator, is kept."""
    if not isinstance(batch, (list, tuple)):
        return batch
    size = get_micro_batch_size()
    start, end = k * size, (k + 1) * size
    rows = min((len(x) for x in batch if x is not None), default=end)
    require(rows >= end, f"a batch of {rows} has no micro-batch number {k} of size {size}")
    return [None if x is None else x[start:end] for x in batch]


def broadcast_data(
    keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: torch.dtype
) -> dict[str, Tensor]:
    """The first tensor rank's `data[key]` for each key, on the device. The others may pass None."""
    source, group, is_source = TENSOR.member(0), TENSOR.group(), TENSOR.rank() == 0
    given = {key: data[key] for key in keys if key in data} if is_source and data else {}
    # The description travels first, so that every rank can refuse it.
    header = [{key: (x.dtype, tuple(x.shape)) for key, x in given.items()}]
    dist.broadcast_object_list(header, source, group, device())
    for key in keys:
        require(key in header[0], f"the first tensor rank's data has no {key!r}")
        require(header[0][key][0] == datatype, f"{key!r} is {header[0][key][0]}, not {datatype}")
    shapes = [header[0][key][1] for key in keys]
    flat = torch.empty(sum(map(math.prod, shapes)), dtype=datatype, device=device())
    parts = flat.split(list(map(math.prod, shapes))) if keys else ()
    result = {key: part.view(shape) for key, part, shape in zip(keys, parts, shapes)}
    for key, values in given.items():
        result[key].copy_(values.detach())
    dist.broadcast(flat, source, group)
    return result


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    means = torch.cat([loss.detach().reshape(1) for loss in losses]) / DATA.size()
    dist.all_reduce(means, group=DATA.group())
    return means


def get_ltor_masks_and_position_ids(
    data: Tensor,
    eod_token: int,
    reset_position_ids: bool,
    reset_attention_mask: bool,
    eod_mask_loss: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """For tokens [batch, sequence]: the attention mask, the loss's mask and the positions.

    True in the attention mask hides a key. `eod_token` is the last token of its document.
    """
    steps = torch.arange(data.shape[1], device=data.device)
    ends = data == eod_token
    starts = steps.where(ends.roll(1, 1), 0).cummax(1).values  # of each token's document
    hidden = (steps > steps[:, None])[None, None]
    if reset_attention_mask:
        hidden = hidden | (steps < starts[:, None, :, None])
    counted = ~ends if eod_mask_loss else torch.ones_like(ends)
    return hidden, counted.float(), steps - starts if reset_position_ids else steps.expand_as(data)
