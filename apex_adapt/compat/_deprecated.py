"""The Adam and SGD of 2018 and their `FP16_Optimizer`, which apex keeps in `contrib.optimizers`."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..dispatch.rules import AdamOptions, SgdOptions
from ..optimizers import _ranges
from . import _fp16_optimizer
from ._tensor_lists import norms, scale, update


class _TakesGradients(Optimizer):
    """An optimizer whose `step` can be handed scaled gradients, and copies to write."""

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: Iterable[Any] | None = None,
        output_params: Iterable[Any] | None = None,
        scale: float = 1.0,
        grad_norms: Iterable[float] | None = None,
    ) -> Any:
        """`grads` stand in for `.grad`, and are divided by `scale`, as are the `grad_norms`.

        `output_params` get copies of the results. Both are a list per group, or one group's list.
        """
        loss = None if closure is None else closure()
        own = [[param.grad for param in group["params"]] for group in self.param_groups]
        given = self._by_group("grads", grads) or own
        outputs = self._by_group("output_params", output_params)
        group_norms = [None] * len(own) if grad_norms is None else list(grad_norms)
        for index, group in enumerate(self.param_groups):
            self._step_group(group, given[index], scale, group_norms[index])
            if outputs and outputs[index]:
                _copy(group["params"], outputs[index])
        return loss

    def _step_group(
        self, group: dict[str, Any], grads: list[Any], divisor: float, norm: Any
    ) -> None:
        raise NotImplementedError

    def _by_group(self, name: str, given: Iterable[Any] | None) -> list[list[Any]] | None:
        if given is None:
            return None
        lists = list(given)
        is_flat = not lists or lists[0] is None or isinstance(lists[0], Tensor)
        lists = [lists] if is_flat else list(map(list, lists))
        sizes = [len(group["params"]) for group in self.param_groups]
        if [len(tensors) for tensors in lists] != sizes:
            raise ValueError(f"{name} must have a tensor per parameter, in groups of {sizes}")
        return lists


class FusedAdam(_TakesGradients):
    """Adam whose bias correction is part of the rate, so that it scales eps and the decay too.

    `max_grad_norm` clips each group by itself. `use_mt` only chose between apex's kernels.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        if amsgrad or eps_inside_sqrt or amp_scale_adjustment != 1:
            raise RuntimeError(
                "this FusedAdam does not support amsgrad, eps_inside_sqrt or amp_scale_adjustment. "
                "Leave them out."
            )
        rule = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps)
        defaults = {**rule, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        _ranges.check(type(self).__name__, defaults)
        super().__init__(params, defaults)

    def _step_group(
        self, group: dict[str, Any], grads: list[Any], divisor: float, norm: Any
    ) -> None:
        by_step: dict[int, list[tuple[Tensor, ...]]] = defaultdict(list)
        for param, grad in zip(group["params"], grads):
            if grad is not None:
                state = self.state[param]
                state["step"] = int(state.get("step", 0)) + 1
                for slot in {"exp_avg", "exp_avg_sq"} - set(state):
                    state[slot] = torch.zeros_like(param)
                by_step[state["step"]].append((grad, param, state["exp_avg"], state["exp_avg_sq"]))
        if by_step and group["max_grad_norm"] > 0:
            present = [grad for grad in grads if grad is not None]
            if norm is None:
                norm, _ = norms(present[0].new_zeros(1), present, per_tensor=False)
            divisor *= max(1, (float(norm) / divisor + 1e-6) / group["max_grad_norm"])
        (beta1, beta2), rest = group["betas"], (group["eps"], group["weight_decay"], True, False)
        for step, rows in by_step.items():
            correction = math.sqrt(1 - beta2**step) / (1 - beta1**step)
            lr = group["lr"] * (correction if group["bias_correction"] else 1)
            update("adam", AdamOptions(lr, beta1, beta2, *rest), [*zip(*rows)], step, 1 / divisor)


class FusedSGD(_TakesGradients):
    """The rule of `optimizers.FusedSGD`. It needs no `grad_norms` or `materialize_master_grads`."""

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
    ) -> None:
        rule = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, {**rule, "nesterov": nesterov})
        self.wd_after_momentum = wd_after_momentum
        for group in self.param_groups:
            _ranges.check(type(self).__name__, {key: group[key] for key in rule})
            if group["nesterov"] and (not group["momentum"] or group["dampening"]):
                raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")

    def _step_group(
        self, group: dict[str, Any], grads: list[Any], divisor: float, norm: Any
    ) -> None:
        by_step: dict[int, list[list[Tensor]]] = defaultdict(list)
        for param, grad in zip(group["params"], grads):
            if grad is not None:
                row, state = [grad, param], self.state[param]
                step = 2 if "momentum_buffer" in state else 1  # the rule only tells these apart
                if group["momentum"]:
                    if step == 1:
                        state["momentum_buffer"] = torch.zeros_like(param)
                    row.append(state["momentum_buffer"])
                by_step[step].append(row)
        numbers = (group[key] for key in ("lr", "momentum", "dampening", "weight_decay"))
        options = SgdOptions._make([*numbers, bool(group["nesterov"]), self.wd_after_momentum])
        for step, rows in by_step.items():
            update("sgd", options, [*zip(*rows)], step, 1 / divisor)


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    scale(None, None, x=sources, out=targets)


class FP16_Optimizer(_fp16_optimizer.FP16_Optimizer):
    """That of `fp16_utils` with another window and floor. It also loads this class's old states."""

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        arguments = {"scale_window": 1000, "min_loss_scale": 1, **(dynamic_loss_args or {})}
        super().__init__(init_optimizer, static_loss_scale, dynamic_loss_scale, arguments, verbose)

    cur_scale = _fp16_optimizer.FP16_Optimizer.loss_scale

    def zero_grad(self, set_grads_to_None: bool = True, *, set_to_none: bool = False) -> None:
        super().zero_grad(set_grads_to_None, set_to_none=set_to_none)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "fp32_groups" in state_dict:
            clean = state_dict["cur_iter"] - state_dict.get("last_overflow_iter", -1) - 1
            unskipped = clean % state_dict.get("scale_window", 1)
            scaler = {"loss_scale": state_dict["cur_scale"], "unskipped": unskipped}
            masters = state_dict["fp32_groups"]
            state_dict = {**state_dict, "loss_scaler": scaler, "fp32_from_fp16": masters}
        super().load_state_dict(state_dict)
