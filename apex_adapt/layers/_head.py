"""What the layers that stand for a language model's head share: their checks, rows and chunks."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor

from .. import _torch
from ..dispatch._runtime import runtime
from ._arguments import PLAIN_TYPES, check_device, dtype_or_type, is_transformed
from ._dense import check_dense
from ._matmul import multiply

_MOST_ALIGNMENT = 8  # in elements


def check_head(hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None) -> None:
    check_dense(hidden, weight, bias, "hidden")
    if dtype_or_type(labels) is not torch.int64:
        raise TypeError(f"labels must be int64 indices in a tensor, not {dtype_or_type(labels)}")
    check_device("labels", labels, hidden)
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"labels have shape {tuple(labels.shape)}; there must be one for each row of hidden, "
            f"which is {tuple(hidden.shape[:-1])}"
        )
    if weight.shape[0] == 0:
        raise ValueError("weight has no row, so there is no class")


def check_head_options(softcap: float | None, scale: float, chunk_size: int | None) -> None:
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number or None, not {softcap}")
    if isinstance(scale, Tensor) or not -math.inf < scale < math.inf:
        raise ValueError(f"logit_scale must be a finite number, and not a tensor; it is {scale}")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive int or None, not {chunk_size!r}")


def all_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    bias = None if bias is None else bias.to(dtype)
    logits: Tensor = _torch.nn_bindings.linear(hidden.to(dtype), weight.to(dtype), bias)
    return logits


def all_gradients(dlogits: Tensor, inputs: Sequence[Any], wanted: Sequence[bool]) -> Any:
    """Those of hidden, weight and bias, in plain torch."""
    (hidden, weight, bias), dtype = inputs, dlogits.dtype
    return (
        (dlogits @ weight.to(dtype)).to(hidden.dtype) if wanted[0] else None,
        (dlogits.T @ hidden.to(dtype)).to(weight.dtype) if wanted[1] else None,
        dlogits.sum(0).to(bias.dtype) if wanted[2] else None,
    )


def empty_gradients(inputs: Sequence[Any], wanted: Sequence[bool]) -> Any:
    return tuple(x.new_empty(x.shape) if want else None for x, want in zip(inputs, wanted))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def product_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """That in which a matmul in `dtype` writes the weight's gradient, so as to need no copy."""
    return weight.dtype if weight.dtype is sum_dtype(dtype) else dtype


def sum_rows(x: Tensor, out: Tensor, add: bool = False, may_round: bool = True) -> Tensor:
    """By a matmul, since `sum` would widen all of x first on a CPU."""
    row = out[None]
    return multiply(x.new_ones(1, len(x)), x, row, row if add else None, may_round)[0]


def is_eager(x: Tensor) -> bool:
    """Whether x has values that Python may read."""
    if torch.compiler.is_compiling():
        return False
    return type(x) in PLAIN_TYPES and not x.is_meta and not is_transformed(x)


def kept_rows(labels: Tensor, ignore_index: int) -> Tensor | None:
    """The indices of the rows that count. None if all do, or if the host may not wait for them."""
    if runtime().on(labels.device).backend.is_capturing(labels.device):
        return None
    counts = labels != ignore_index
    total = int(counts.sum())
    if total == len(labels):
        return None
    # `nonzero` would wait again. Each row goes to its place among the kept, or else to place 0.
    places, rows = counts.cumsum(0) * counts, torch.arange(len(labels), device=labels.device)
    return rows.new_empty(total + 1).scatter_(0, places, rows)[1:]


def gathered(x: Tensor | None, kept: Tensor | None) -> Any:
    return x if x is None or kept is None else x.index_select(0, kept)


def scattered(x: Tensor, kept: Tensor | None, rows: int) -> Tensor:
    return x if kept is None else x.new_zeros((rows, *x.shape[1:])).index_put_((kept,), x)


def most_rows(weight: Tensor, chunk_size: int | None) -> int:
    """Those of a chunk. The matmuls of a smaller one than the default would wait for memory."""
    classes, features = weight.shape
    return chunk_size or max(512, features, 2**24 // classes)


def chunks(length: int, limit: int) -> list[slice]:
    """Of about one size, which is a multiple of the matmul's tiles where it can be."""
    even = math.ceil(length / math.ceil(length / limit)) if length else 1
    size = min(math.ceil(even / 64) * 64, limit)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def room_for_logits(like: Tensor, rows: int, classes: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty(rows * _round_up(classes, _MOST_ALIGNMENT), dtype=dtype)


def logits_in(room: Tensor, rows: int, classes: int) -> Tensor:
    """A matrix whose rows are aligned for the matmuls, even if the vocabulary is odd."""
    alignment = runtime().on(room.device).backend.row_alignment // room.itemsize
    stride = _round_up(classes, min(max(alignment, 1), _MOST_ALIGNMENT))
    return room[: rows * stride].view(rows, stride)[:, :classes]


def _round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
