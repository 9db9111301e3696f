"""LAMB (You et al., 2020). NVIDIA's classes and Ascend's differ in their maths."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..dispatch.rules import RULES, LambOptions
from ._builtin import BuiltInOptimizer
from ._storage import Storage

_MAX_PARAM_NORM = 10  # in Ascend's trust ratio


class FusedLAMB(BuiltInOptimizer):
    """Adam on clipped gradients, with each tensor's update scaled to that tensor's norm.

    A group without weight decay is not scaled, unless `use_nvlamb`. A `max_grad_norm` of None or 0
    turns clipping off.
    """

    rule = RULES["lamb"]
    _attributes: ClassVar[tuple[str, ...]] = ("adam_w_mode", "set_grad_none", "use_nvlamb")
    _per_group = ("adam_w_mode", "use_nvlamb")
    _keeps_group_step = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not support AMSGrad. Leave it off.")
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.use_nvlamb = use_nvlamb
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            max_grad_norm=max_grad_norm,
        )
        super().__init__(params, defaults, storage=storage, offload=offload)

    def options_for(self, group: dict[str, Any]) -> LambOptions:
        beta1, beta2 = group["betas"]
        return LambOptions(
            group["lr"],
            beta1,
            beta2,
            group["eps"],
            group["weight_decay"],
            decoupled=bool(self._option(group, "adam_w_mode")),
            bias_correction=bool(group["bias_correction"]),
            grad_averaging=bool(group["grad_averaging"]),
            adapts=bool(group["weight_decay"] or self._option(group, "use_nvlamb")),
        )


class FusedMixedPrecisionLamb(FusedLAMB):
    """`FusedLAMB` with `lr` on the device, and masters for `reduced_precision_dtype` parameters."""

    _attributes = (*FusedLAMB._attributes, "reduced_precision_dtype", "master_weights", "_start")
    capturable = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        if reduced_precision_dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(
                "reduced_precision_dtype must be torch.float16, torch.bfloat16 or None; got "
                f"{reduced_precision_dtype!r}"
            )
        if step < 0:
            raise ValueError(f"step must be at least 0; got {step}")
        self.reduced_precision_dtype = reduced_precision_dtype
        self.master_weights = reduced_precision_dtype is not None
        self._start = int(step)
        rule = bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging
        super().__init__(
            params,
            lr,
            *rule,
            max_grad_norm=max_grad_norm,
            use_nvlamb=use_nvlamb,
            storage=storage,
            offload=offload,
        )

    @property
    def param_groups_full_precision(self) -> list[dict[str, Any]]:
        return self._master_groups()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.param_groups[-1].setdefault("step", self._start)


class _AscendLamb(BuiltInOptimizer):
    rule = RULES["lamb"]
    _attributes: ClassVar[tuple[str, ...]] = ("adam",)
    _per_group = ("adam",)
    _unsupported = (*BuiltInOptimizer._unsupported, "bias_correction")

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        self.adam = adam
        super().__init__(
            params,
            dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay),
            storage=storage,
            offload=offload,
        )

    def options_for(self, group: dict[str, Any]) -> LambOptions:
        beta1, beta2 = group["betas"]
        return LambOptions(
            group["lr"],
            beta1,
            beta2,
            group["eps"],
            group["weight_decay"],
            decoupled=True,
            bias_correction=False,
            grad_averaging=True,
            adapts=not self._option(group, "adam"),
            max_param_norm=_MAX_PARAM_NORM,
        )


class Lamb(_AscendLamb):
    """LAMB without bias correction, where a weight's norm counts as at most 10.

    With `adam` the trust ratio is recorded, but not applied.
    """

    _records = ("weight_norm", "adam_norm", "trust_ratio")

    def _record(self, sums: Tensor) -> Tensor:
        param, update = sums.sqrt().unbind(1)
        param, unit = param.clamp(max=_MAX_PARAM_NORM), (sums == 0).any(1)
        ratio = param.masked_fill(unit, 1) / update.masked_fill(unit, 1)
        return torch.stack([param, update, ratio], 1)


class NpuFusedLamb(_AscendLamb):
    """`Lamb`'s rule. `use_global_grad_norm` clips the norm of all gradients to 1."""

    is_npu_fused_optimizer = True
    _attributes = ("adam", "use_global_grad_norm")

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        self.use_global_grad_norm = use_global_grad_norm
        super().__init__(
            params, lr, betas, eps, weight_decay, adam, storage=storage, offload=offload
        )

    def _max_grad_norm(self) -> float | None:
        return 1.0 if self.use_global_grad_norm else None
