"""The two sides of every comparison: apex-adapt, and stock PyTorch at its best."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable, ContextManager

import torch
from torch import Tensor, nn

from .. import amp, optimizers

HYPERPARAMETERS: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
MAX_NORM = 1.0
LOSS_SCALE = 1024.0

Backward = Callable[[Tensor], None]


class Ours:
    def __init__(
        self,
        model: nn.Module,
        opt_level: str,
        storage: str = "fp32",
        clips_with_torch: bool = False,
        **options: Any,
    ) -> None:
        self.model, self._clips_with_torch = model, clips_with_torch
        self.optimizer = optimizers.FusedAdam(
            model.parameters(), storage=storage, **HYPERPARAMETERS
        )
        amp.initialize(
            model,
            self.optimizer,
            opt_level=opt_level,
            verbosity=0,
            dynamic_init_scale=LOSS_SCALE,
            **options,
        )

    def forward_context(self) -> ContextManager[Any]:
        return nullcontext()

    def update(self, loss: Tensor, backward: Backward = Tensor.backward) -> None:
        with amp.scale_loss(loss, self.optimizer) as scaled:
            backward(scaled)
        if self._clips_with_torch:
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        else:
            self.optimizer.clip_optimizer_grad_norm_fused(MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Stock:
    """`GradScaler`, `clip_grad_norm_` and `AdamW(fused=True)`; at O2, on fp32 master copies."""

    def __init__(self, model: nn.Module, opt_level: str, half: torch.dtype = torch.float16) -> None:
        self._half = half
        self.model, self._opt_level = model, opt_level
        self._weights: list[Tensor] = list(model.parameters())
        self._params = self._weights
        if opt_level == "O2":
            self._params = [weight.detach().clone() for weight in self._weights]
            self._master_grads = [torch.zeros_like(param) for param in self._params]
            for param, grad in zip(self._params, self._master_grads):
                param.grad = grad
            model.to(half)
        self._device = self._weights[0].device.type
        self.optimizer = torch.optim.AdamW(self._params, fused=True, **HYPERPARAMETERS)
        self._scaler = torch.amp.GradScaler(self._device, LOSS_SCALE, enabled=opt_level != "O0")

    def forward_context(self) -> ContextManager[Any]:
        return torch.autocast(self._device, self._half, self._opt_level == "O1", True)

    def update(self, loss: Tensor, backward: Backward = Tensor.backward) -> None:
        with amp.disable_casts():
            backward(self._scaler.scale(loss))
            with torch.no_grad():
                self._step()

    def _step(self) -> None:
        mastered = self._params is not self._weights
        if mastered:
            grads: list[Any] = [weight.grad for weight in self._weights]
            torch._foreach_copy_(self._master_grads, grads)
        self._scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._params, MAX_NORM)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        if mastered:
            torch._foreach_copy_(self._weights, self._params)
        for weight in self._weights:
            weight.grad = None
