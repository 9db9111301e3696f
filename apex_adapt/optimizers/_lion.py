"""Lion (Chen et al., 2023), which moves each weight by the sign of a momentum."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch.rules._rule import Rule, State, Tensors, with_kernels
from ._builtin import BuiltInOptimizer
from ._storage import Storage


class LionOptions(NamedTuple):
    lr: float | Tensor
    beta1: float
    beta2: float
    weight_decay: float


def lion(params: Tensors, grads: Tensors, state: State, step: int, options: LionOptions) -> None:
    momentum, lr = state["exp_avg"], float(options.lr)
    direction = torch._foreach_mul(momentum, options.beta1)
    torch._foreach_add_(direction, grads, alpha=1 - options.beta1)
    torch._foreach_sign_(direction)
    torch._foreach_mul_(params, 1 - lr * options.weight_decay)
    torch._foreach_add_(params, direction, alpha=-lr)
    torch._foreach_mul_(momentum, options.beta2)
    torch._foreach_add_(momentum, grads, alpha=1 - options.beta2)


_EXAMPLES = [LionOptions(0.1, 0.8, 0.7, 0.2), LionOptions(0.3, 0.0, 0.9, 0.0)]


class FusedLion(BuiltInOptimizer):
    """Lion, with the defaults and the state dict of `lion_pytorch.Lion`.

    Args:
        lr: how far each weight moves in a step. It is usually 3 to 10 times below AdamW's.
        betas: the momentum's share in the step's direction, and in the next momentum.
        weight_decay: each step shrinks the weights by `lr * weight_decay`.
    """

    rule = with_kernels(Rule("lion", ("exp_avg",), update=lion, squares=(), examples=_EXAMPLES))
    _unsupported = ("amsgrad",)

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        master_weights: bool = False,
        storage: str | Storage = "fp32",
        offload: bool = False,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, weight_decay=weight_decay, maximize=maximize)
        super().__init__(
            params, defaults, master_weights=master_weights, storage=storage, offload=offload
        )

    def options_for(self, group: dict[str, Any]) -> LionOptions:
        beta1, beta2 = group["betas"]
        return LionOptions(group["lr"], beta1, beta2, group["weight_decay"])
