"""`torch.nn.utils.clip_grad_norm_`, in one pass to measure and one to scale."""

from __future__ import annotations

from functools import lru_cache
from operator import attrgetter
from typing import Iterable

import torch
from torch import Tensor

from .. import _torch
from ..dispatch import _split_model
from ..dispatch._column import ABSENT
from ..dispatch._router import GradStats, Scale
from ..gradients._gradients import clip_factor
from ..gradients._reader import GradReader
from ..weights._master import weights_of

_FUSED_DTYPES = {torch.float32, torch.float16, torch.bfloat16, ABSENT.dtype}


@_torch.disable_dynamo
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients in place so that their total norm is at most `max_norm`.

    Returns the norm as it was, in fp32 even for 16-bit gradients. torch itself does the work for
    `foreach=False`, for a `norm_type` of at most 0, and for fp64 or complex gradients.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    max_norm, order = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0; got {max_norm}")
    grads = GradReader(params, "grad").read_for_writing()
    dtypes = set(map(attrgetter("dtype"), grads.tensors))
    if not params or foreach is False or not order > 0 or not dtypes <= _FUSED_DTYPES:
        return torch.nn.utils.clip_grad_norm_(params, max_norm, order, error_if_nonfinite, foreach)

    stats, scale = _routers(id(params[0]), len(params))
    weights = weights_of(params)
    parts = stats(_split_model.counted(grads, weights), order, None)
    parts = _split_model.join(parts, order, weights)
    if parts is None:
        return torch.zeros(())
    norm, factor = clip_factor(parts, order, max_norm, None)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(
            f"the gradients' total norm of order {order} is non-finite, so it cannot be clipped. "
            "To scale them all the same, pass error_if_nonfinite=False."
        )
    if max_norm > 0:  # a factor of exactly 0 would wipe out the inf that caused it
        factor = factor.clamp_(min=torch.finfo(torch.float32).tiny)
    scale(factor, x=grads)
    return norm


@lru_cache(maxsize=16)
def _routers(*caller: int) -> tuple[GradStats, Scale]:
    """Sorting the rows is slow, so each caller keeps its own. A stale pair only sorts again."""
    return GradStats(), Scale()
