"""Adam and AdamW: NVIDIA's class, and Ascend's two, which take the arguments of torch's."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from ..dispatch.rules import RULES, AdamOptions, Rule
from ._builtin import BuiltInOptimizer
from ._checkpoint import Slots
from ._storage import Storage


class FusedAdam(BuiltInOptimizer):
    """Adam. Weight decay is decoupled, as in AdamW, unless `adam_w_mode` is false.

    With `capturable`, each group's `lr` is a tensor on the device, so that it can change between
    replays of a captured step. With `master_weights`, 16-bit parameters have fp32 masters.
    """

    rule = RULES["adam"]
    _attributes = ("adam_w_mode", "set_grad_none", "capturable", "master_weights")
    _per_group = ("adam_w_mode",)
    _keeps_group_step = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError(
                "FusedAdam does not support AMSGrad. Use FusedAdamW or NpuFusedAdam."
            )
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.capturable = capturable
        self.master_weights = bool(master_weights)
        defaults = dict(
            lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay
        )
        super().__init__(params, defaults, storage=storage, offload=offload)

    @property
    def param_groups_master(self) -> list[dict[str, Any]]:
        return self._master_groups()

    def options_for(self, group: dict[str, Any]) -> AdamOptions:
        return _options(group, bool(self.adam_w_mode), bool(group["bias_correction"]))

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        _check_decay_modes(group)


class _TorchLikeAdam(BuiltInOptimizer):
    rule = RULES["adam"]
    _unsupported: ClassVar[tuple[str, ...]] = ("maximize",)
    _decoupled: bool

    def rule_for(self, group: dict[str, Any]) -> Rule:
        return RULES["amsgrad" if group["amsgrad"] else "adam"]

    def _saved_slots(self, group: dict[str, Any]) -> Slots:
        return Slots(RULES["adam"].slots, [*RULES["amsgrad"].slots, *self._master_slot()], None)

    def options_for(self, group: dict[str, Any]) -> AdamOptions:
        return _options(group, self._decoupled, bias_correction=True)

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        if not group.get("bias_correction", True):
            raise RuntimeError(f"{type(self).__name__} always corrects the bias. Use FusedAdam.")
        _check_decay_modes(group)


class NpuFusedAdam(_TorchLikeAdam):
    """`torch.optim.Adam`'s rule: weight decay is added to the gradient."""

    is_npu_fused_optimizer = True
    _decoupled = False

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, defaults, storage=storage, offload=offload)


class FusedAdamW(_TorchLikeAdam):
    """`torch.optim.AdamW`'s rule, arguments and defaults."""

    _attributes = ("capturable",)
    _unsupported = ()
    _decoupled = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        master_weights: bool = False,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        self.capturable = capturable
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        # Only those that are set: a distributed checkpoint must have every key that a group has.
        modes = dict(maximize=maximize, differentiable=differentiable)
        defaults.update((name, True) for name, is_set in modes.items() if is_set)
        super().__init__(
            params, defaults, master_weights=master_weights, storage=storage, offload=offload
        )


class NpuFusedAdamW(FusedAdamW):
    is_npu_fused_optimizer = True


def _options(group: dict[str, Any], decoupled: bool, bias_correction: bool) -> AdamOptions:
    """`decoupled` holds unless the group says otherwise, in apex's words or in torch's."""
    beta1, beta2 = group["betas"]
    decoupled = bool(group.get("adam_w_mode", group.get("decoupled_weight_decay", decoupled)))
    return AdamOptions(
        group["lr"], beta1, beta2, group["eps"], group["weight_decay"], decoupled, bias_correction
    )


def _check_decay_modes(group: dict[str, Any]) -> None:
    modes = {key: group[key] for key in ("adam_w_mode", "decoupled_weight_decay") if key in group}
    if len(set(map(bool, modes.values()))) > 1:
        raise ValueError(f"a group has {modes}, which are two names of one option. Keep one.")
