"""Adagrad, with the signature of NVIDIA's `FusedAdagrad`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..dispatch.rules import RULES, AdagradOptions
from ._builtin import BuiltInOptimizer
from ._storage import Storage


class FusedAdagrad(BuiltInOptimizer):
    """`torch.optim.Adagrad`'s rule. With `adagrad_w_mode`, weight decay is decoupled."""

    rule = RULES["adagrad"]
    _attributes = ("set_grad_none", "adagrad_w_mode")
    _per_group = ("adagrad_w_mode",)
    _unsupported = (*BuiltInOptimizer._unsupported, "lr_decay")

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        self.set_grad_none = set_grad_none
        self.adagrad_w_mode = int(adagrad_w_mode)
        super().__init__(
            params,
            dict(lr=lr, eps=eps, weight_decay=weight_decay),
            storage=storage,
            offload=offload,
        )

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group["lr_decay"] = 0  # torch's class has no default for it on loading
        return saved

    def options_for(self, group: dict[str, Any]) -> AdagradOptions:
        decoupled = bool(self._option(group, "adagrad_w_mode"))
        return AdagradOptions(group["lr"], group["eps"], group["weight_decay"], decoupled)
