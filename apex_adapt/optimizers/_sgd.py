"""SGD with momentum, with NVIDIA's signature and with Ascend's."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from ..dispatch.rules import RULES, SgdOptions
from ._builtin import BuiltInOptimizer
from ._checkpoint import Slots
from ._storage import Storage


class FusedSGD(BuiltInOptimizer):
    """`torch.optim.SGD`'s rule, with an fp32 momentum buffer even for 16-bit parameters.

    `wd_after_momentum` keeps weight decay out of the buffer. `materialize_master_grads=False`
    asks amp for `defer_unscale`.
    """

    rule = RULES["sgd"]
    _attributes = ("wd_after_momentum", "materialize_master_grads", "set_grad_none")
    _per_group = ("wd_after_momentum",)

    def __init__(
        self,
        params: Any,
        lr: float | Tensor | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = True,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        self.set_grad_none = set_grad_none
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )
        super().__init__(params, defaults, storage=storage, offload=offload)

    def state_dict(self) -> dict[str, Any]:
        # torch tells a first step by the missing buffer, so what a skipped step left must go.
        saved = super().state_dict()
        for key in (key for group in saved["param_groups"] for key in group["params"]):
            if saved["state"].get(key, {}).get("step") == 0 and self.storage is None:
                del saved["state"][key]
        return saved

    def slots_for(self, group: dict[str, Any]) -> Sequence[str]:
        return super().slots_for(group) if group["momentum"] else ()

    def _saved_slots(self, group: dict[str, Any]) -> Slots:
        return super()._saved_slots(group)._replace(required=self.slots_for(group))

    def options_for(self, group: dict[str, Any]) -> SgdOptions:
        return SgdOptions(
            group["lr"],
            group["momentum"],
            group["dampening"],
            group["weight_decay"],
            bool(group["nesterov"]),
            bool(self._option(group, "wd_after_momentum")),
        )

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")


class NpuFusedSGD(FusedSGD):
    """`torch.optim.SGD`'s rule, with the arguments that Ascend's apex has."""

    is_npu_fused_optimizer = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum,
            dampening,
            weight_decay,
            nesterov,
            storage=storage,
            offload=offload,
        )
