"""Clips for the frameworks that name the model's parameters, whose `.grad` is scaled at O2."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from torch import Tensor

from .. import amp
from ..optimizers import clip_grad_norm_


def clip_by_norm(
    weights: Tensor | Iterable[Tensor], optimizers: Sequence[Any], max_norm: float, norm_type: float
) -> Tensor:
    """Returns the unscaled norm. One optimizer's weights, the usual case, take its fused clip."""
    wanted = _master_ids(weights)
    owners = [optimizer for optimizer in optimizers if not wanted.isdisjoint(_ids(optimizer))]
    if len(owners) == 1 and wanted.issuperset(_ids(owners[0])):
        return owners[0].clip_optimizer_grad_norm_fused(max_norm, norm_type)
    return clip_grad_norm_(_with_ids(wanted, owners), max_norm, norm_type)


def unscaled(weights: Tensor | Iterable[Tensor], optimizers: Sequence[Any]) -> list[Tensor]:
    """The tensors that hold the weights' unscaled gradients. A weight in no optimizer has none."""
    return _with_ids(_master_ids(weights), optimizers)


def _master_ids(weights: Tensor | Iterable[Tensor]) -> set[int]:
    return set(map(id, map(amp.master_of, [weights] if isinstance(weights, Tensor) else weights)))


def _ids(optimizer: Any) -> list[int]:
    return [id(param) for group in optimizer.param_groups for param in group["params"]]


def _with_ids(ids: set[int], optimizers: Sequence[Any]) -> list[Tensor]:
    params = {id(param): param for each in optimizers for param in amp.master_params(each)}
    return [param for key, param in params.items() if key in ids]
