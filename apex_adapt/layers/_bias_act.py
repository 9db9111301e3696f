"""A bias and an activation in one pass, and their two gradients in another."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..dispatch import ACTIVATIONS
from ._arguments import check_floats
from ._gated import activate, activate_backward
from ._op import FLOATS, check, column_sums, declare, empty_like, leaves_to_torch, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

_GELUS = {"gelu": "tanh", "exact_gelu": "none"}


def fused_bias_activation(input: Tensor, bias: Tensor, activation: str) -> Tensor:
    """activation(input + bias): "relu", "sigmoid", "exact_gelu", or "gelu" in its tanh form."""
    check_floats("input", input)
    check_floats("bias", bias, input)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; use one of {', '.join(ACTIVATIONS)}")
    if bias.dim() != 1 or bias.shape != input.shape[-1:] or bias.shape[0] == 0:
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; it must be the last dimension of the input, "
            f"{tuple(input.shape)}, and not empty"
        )
    if bias.dtype is input.dtype and leaves_to_torch("bias_act", "bias_act", input):
        return _activated(input, bias, activation)
    return bias_act(input, bias, activation)


@declare(
    "bias_act(Tensor x, Tensor bias, str activation) -> Tensor y",
    shapes=lambda x, *_: empty_like(x),
    flops=2,
)
def bias_act(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    """activation(x + bias), for one of `ACTIVATIONS`, in x's dtype.

    The sum may be rounded to that dtype too.
    """
    z = wide(x) + bias
    y = activate(z, activation) if activation in _GELUS else getattr(z, activation)()
    return y.to(x.dtype)


@declare(
    "bias_act_backward(Tensor dy, Tensor saved, Tensor bias, str activation) "
    "-> (Tensor dx, Tensor dbias)",
    shapes=lambda dy, saved, bias, _: (empty_like(saved), empty_like(bias)),
    flops=3,
)
def bias_act_backward(
    dy: Tensor, saved: Tensor, bias: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """Returns dx and dbias. `saved` is x for a GELU, and the result for the others."""
    dy, value = wide(dy), wide(saved)
    if activation == "relu":
        dx = dy.masked_fill(value <= 0, 0)
    elif activation == "sigmoid":
        dx = dy * value * (1 - value)
    else:
        dx = activate_backward(dy, value + bias.to(dy.dtype), activation)
    return dx.to(saved.dtype), column_sums(dx).to(bias.dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, bias, ctx.activation = inputs
    ctx.save_for_backward(x if ctx.activation in _GELUS else output, bias)


def _backward(ctx: Any, dy: Tensor) -> Any:
    return bias_act_backward(dy, *ctx.saved_tensors, ctx.activation)


bias_act.differentiate(_save, _backward)


def _activated(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    z = x + bias
    if activation in _GELUS:
        return F.gelu(z, approximate=_GELUS[activation])
    return getattr(z, activation)()


@check(ACTIVATIONS, FLOATS)
def _check_bias_act(trial: Trial, activation: str, dtype: torch.dtype) -> None:
    for index, (rows, width) in enumerate(trial.SIZES):
        trial.restart("offset" if index % 3 == 0 else "aligned")
        x = trial.random(dtype, rows, width, std=3)
        if width == 7:  # where exp overflows and underflows
            x[:, 3], x[:, 5] = -300, 300
        inputs = [x, trial.random(dtype, width).to(torch.float32 if index % 2 else dtype)]
        layer, slack = bias_act, trial.rounding(dtype)
        trial.compare(layer, _activated, inputs, [activation], slack / 2, gradient_slack=2 * slack)


@check(["relu", *_GELUS], [math.inf, math.nan], needs_inf=True)
def _check_bias_act_passes_an_overflow_on(trial: Trial, activation: str, value: float) -> None:
    trial.require_overflow_to_show(lambda x: bias_act(x, x[0], activation), value)
