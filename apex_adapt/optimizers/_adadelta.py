"""Adadelta."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..dispatch.rules import RULES, AdadeltaOptions
from ._builtin import BuiltInOptimizer
from ._storage import Storage


class FusedAdadelta(BuiltInOptimizer):
    """`torch.optim.Adadelta`'s rule and defaults."""

    rule = RULES["adadelta"]

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        super().__init__(
            params,
            dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay),
            storage=storage,
            offload=offload,
        )

    def options_for(self, group: dict[str, Any]) -> AdadeltaOptions:
        return AdadeltaOptions(group["lr"], group["rho"], group["eps"], group["weight_decay"])


class NpuFusedAdadelta(FusedAdadelta):
    is_npu_fused_optimizer = True
