"""`FP16_Optimizer`: O2's masters and loss scaling, for a model that the user has cast."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import amp
from ._private import _amp_state
from ._scaler import LossScaler, scaling_arguments

__all__ = ["FP16_Optimizer"]

_STASH_LISTS = """
    fp16_groups fp32_from_fp16_groups fp32_from_fp32_groups
    all_fp16_params all_fp32_from_fp16_params all_fp32_from_fp32_params
""".split()  # noqa: SIM905


class FP16_Optimizer:
    """Wraps an optimizer. Call `backward(loss)` on it, in place of `loss.backward()`."""

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        params = [param for group in init_optimizer.param_groups for param in group["params"]]
        amp.initialize(
            nn.ParameterList(params),  # it tells amp the device
            init_optimizer,
            opt_level="O2",
            cast_model_type=False,
            loss_scale="dynamic" if dynamic_loss_scale else static_loss_scale,
            verbosity=int(verbose),
            **scaling_arguments(**dynamic_loss_args or {}),
        )
        self.optimizer: Any = init_optimizer
        self.loss_scaler = LossScaler.of(_amp_state.loss_scalers[0])
        self.dynamic_loss_scale = dynamic_loss_scale
        self.overflow = False

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        with amp.scale_loss(loss, self.optimizer, delay_unscale=not update_master_grads) as scaled:
            scaled.backward(retain_graph=retain_graph)
        self.overflow = self.optimizer._amp_stash.already_patched

    def update_master_grads(self) -> None:
        """Follows `backward(update_master_grads=False)`, or a pass on a loss scaled by hand."""
        gradients, by_hand = self.optimizer._amp_stash.gradients, []
        if gradients.has_plain_part:
            # The gradients look unscaled. A block takes those for scaled that arrive in it.
            weights = gradients.refresh().weights
            by_hand = [(p, p.grad.to(p.dtype, copy=True)) for p in weights if p.grad is not None]
            gradients.zero(set_to_none=True)
        elif not gradients.overflow.awaited:
            return  # `backward` has done it
        with amp.scale_loss(torch.zeros_like(self.loss_scaler.scale), self.optimizer):
            for param, grad in by_hand:
                param.grad = grad
        self.overflow = self.optimizer._amp_stash.already_patched

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Returns the norm before the clip, or -1 after an overflow."""
        if self.overflow:
            return -1
        return self.optimizer._amp_stash.gradients.clip(max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The gradients of each group, or None after an overflow."""
        if self.overflow:
            return None
        return [[param.grad for param in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A closure is repeated while it overflows, for as long as the scale can fall."""
        return self.optimizer.step(closure and partial(self._until_finite, closure))

    def _until_finite(self, closure: Callable[[], Any]) -> Any:
        while True:
            scale, loss = self.loss_scale, closure()
            if not (self.overflow and self.loss_scale < scale):
                return loss
            self.zero_grad(set_to_none=True)

    def zero_grad(self, set_grads_to_None: bool = False, *, set_to_none: bool = False) -> None:
        self.optimizer.zero_grad(set_grads_to_None or set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": True,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [
                [*map(Tensor.detach, group)] for group in self.fp32_from_fp16_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes apex's too, whose `loss_scaler` is the scaler itself."""
        scaler = state_dict["loss_scaler"]
        scaler = scaler.state_dict() if isinstance(scaler, LossScaler) else scaler
        dynamic = state_dict["dynamic_loss_scale"]
        self._load(state_dict["optimizer_state_dict"], state_dict["fp32_from_fp16"])
        self.loss_scaler.dynamic = self.dynamic_loss_scale = dynamic
        self.loss_scaler.load_state_dict(scaler)

    def _load(self, optimizer_state: Mapping[str, Any], saved: list[list[Tensor]]) -> None:
        masters = self.fp32_from_fp16_groups
        have, got = ([[tuple(x.shape) for x in group] for group in g] for g in (masters, saved))
        if have != got:
            raise ValueError(
                f"the checkpoint's master weights have shapes {got}, but this optimizer's have "
                f"{have}. Build and cast the model as it was when the checkpoint was saved."
            )
        self.optimizer.load_state_dict(optimizer_state)
        for group, values in zip(masters, saved):
            for master, value in zip(group, values):
                master.data.copy_(value.detach())
        self.optimizer._master_params_to_model_params()

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    def __getattr__(self, name: str) -> Any:
        if name not in _STASH_LISTS:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.optimizer._amp_stash, name)

    def __getstate__(self) -> None:
        raise RuntimeError("an FP16_Optimizer cannot be pickled. Save its state_dict().")
