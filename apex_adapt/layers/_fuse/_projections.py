"""A gated MLP's projections, with a backward that passes over memory fewer times than torch's.

They stand in for the call of an `nn.Linear` only where nothing can observe that call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import _torch
from ...amp import _casts
from ...amp._calls import runs_unwrapped
from .._arguments import PLAIN_TYPES, autocast_dtype, is_transformed
from .._gated import gated, gated_backward
from .._matmul import multiply


def project_twice(x: Tensor, first: nn.Module, second: nn.Module) -> Any:
    """Both modules' results, or None if they must be called."""
    if not (x.requires_grad and _is_bare(first, x) and _is_bare(second, x)):
        return None
    operands = x, first.weight, first.bias, second.weight, second.bias
    return TwoProjections.apply(*map(_narrowed, operands))


def gate_and_project(
    gate: Tensor, up: Tensor | None, activation: str, module: Any, recomputes: bool
) -> Any:
    """`module` of the arguments' `gated`, or None if the module must be called."""
    if not _is_bare(module, gate) or not module.weight.requires_grad:
        return None
    if autocast_dtype(gate) not in (None, gate.dtype):
        return None
    parameters = map(_narrowed, (module.weight, module.bias))
    return GateAndProjection.apply(gate, up, *parameters, activation, recomputes)


def _is_bare(module: Any, x: Tensor) -> bool:
    """Whether its call on a tensor like x is `F.linear`, with autocast's plain rule if any."""
    if type(module) is not nn.Linear or not runs_unwrapped(module, x) or _torch.has_hooks(module):
        return False
    is_torchs = getattr(nn.Linear.forward, "__globals__", None) is vars(nn.modules.linear)
    if not is_torchs or F.linear is not _torch.nn_bindings.linear:
        return False
    if _torch.function_mode_count() or _casts.active():
        return False
    dtype = autocast_dtype(x) or x.dtype
    return module.weight.dim() == 2 and all(
        type(p) in PLAIN_TYPES
        and p.layout is torch.strided
        and p.device == x.device
        and (autocast_dtype(p) or p.dtype) is dtype
        for p in (x, module.weight, module.bias)
        if p is not None
    )


def _narrowed(x: Any) -> Any:
    return None if x is None else x.to(autocast_dtype(x) or x.dtype)


class TwoProjections(torch.autograd.Function):
    """The second product of backward adds to the first, where autograd would make a sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.shape = x.shape
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1::2]) else None, *parameters[::2])
        return _linear(x, *parameters[:2]), _linear(x, *parameters[2:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        x, *weights = ctx.saved_tensors
        dx, dparameters = None, []
        with _torch.DisableAutocast():
            for dy, weight, place in zip(gradients, weights, (1, 3)):
                dparameters += _of_parameters(dy, x, *ctx.needs_input_grad[place : place + 2])
                if dy is not None:
                    dx = _accumulate(dx, _rows(dy), weight)
        return None if dx is None else dx.view(ctx.shape), *dparameters


class GateAndProjection(torch.autograd.Function):
    """The weight's gradient waits for the gate's backward, which makes the gate's result again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Any, weight: Tensor, bias: Any, *options: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.activation, recomputes = options
        y = gated(gate, up, ctx.activation)
        ctx.save_for_backward(gate, up, weight, None if recomputes else y)
        return _linear(y, weight, bias)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None) -> Any:
        if dout is None:
            return (None,) * 6
        gate, up, weight, kept = ctx.saved_tensors
        remakes = kept is None or torch.is_grad_enabled()  # What was kept is in no graph.
        with _torch.DisableAutocast():
            dy = _rows(dout).mm(weight).view(*gate.shape[:-1], weight.shape[1])
            dgate, dup, y = gated_backward(dy, gate, up, ctx.activation, remakes)
            del dy
            dparameters = _of_parameters(dout, y if remakes else kept, *ctx.needs_input_grad[2:4])
        return dgate, dup, *dparameters, None, None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """As no view, since autograd forbids writes to a view that a `Function` has returned."""
    y = F.linear(_rows(x), weight, bias)
    return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], len(weight)))


def _of_parameters(dy: Tensor | None, x: Any, of_weight: bool, of_bias: bool) -> list[Any]:
    if dy is None:
        return [None, None]
    dy = _rows(dy)
    return [dy.t().mm(_rows(x)) if of_weight else None, dy.sum(0) if of_bias else None]


def _accumulate(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if total is None:
        return a.mm(b)
    if torch.is_grad_enabled() or is_transformed(a):
        return total.addmm(a, b)
    return multiply(a, b, total, total)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])
