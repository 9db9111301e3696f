"""Layer-wise adaptive rate control (You, Gitman and Ginsburg, 2017)."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..amp import disable_casts
from ..amp._optimizer import gradients_of
from ..optimizers._engine import is_sharded


class LARC(Optimizer):
    """Wraps an optimizer, and gives each tensor the rate trust * |p| / (|g| + decay * |p| + eps).

    With `clip` that rate is capped at the group's `lr`, and otherwise it multiplies `lr`.
    Everything but `step` is the wrapped optimizer's, which is `optim`.
    """

    _step_supports_amp_scaling = False  # `step` must see unscaled gradients

    def __init__(
        self,
        optimizer: Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"LARC wraps a torch.optim.Optimizer; got {type(optimizer).__name__}")
        if is_sharded(optimizer):
            raise TypeError("LARC needs whole gradients, which a sharded optimizer does not keep")
        if not (0 < trust_coefficient < math.inf and 0 <= eps < math.inf):
            raise ValueError(
                f"LARC needs trust_coefficient > 0 and eps >= 0; got {trust_coefficient} and {eps}"
            )
        self.optim = optimizer
        self.trust_coefficient, self.clip, self.eps = trust_coefficient, clip, eps

    @property
    def _amp_wrapped(self) -> Optimizer:
        return self.optim

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def __getattr__(self, name: str) -> Any:
        if name == "optim":
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("optim", "trust_coefficient", "clip", "eps")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"LARC({self.optim!r})"

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        self.optim.zero_grad(*([] if set_to_none is None else [set_to_none]))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Rewrites each `.grad` as rate * (g + decay * p), and steps with no further decay."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if gradients := gradients_of(self.optim):
            gradients.flush()
        with torch.no_grad(), disable_casts():
            for group in self.param_groups:
                self._adapt(group)

        decays = [(g, g["weight_decay"]) for g in self.param_groups if "weight_decay" in g]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0.0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    def _adapt(self, group: dict[str, Any]) -> None:
        by_device: dict[torch.device, list[Any]] = {}
        for param in group["params"]:
            if param.grad is not None and param.numel():
                if param.grad.is_sparse:
                    raise RuntimeError("LARC cannot take a sparse gradient. Leave it unwrapped.")
                by_device.setdefault(param.device, []).append(param)
        decay = group.get("weight_decay", 0)
        for params in by_device.values():
            grads = [param.grad for param in params]
            param_norms, grad_norms = _norms(params), _norms(grads)
            rates = self.trust_coefficient * param_norms
            rates /= grad_norms + decay * param_norms + self.eps
            if self.clip:
                rates = (rates / group["lr"]).clamp(max=1)
            adapts = (param_norms != 0) & (grad_norms != 0)
            for param, rate, decayed in zip(params, rates.where(adapts, 1), adapts * decay):
                if decay:
                    param.grad.addcmul_(param, decayed)
                param.grad.mul_(rate)


def _norms(tensors: list[Tensor]) -> Tensor:
    dtypes = (torch.promote_types(x.dtype, torch.float32) for x in tensors)
    return torch.stack([torch.linalg.vector_norm(x, dtype=d) for x, d in zip(tensors, dtypes)])
