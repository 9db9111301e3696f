"""AdamP (Heo et al., 2021), which slows the growth of scale-invariant weights."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..dispatch.rules import RULES, AdamPOptions
from ._builtin import BuiltInOptimizer
from ._storage import Storage


class FusedAdamP(BuiltInOptimizer):
    """AdamW, but where a gradient is nearly orthogonal to its weight, the update is made so too.

    `delta` is the threshold for that, and `wd_ratio` the share of the decay that such weights get.
    """

    rule = RULES["adamp"]

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        defaults.update(delta=delta, wd_ratio=wd_ratio, nesterov=nesterov)
        super().__init__(params, defaults, storage=storage, offload=offload)

    def options_for(self, group: dict[str, Any]) -> AdamPOptions:
        beta1, beta2 = group["betas"]
        return AdamPOptions(
            group["lr"],
            beta1,
            beta2,
            group["eps"],
            group["weight_decay"],
            group["delta"],
            group["wd_ratio"],
            bool(group["nesterov"]),
        )


class NpuFusedAdamP(FusedAdamP):
    is_npu_fused_optimizer = True
