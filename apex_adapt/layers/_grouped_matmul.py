"""One matmul for each group of rows, as a mixture of experts needs."""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _torch
from ..amp import _widen
from ._matmul import multiply
from ._op import FLOATS, check, contiguous, declare

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

_ALIGNMENT = 16  # the bytes of which torch's op needs addresses and strides to be multiples


def _shapes(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    groups = ends.shape if b.dim() == 2 else ()
    return a.new_empty((*groups, a.shape[0], b.shape[-1]))


def _arrange(*args: Any) -> Any:
    return [x if x.dim() > 1 and x.mT.is_contiguous() else contiguous(x) for x in args]


def _by_torch(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """torch's op where it takes the operands. It is one kernel only in bf16 from Hopper on."""
    if not (_is_aligned(a) and _is_aligned(b) and _torch_has_it(a.dtype, a.device)):
        return grouped_matmul.reference(a, b, ends)
    result = torch.ops.aten._grouped_mm(a, b, ends.int()).contiguous()
    return result if b.dim() == 3 or a.is_cpu else zero_empty_groups(result, ends)


def zero_empty_groups(products: Tensor, ends: Tensor) -> Tensor:
    """A vendor's kernel may skip a sum of no terms, and leave its memory as it was."""
    is_empty = ends == torch.cat([ends.new_zeros(1), ends[:-1]])
    return products.masked_fill_(is_empty[:, None, None], 0)


def _is_aligned(x: Tensor) -> bool:
    steps = [x.data_ptr(), *(stride * x.itemsize for stride in sorted(x.stride())[1:])]
    return x.numel() > 0 and all(step % _ALIGNMENT == 0 for step in steps)


@lru_cache(maxsize=None)
def _torch_has_it(dtype: torch.dtype, device: torch.device) -> bool:
    """That depends on the release, the chip and the dtype."""
    x = torch.zeros(16, 16, dtype=dtype, device=device)
    if x.is_cpu and x.itemsize == 2 and _widen.is_slow(dtype):
        return False
    key = _torch.dispatch_key_for_device(device.type)
    try:
        if not x.is_cpu and not _torch.has_kernel_for_dispatch_key("aten::_grouped_mm", key):
            return False
        torch.ops.aten._grouped_mm(
            x, x.T[None], torch.full((1,), 16, dtype=torch.int32, device=device)
        )
    except (AttributeError, RuntimeError):
        return False
    return True


@declare(
    "grouped_matmul(Tensor a, Tensor b, Tensor ends) -> Tensor product",
    shapes=_shapes,
    matmul=lambda a, b, _: (a.shape[0], b.shape[-1], a.shape[1]),
    arrange=_arrange,
    composition=_by_torch,
)
def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """The int64 `ends` split all of the S rows into E groups, any of which may be empty.

    With a [S, K] and b [E, K, N], each group's rows of a are multiplied by its own matrix. With
    a [M, S] and b [S, N], the sum over the rows is split, which gives [E, M, N]. An operand is
    contiguous, or the transpose of one that is. The op has no gradient.
    """
    result, stops = _shapes(a, b, ends), ends.tolist()
    for group, rows in enumerate(map(slice, [0, *stops], stops)):
        if b.dim() == 2:
            multiply(a[:, rows], b[rows], result[group])
        elif rows.stop > rows.start:
            multiply(a[rows], b[group], result[rows])
    return result


@check(FLOATS, ["aligned", "odd"])
def _check_grouped_matmul(trial: Trial, dtype: torch.dtype, widths: str) -> None:
    inner, outer = (32, 48) if widths == "aligned" else (5, 7)
    counts = [0, 5, 17, 0, 1, 0]
    ends = trial.place(torch.tensor(list(accumulate(counts))))
    x, dy = (trial.random(dtype, sum(counts), width) for width in (inner, outer))
    weights = trial.random(dtype, len(counts), outer, inner)
    groups = list(zip(x.double().split(counts), dy.double().split(counts), weights.double()))
    x, dy, weights = map(trial.place, (x, dy, weights))
    for what, a, b, expected in [
        ("x @ w.T", x, weights.mT, torch.cat([rows @ w.T for rows, _, w in groups])),
        ("dy @ w", dy, weights, torch.cat([rows @ w for _, rows, w in groups])),
        ("dy.T @ x", dy.T, x, torch.stack([left.T @ right for right, left, _ in groups])),
    ]:
        trial.require_close(what, grouped_matmul(a, b, ends), expected)
