"""The clip of a framework that names the model's parameters, and not an optimizer."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from torch import Tensor

from .. import amp
from ..optimizers import clip_grad_norm_


def clip_by_norm(
    weights: Tensor | Iterable[Tensor], optimizers: Sequence[Any], max_norm: float, norm_type: float
) -> Tensor:
    """Returns the unscaled norm. One optimizer's weights, the usual case, take its fused clip."""
    listed = [weights] if isinstance(weights, Tensor) else list(weights)
    wanted = {id(amp.master_of(weight)) for weight in listed if weight.requires_grad}
    for optimizer in optimizers:
        params = (param for group in optimizer.param_groups for param in group["params"])
        if wanted == {id(param) for param in params if param.requires_grad}:
            return optimizer.clip_optimizer_grad_norm_fused(max_norm, norm_type)
    return clip_grad_norm_(listed, max_norm, norm_type)
