"""RMSprop, as torch has it and as TensorFlow does."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from ..dispatch.rules import RULES, RmspropOptions
from ._builtin import BuiltInOptimizer
from ._checkpoint import Slots
from ._storage import Storage


class _Rmsprop(BuiltInOptimizer):
    rule = RULES["rmsprop"]

    def slots_for(self, group: dict[str, Any]) -> Sequence[str]:
        needed = True, group["momentum"], group["centered"]
        return [slot for slot, is_needed in zip(super().slots_for(group), needed) if is_needed]

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        if group["centered"] and self.storage is not None and self.storage.moment_bits < 32:
            raise ValueError(
                f"{type(self).__name__} cannot have centered=True with {self.storage}: its "
                "variance is a difference of two moments, which rounding could make negative. Use "
                "moment_bits=32."
            )

    def _saved_slots(self, group: dict[str, Any]) -> Slots:
        return super()._saved_slots(group)._replace(required=["square_avg"])

    def options_for(self, group: dict[str, Any]) -> RmspropOptions:
        return RmspropOptions(
            group["lr"],
            group["alpha"],
            group["eps"],
            group["weight_decay"],
            group["momentum"],
            bool(group["centered"]),
        )


class FusedRMSprop(_Rmsprop):
    """`torch.optim.RMSprop`'s rule and defaults."""

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        defaults = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay)
        super().__init__(
            params,
            dict(defaults, momentum=momentum, centered=centered),
            storage=storage,
            offload=offload,
        )


class FusedRMSpropTF(_Rmsprop):
    """RMSprop with `eps` inside the square root.

    As in Ascend's apex, and unlike in timm, `square_avg` starts at 0 and `decoupled_decay` shrinks
    the weights by `weight_decay` itself, whatever `lr` is.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        defaults = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum)
        modes = dict(
            centered=centered, decoupled_decay=decoupled_decay, lr_in_momentum=lr_in_momentum
        )
        super().__init__(params, {**defaults, **modes}, storage=storage, offload=offload)

    def options_for(self, group: dict[str, Any]) -> RmspropOptions:
        options = super().options_for(group)
        return options._replace(
            eps_inside_sqrt=True,
            decoupled=bool(group["decoupled_decay"]),
            lr_in_momentum=bool(group["lr_in_momentum"]),
        )


class NpuFusedRMSprop(FusedRMSprop):
    is_npu_fused_optimizer = True


class NpuFusedRMSpropTF(FusedRMSpropTF):
    is_npu_fused_optimizer = True
