"""`openfold_triton.fused_adam_swa`: Adam on masters, with working copies and a moving average."""

from __future__ import annotations

import enum
from typing import Any, Callable, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...dispatch.rules import AdamOptions
from ...optimizers import _ranges
from .._tensor_lists import scale, update

_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamMathType(enum.Enum):
    """`ApexAdamW` decouples the weight decay. The other two are one rule."""

    ApexAdam = 0
    ApexAdamW = 1
    PyTorchAdam = 2


kApexAdam, kApexAdamW, kPyTorchAdam = AdamMathType


class FusedAdamSWA(Optimizer):
    """Updates `params` by the gradients of `compute_params`, and then rounds them into those.

    `swa_params` start as the first result, and then decay towards each new one at `swa_decay_rate`.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        compute_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_math_mode: AdamMathType = AdamMathType.PyTorchAdam,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad or capturable or master_weights:
            raise NotImplementedError("FusedAdamSWA has no amsgrad, capturable or master_weights")
        if not isinstance(adam_math_mode, AdamMathType):
            raise ValueError(f"adam_math_mode must be an AdamMathType, not {adam_math_mode!r}")
        if not 0 <= swa_decay_rate <= 1:
            raise ValueError(f"swa_decay_rate must be from 0 to 1, not {swa_decay_rate}")
        masters, copies, averages = list(params), list(compute_params), list(swa_params)
        _check_lists(masters, copies, averages)
        defaults = dict(
            lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay
        )
        _ranges.check(type(self).__name__, defaults)
        super().__init__(masters, defaults)
        self.adam_math_mode, self.set_grad_none = adam_math_mode, set_grad_none
        self.compute_param_groups: list[dict[str, Any]] = [{"params": copies}]
        self.swa_param_groups: list[dict[str, Any]] = [{"params": averages, "n_averaged": 0}]
        self.swa_decay_rate = swa_decay_rate

    @classmethod
    def from_optim(
        cls,
        adam_optimizer: torch.optim.Adam,
        fp32_params: Iterable[Tensor],
        bf16_params: Iterable[Tensor],
        swa_params: Iterable[Tensor],
        swa_decay_rate: float,
    ) -> FusedAdamSWA:
        """Takes over the options, the moments and the step of a torch Adam with one group."""
        groups = adam_optimizer.param_groups
        if not isinstance(adam_optimizer, torch.optim.Adam) or len(groups) != 1:
            raise ValueError("adam_optimizer must be a torch.optim.Adam with one parameter group")
        if groups[0]["maximize"]:
            raise NotImplementedError("FusedAdamSWA has no maximize")
        saved = adam_optimizer.state_dict()
        steps = {int(state["step"]) for state in saved["state"].values()}
        if len(steps) > 1:
            raise ValueError(f"the parameters must be at one step, but are at {sorted(steps)}")
        options = {key: groups[0][key] for key in ("lr", "betas", "eps", "weight_decay", "amsgrad")}
        if groups[0].get("decoupled_weight_decay"):
            options["adam_math_mode"] = AdamMathType.ApexAdamW
        new = cls(fp32_params, bf16_params, swa_params, swa_decay_rate, **options)
        saved["param_groups"][0].update(new.defaults, step=max(steps, default=0), n_averaged=0)
        saved["state"] = {
            index: {name: state[name].clone() for name in _MOMENTS}
            for index, state in saved["state"].items()
        }
        new.load_state_dict(saved)
        return new

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grad_clip_scale: float | Tensor | None = None,
    ) -> Any:
        """`grad_clip_scale` multiplies the gradients. A parameter without one is only averaged."""
        if len(self.param_groups) != 1:
            raise RuntimeError("FusedAdamSWA takes one parameter group, and no more")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        masters, copies = self.param_groups[0]["params"], self.compute_param_groups[0]["params"]
        trained = [pair for pair in zip(masters, copies) if pair[1].grad is not None]
        with torch.no_grad():
            if trained:
                trained_masters, copies = zip(*trained)
                self._update(trained_masters, copies, grad_clip_scale)
            self._average(masters)
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        set_to_none = self.set_grad_none if set_to_none is None else set_to_none
        super().zero_grad(set_to_none)
        for copy in self.compute_param_groups[0]["params"]:
            if set_to_none:
                copy.grad = None
            elif copy.grad is not None:
                copy.grad.detach().zero_()

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        saved["param_groups"][0]["n_averaged"] = self.swa_param_groups[0]["n_averaged"]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """apex's checkpoints lack `n_averaged`, so there every step counts as averaged."""
        super().load_state_dict(state_dict)
        group = self.param_groups[0]
        self.swa_param_groups[0]["n_averaged"] = group.pop("n_averaged", group.get("step", 0))

    def __getstate__(self) -> dict[str, Any]:
        names = "adam_math_mode set_grad_none compute_param_groups swa_param_groups swa_decay_rate"
        return {**super().__getstate__(), **{name: getattr(self, name) for name in names.split()}}

    def _update(self, masters: Any, copies: Any, factor: float | Tensor | None) -> None:
        grads, group = [copy.grad for copy in copies], self.param_groups[0]
        if any(grad.is_sparse for grad in grads):
            raise RuntimeError("FusedAdamSWA does not support sparse gradients")
        for master in masters:
            if not self.state[master]:
                self.state[master].update({name: torch.zeros_like(master) for name in _MOMENTS})
        moments = [[self.state[master][name] for master in masters] for name in _MOMENTS]
        (beta1, beta2), decoupled = group["betas"], self.adam_math_mode is AdamMathType.ApexAdamW
        rest = group["eps"], group["weight_decay"], decoupled, bool(group["bias_correction"])
        step = int(group.get("step", 0)) + 1
        options = AdamOptions(group["lr"], beta1, beta2, *rest)
        update("adam", options, [grads, masters, *moments], step, factor)
        group["step"] = step
        scale(None, None, x=masters, out=copies)

    def _average(self, masters: list[Tensor]) -> None:
        swa = self.swa_param_groups[0]
        if swa["n_averaged"]:
            torch._foreach_lerp_(swa["params"], masters, 1 - self.swa_decay_rate)
        else:
            scale(None, None, x=masters, out=swa["params"])
        swa["n_averaged"] += 1


def _check_lists(masters: list[Tensor], copies: list[Tensor], averages: list[Tensor]) -> None:
    if not masters or not len(masters) == len(copies) == len(averages):
        raise ValueError(
            "params, compute_params and swa_params must be lists of one length, not empty; their "
            f"lengths are {len(masters)}, {len(copies)} and {len(averages)}"
        )
    for index, (master, copy, average) in enumerate(zip(masters, copies, averages)):
        if not master.shape == copy.shape == average.shape:
            shapes = ", ".join(str(tuple(x.shape)) for x in (master, copy, average))
            raise ValueError(f"the tensors at position {index} have different shapes: {shapes}")
        if average.dtype != master.dtype:
            raise ValueError(
                f"swa_params[{index}] is {average.dtype}, not its param's {master.dtype}"
            )
