"""torch's `GradScaler`, for ranks that each hold a part of one model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...dispatch import device
from .parallel_state import MODEL, take_largest


class GradScaler(torch.amp.GradScaler):
    """An overflow on any rank of the model-parallel group skips the step on all."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__(
            device().type, init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        """Every check goes through here, also for an optimizer that unscales in its own `step`."""
        if getattr(optimizer, "_custom_amp_unscale_grads", False):
            flags = optimizer.unscale_grads(inv_scale, found_inf, allow_fp16)
        else:
            flags = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
        for flag in (flags or {}).values():
            found_inf = torch.maximum(found_inf, flag.to(found_inf.device))
        take_largest(found_inf, [MODEL], "the overflow flag")
        return {found_inf.device: found_inf}
