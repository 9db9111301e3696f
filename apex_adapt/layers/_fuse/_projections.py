"""An MLP's projections, with a backward that passes over memory fewer times than torch's.

They stand in for the call of a module only where nothing can observe that call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ...amp import _casts
from ...amp._calls import runs_unwrapped
from .._arguments import PLAIN_TYPES, autocast_dtype, is_transformed
from .._gated import gated, gated_backward
from .._guards import member
from .._matmul import multiply
from ._projection_proof import prove_projection
from ._proofs import Proofs


def project_twice(proofs: Proofs, x: Tensor, first: nn.Module, second: nn.Module) -> Any:
    """Both modules' results, or None if they must be called."""
    one, other = (bare_parameters(proofs, module, x) for module in (first, second))
    if one is None or other is None or not x.requires_grad:
        return None
    return TwoProjections.apply(*map(narrowed, (x, *one, *other)))


def gate_and_project(
    proofs: Proofs, gate: tuple[Tensor, Tensor | None, str], module: nn.Module, recomputes: bool
) -> Any:
    """`module(gated(*gate))`, or None if the module must be called."""
    x, up, activation = gate
    parameters = bare_parameters(proofs, module, x, x.shape[-1] // (2 if up is None else 1))
    if parameters is None or not parameters[0].requires_grad:
        return None
    if autocast_dtype(x) not in (None, x.dtype):
        return None
    return GateAndProjection.apply(x, up, *map(narrowed, parameters), activation, recomputes)


def bare_parameters(
    proofs: Proofs, module: nn.Module, x: Tensor, width: int | None = None
) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias, if the module's call on x is `F.linear` and nothing can observe it.

    With a `width`, that is on a tensor like x whose rows are so wide. The weight is [in, out], and
    is what the module's own product would save: a view keeps its values if `.data` is replaced.
    """
    if _torch.has_hooks(module) or type(module).__call__ is not nn.Module.__call__:
        return None
    if not runs_unwrapped(module, x) or _torch.function_mode_count() or _casts.active():
        return None
    sizes = x.dim(), width or x.shape[-1]
    form = proofs.outcome(module, (id(module), *sizes), prove_projection, module, *sizes)
    if isinstance(form, str):
        return None
    weight, bias = member(module, form.weight), member(module, form.bias) if form.bias else None
    if not all(_is_like(x, each) for each in (weight, bias) if each is not None):
        return None
    return weight if form.is_transposed else weight.t(), bias


def _is_like(x: Tensor, parameter: Tensor) -> bool:
    if type(parameter) not in PLAIN_TYPES or parameter.layout is not torch.strided:
        return False
    dtypes = [autocast_dtype(each) or each.dtype for each in (x, parameter)]
    return parameter.device == x.device and x.is_floating_point() and dtypes[0] is dtypes[1]


def narrowed(x: Any) -> Any:
    """As autocast gives it to a product."""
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
                    dx = _accumulate(dx, _rows(dy), weight.t())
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
            dy = _rows(dout).mm(weight.t()).view(*gate.shape[:-1], len(weight))
            dgate, dup, y = gated_backward(dy, gate, up, ctx.activation, remakes)
            del dy
            dparameters = _of_parameters(dout, y if remakes else kept, *ctx.needs_input_grad[2:4])
        return dgate, dup, *dparameters, None, None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """As no view, since autograd forbids writes to a view that a `Function` has returned."""
    y = _torch.nn_bindings.linear(_rows(x), weight.t(), bias)
    return torch.ops.aten._unsafe_view(y, (*x.shape[:-1], weight.shape[1]))


def _of_parameters(dy: Tensor | None, x: Any, of_weight: bool, of_bias: bool) -> list[Any]:
    if dy is None:
        return [None, None]
    dy = _rows(dy)
    return [dy.t().mm(_rows(x)).t() if of_weight else None, dy.sum(0) if of_bias else None]


def _accumulate(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if total is None:
        return a.mm(b)
    if torch.is_grad_enabled() or is_transformed(a):
        return total.addmm(a, b)
    return multiply(a, b, total, total)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])
