"""Lets torch's `clip_grad_norm_` be the fused clip, wherever the two would give the same result.

To read `.grad` it would unscale the gradients into fp32, and then make two more passes over them.
"""

from __future__ import annotations

from functools import wraps
from typing import Any, Callable

import torch
from torch import Tensor

from ..dispatch import _split_model
from ..weights._master import weights_of
from ._gradients import Gradients, live_gradients


def fusing(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(original)
    def clip_grad_norm_(
        parameters: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        is_plain_call = not (torch.compiler.is_compiling() or error_if_nonfinite)
        if is_plain_call and foreach is not False and (unread := _unread()):
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            gradients = _owner_of_all(parameters, unread)
            if gradients is not None and float(max_norm) >= 0 and float(norm_type) > 0:
                return gradients.clip(max_norm, norm_type)
        return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)

    return clip_grad_norm_


def _unread() -> list[Gradients]:
    """The fused clip of a model that is split over ranks takes another norm than torch's does."""
    if _split_model.flag_groups():
        return []
    return [gradients for _, gradients in live_gradients() if gradients.is_complete_and_unread]


def _owner_of_all(parameters: list[Tensor], candidates: list[Gradients]) -> Gradients | None:
    """The one whose weights are all listed, once each, with no other that has a gradient."""
    weights = weights_of(parameters)
    listed = set(map(id, weights))
    for gradients in candidates if len(listed) == len(weights) else ():
        gradients.refresh()
        own = gradients.store.ledger.rows.keys()
        if own == listed or (
            own < listed and all(x.grad is None for x in weights if id(x) not in own)
        ):
            return gradients
    return None
