"""A residual add and the norm after it, in one pass each way."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor

from . import _norm
from ._arguments import check_floats, result_dtype
from ._op import FLOATS, check, declare, empty_like, empty_statistic

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial


def fused_add_rms_norm(
    input: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm of input + residual over the last dimension, and that sum.

    The sum is rounded before it is normalized, as it would be without fusion. It has the wider of
    the two dtypes, so the residual stream can be fp32. `weight`, `eps` and `offset` are those of
    `fused_rms_norm_affine`.
    """
    return _add_and_normalize(input, residual, weight, None, eps, False, offset)


def fused_add_layer_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """`fused_add_rms_norm` with a LayerNorm, which has a `bias` too."""
    return _add_and_normalize(input, residual, weight, bias, eps, True, 0.0)


def _add_and_normalize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    offset: float,
) -> tuple[Tensor, Tensor]:
    check_floats("input", x)
    check_floats("residual", residual, x)
    if residual.shape != x.shape:
        shapes = f"{tuple(x.shape)} and {tuple(residual.shape)}"
        raise ValueError(f"input and residual must have one shape, but have {shapes}")
    _norm.check_norm(x, weight, bias, tuple(x.shape[-1:]))
    _norm.check_eps(eps)
    dtype = result_dtype(x, weight)
    weight, bias = _norm.effective_parameters(weight, bias, offset)
    return add_norm(x, residual, weight, bias, eps, centered, dtype)[:2]


def _shapes(x: Tensor, residual: Tensor, *args: Any) -> Any:
    *_, centered, dtype = args
    total = empty_like(x, torch.promote_types(x.dtype, residual.dtype))
    mean = empty_statistic(total) if centered else None
    return empty_like(x, dtype), total, mean, empty_statistic(total)


@declare(
    "add_norm(Tensor x, Tensor residual, Tensor? weight, Tensor? bias, float eps, bool centered, "
    "ScalarType dtype) -> (Tensor y, Tensor sum, Tensor mean, Tensor rstd)",
    shapes=_shapes,
    flops=9,
)
def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """`norm` of the rounded sum x + residual, which is returned too."""
    total = x + residual
    y, mean, rstd = _norm.norm.reference(total, weight, bias, eps, centered, dtype, False)
    return y, total, mean, rstd


def _backward_shapes(dy: Tensor, dsum: Any, saved: Tensor, *args: Any) -> Any:
    _, _, weight, bias, _, frozen = args
    return empty_like(saved), *_norm.empty_gradients(weight, bias, frozen)


@declare(
    "add_norm_backward(Tensor dy, Tensor? dsum, Tensor saved, Tensor? mean, Tensor rstd, "
    "Tensor? weight, Tensor? bias, bool centered, bool frozen) "
    "-> (Tensor dx, Tensor dweight, Tensor dbias)",
    shapes=_backward_shapes,
    flops=13,
)
def add_norm_backward(
    dy: Tensor,
    dsum: Tensor | None,
    saved: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centered: bool,
    frozen: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`norm_backward` from the `saved` sum, plus `dsum`. dx is the gradient of both addends."""
    options = (0.0, centered, rstd.dtype, False, frozen)
    dx, *rest = _norm.norm_backward.reference(dy, saved, mean, rstd, weight, bias, *options)
    return (dx if dsum is None else dx + dsum).to(saved.dtype), *rest


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    _, _, weight, bias, ctx.eps, ctx.centered, _ = inputs
    ctx.save_for_backward(*output[1:], weight, bias)


def _backward(ctx: Any, dy: Tensor | None, dsum: Tensor | None, dmean: Any, drstd: Any) -> Any:
    saved, frozen = ctx.saved_tensors, not any(ctx.needs_input_grad[2:4])
    dy = torch.zeros_like(saved[0]) if dy is None else dy
    dx, dweight, dbias = add_norm_backward(dy, dsum, *saved, ctx.centered, frozen)
    if dmean is not None or drstd is not None:
        options = (ctx.eps, ctx.centered, dx.dtype, False)
        dx = dx + _norm.through_statistics(dmean, drstd, saved, options).to(dx.dtype)
    return dx, dx, dweight, dbias


add_norm.differentiate(_save, _backward)


@check(_norm.KINDS, FLOATS, ["own", "fp32"])
def _check_add_norm(trial: Trial, kind: str, dtype: torch.dtype, stream: str) -> None:
    sum_dtype = dtype if stream == "own" else torch.float32

    def layer(x: Tensor, residual: Tensor, *parameters: Any) -> Any:
        function: Any = fused_add_rms_norm if kind == "rms" else fused_add_layer_norm
        return function(x, residual, *parameters, eps=_norm.CHECKED_EPS)

    def oracle(x: Tensor, residual: Tensor, *parameters: Tensor) -> Any:
        total = x + residual
        total = total + (total.to(sum_dtype) - total).detach()
        return _norm.by_formula(kind, total, *parameters), total

    for index, (rows, width) in enumerate([(0, 8), (5, 7), *trial.FEW_SIZES, (2, 8195)]):
        trial.restart("offset" if index % 2 else "aligned")
        x, *parameters = _norm.norm_inputs(trial, rows, width, dtype, dtype)
        inputs = [x, trial.random(sum_dtype, rows, width), *parameters[: 1 + (kind == "layer")]]
        y, total = trial.compare(layer, oracle, inputs, slack=trial.rounding(dtype) / 2)
        dtypes = (y.dtype, total.dtype)
        trial.require(dtypes == (dtype, sum_dtype), f"the results are {dtypes}")
