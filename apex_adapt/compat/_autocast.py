"""The cast that apex's layers apply to their own arguments under autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..amp._nested import map_leaves


def cast_if_autocast_enabled(*args: Any) -> tuple[Any, ...]:
    """Gives each floating tensor, unless it is fp64, the dtype of the autocast that is on."""
    return map_leaves(_cast, args)


def _cast(x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.dtype is not torch.float64):
        return x
    kind = x.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_on else x
