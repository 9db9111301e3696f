"""torch_npu's own scaler, autocast and optimizers, for every other device."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import optimizers


class GradScaler(torch.amp.GradScaler):
    """torch_npu's, whose scale may be static."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def update(self, new_scale: Any = None) -> None:
        super().update(self.get_scale() if new_scale is None and not self._dynamic else new_scale)


class Autocast(torch.autocast):
    def __init__(self, enabled: bool = True, dtype: Any = None, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class NpuFusedBertAdam(optimizers.NpuFusedBertAdam):
    """torch_npu's, whose `b2` and `max_grad_norm` have other defaults than apex's."""

    def __init__(
        self,
        params: Any,
        lr: float | Tensor | None = None,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        super().__init__(
            params, lr, warmup, t_total, schedule, b1, b2, e, weight_decay, max_grad_norm
        )


class NpuFusedRMSpropTF(optimizers.NpuFusedRMSpropTF):
    """torch_npu's, whose `square_avg` starts at 1, where apex's starts at 0."""

    rule = replace(optimizers.NpuFusedRMSpropTF.rule, initial={"square_avg": 1.0})
