"""The Adam of the original BERT: no bias correction, and a schedule of its own."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..dispatch.rules import RULES, BertAdamOptions
from ._builtin import BuiltInOptimizer
from ._storage import Storage

_SCHEDULES = ("warmup_linear", "warmup_constant", "warmup_cosine", "warmup_poly")


class FusedBertAdam(BuiltInOptimizer):
    """The rate rises over the fraction `warmup` of `t_total` steps, and then follows `schedule`.

    With `max_grad_norm` above 0, each step clips the norm of all gradients to that.
    """

    rule = RULES["bert_adam"]

    def __init__(
        self,
        params: Any,
        lr: float | Tensor | None = None,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.99,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = -1,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        rate = dict(lr=lr, warmup=warmup, t_total=t_total, schedule=schedule)
        rule = dict(b1=b1, b2=b2, e=e, weight_decay=weight_decay, max_grad_norm=max_grad_norm)
        super().__init__(params, {**rate, **rule}, storage=storage, offload=offload)

    def get_global_grad_norm(self) -> Tensor:
        """Returns the norm of all gradients, and keeps it as `global_grad_norm`."""
        self.global_grad_norm = self._gradients.norm(2.0, self._join_norms)
        return self.global_grad_norm

    def options_for(self, group: dict[str, Any]) -> BertAdamOptions:
        return BertAdamOptions(
            group["lr"],
            group["b1"],
            group["b2"],
            group["e"],
            group["weight_decay"],
            _SCHEDULES.index(group["schedule"]),
            group["warmup"],
            group["t_total"],
        )

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        if group["schedule"] not in _SCHEDULES:
            raise ValueError(
                f"schedule must be one of {', '.join(_SCHEDULES)}; got {group['schedule']!r}"
            )


class NpuFusedBertAdam(FusedBertAdam):
    is_npu_fused_optimizer = True
