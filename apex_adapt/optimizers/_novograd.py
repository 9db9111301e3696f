"""NovoGrad (Ginsburg et al., 2019), with the signature of NVIDIA's `FusedNovoGrad`."""

from __future__ import annotations

from copy import copy
from typing import Any

import torch
from torch import Tensor

from ..dispatch.rules import RULES, NovoGradOptions
from ._builtin import BuiltInOptimizer
from ._storage import Storage


class FusedNovoGrad(BuiltInOptimizer):
    """Adam with one second moment per tensor: `grad_norm`, a running norm of its gradient.

    `norm_type` is 2, or 0 for the max norm. `reg_inside_moment` is the paper's form, which
    normalizes and decays before the momentum.
    """

    rule = RULES["novograd"]
    _attributes = ("moment_mode", "set_grad_none")
    _keeps_group_step = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        *,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedNovoGrad does not support AMSGrad. Leave it off.")
        self.moment_mode = 0 if reg_inside_moment else 1
        self.set_grad_none = set_grad_none
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            norm_type=norm_type,
            init_zero=init_zero,
        )
        super().__init__(params, defaults, storage=storage, offload=offload)

    def options_for(self, group: dict[str, Any]) -> NovoGradOptions:
        beta1, beta2 = group["betas"]
        return NovoGradOptions(
            group["lr"],
            beta1,
            beta2,
            group["eps"],
            group["weight_decay"],
            bias_correction=bool(group["bias_correction"]),
            grad_averaging=bool(group["grad_averaging"]),
            reg_inside_moment=bool(group.get("reg_inside_moment", self.moment_mode == 0)),
            uses_max_norm=group["norm_type"] == 0,
            init_zero=bool(group["init_zero"]),
        )

    def _translate(self, saved: dict[str, Any]) -> dict[str, Any]:
        """NVIDIA keeps a group's norms in two vectors: those of fp16 tensors, and those of fp32."""
        state = {key: copy(entry) for key, entry in saved["state"].items()}
        for group in saved["param_groups"]:
            entries = [state[key] for key in group["params"] if "exp_avg" in state.get(key, ())]
            for dtype, norms in zip((torch.float16, torch.float32), group.pop("exp_avg_sq", ())):
                owners = [entry for entry in entries if entry["exp_avg"].dtype == dtype]
                values = [] if norms is None else norms.tolist()
                if len(values) != len(owners):
                    raise ValueError(
                        f"a saved group has {len(values)} norms for {len(owners)} {dtype} "
                        "parameters with state, so there is no telling whose they are."
                    )
                for entry, value in zip(owners, values):
                    entry["grad_norm"] = value
        return {**saved, "state": state}
