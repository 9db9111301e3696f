"""LayerNorm and RMSNorm as functions."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any, Sequence, Union, cast

import torch
from torch import Tensor

from ._arguments import check_floats, result_dtype
from ._op import (
    FLOATS,
    check,
    column_sums,
    declare,
    empty_like,
    empty_statistic,
    leaves_to_torch,
    wide,
)

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

Shape = Union[int, Sequence[int]]


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """(input - mean) / sqrt(variance + eps) * weight + bias, over the trailing `normalized_shape`.

    With `memory_efficient`, backward reads the result, which the next layer usually keeps anyway,
    in place of the input. The gradients are then inexact where a weight is tiny.

    Ascend's apex has `normalized_shape` before the parameters, and that order works too.
    """
    if isinstance(cast(Any, weight), (int, tuple, list)):
        normalized_shape, weight, bias = cast(Any, (weight, bias, normalized_shape))
    return normalize(input, weight, bias, normalized_shape, eps, True, memory_efficient)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`fused_layer_norm_affine` without parameters."""
    return normalize(input, None, None, normalized_shape, eps, True, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
    *,
    offset: float = 0.0,
) -> Tensor:
    """input / sqrt(mean(input^2) + eps) * (offset + weight), as `fused_layer_norm_affine` is.

    Gemma has an `offset` of 1. It is added in fp32.
    """
    shape = normalized_shape
    return normalize(input, weight, None, shape, eps, False, memory_efficient, offset=offset)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`fused_rms_norm_affine` without a weight."""
    return normalize(input, None, None, normalized_shape, eps, False, memory_efficient)


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float,
    centered: bool,
    memory_efficient: bool,
    dtype: torch.dtype | None = None,
    offset: float = 0.0,
) -> Tensor:
    sizes: Any = normalized_shape  # one size may also be numpy's integer, or a symbolic one
    shape = tuple(sizes) if isinstance(sizes, (tuple, list)) else (sizes,)
    check_norm(x, weight, bias, shape)
    check_eps(eps)
    dtype = dtype or result_dtype(x, weight)
    options = (eps, centered, memory_efficient, dtype, offset)
    if len(shape) == 1:
        return normalize_rows(x, weight, bias, *options)
    weight, bias = (None if p is None else p.flatten() for p in (weight, bias))
    return normalize_rows(x.flatten(-len(shape)), weight, bias, *options).view(x.shape)


def normalize_rows(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    memory_efficient: bool,
    dtype: torch.dtype,
    offset: float,
) -> Tensor:
    """`normalize` over the last dimension, of arguments that are known to fit."""
    if offset or bias is not None:
        weight, bias = effective_parameters(weight, bias, offset)
    if not memory_efficient and is_left_to_torch(x, weight, centered, dtype):
        return by_torch(x, weight, bias, eps, centered)
    return norm(x, weight, bias, eps, centered, dtype, memory_efficient)[0]


def is_left_to_torch(x: Tensor, weight: Tensor | None, centered: bool, dtype: torch.dtype) -> bool:
    is_plain = dtype is x.dtype and (weight is None or weight.dtype is dtype)
    return is_plain and leaves_to_torch("norm", "layer_norm" if centered else "rms_norm", x)


def by_torch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Tensor:
    if centered:
        return torch.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return torch.rms_norm(x, x.shape[-1:], weight, eps)


def effective_parameters(
    weight: Tensor | None, bias: Tensor | None, offset: float
) -> tuple[Tensor | None, Tensor | None]:
    """As the ops take them: with the offset added, and a bias only beside a weight of its dtype."""
    if offset:
        if weight is None:
            raise ValueError(f"offset is {offset}, but there is no weight to add it to")
        weight = wide(weight) + offset
    if bias is not None and (weight is None or weight.dtype is not bias.dtype):
        weight = torch.ones_like(bias) if weight is None else weight
        shared = torch.promote_types(weight.dtype, bias.dtype)
        weight, bias = weight.to(shared), bias.to(shared)
    return weight, bias


def check_eps(eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")


def check_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: tuple[int, ...]
) -> None:
    check_floats("input", x)
    if not shape or 0 in shape:
        raise ValueError(f"normalized_shape is {shape}, which has no element to normalize")
    if x.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"input has shape {tuple(x.shape)}, which does not end in normalized_shape {shape}"
        )
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_floats(name, parameter, x)
            if parameter.shape != shape:
                raise RuntimeError(
                    f"{name} has shape {tuple(parameter.shape)}, not normalized_shape {shape}"
                )


def _shapes(x: Tensor, weight: Any, bias: Any, eps: float, centered: bool, *rest: Any) -> Any:
    return empty_like(x, rest[0]), empty_statistic(x) if centered else None, empty_statistic(x)


@declare(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centered, ScalarType dtype, "
    "bool from_output=False) -> (Tensor y, Tensor mean, Tensor rstd)",
    shapes=_shapes,
    flops=8,
)
def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
    from_output: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns y = (x - mean) * rstd * weight + bias in `dtype`, mean and rstd.

    Unless `centered`, this is RMSNorm, and there is no mean. A `bias` comes only with a
    `weight`, and has its dtype. Any other two dtypes may differ. Only backward needs
    `from_output`.
    """
    x, mean = wide(x), None
    if centered:
        mean = x.mean(-1, keepdim=True)
        x, mean = x - mean, mean.flatten()
    rstd = ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
    y = x * rstd
    if weight is not None:
        y = y * weight if bias is None else y * weight + bias
    return y.to(dtype), mean, rstd.flatten()


def empty_gradients(
    weight: Tensor | None, bias: Tensor | None, frozen: bool
) -> list[Tensor | None]:
    if frozen or weight is None:
        return [None, None]
    return [empty_like(weight), None if bias is None else empty_like(bias)]


def _backward_shapes(dy: Tensor, *args: Any) -> Any:
    _, _, _, weight, bias, _, _, dtype, _, frozen = args
    return empty_like(dy, dtype), *empty_gradients(weight, bias, frozen)


@declare(
    "norm_backward(Tensor dy, Tensor saved, Tensor? mean, Tensor rstd, Tensor? weight, "
    "Tensor? bias, float eps, bool centered, ScalarType dtype, bool from_output, "
    "bool frozen=False) -> (Tensor dx, Tensor dweight, Tensor dbias)",
    shapes=_backward_shapes,
    flops=12,
)
def norm_backward(
    dy: Tensor,
    saved: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
    from_output: bool,
    frozen: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns dx in `dtype`, and the gradient of each parameter that is given, in its dtype.

    `saved` is x or, with `from_output`, y. The normalized input is then (y - bias) / weight,
    with the weight pushed away from zero to at least `eps`, and `mean` is not read.
    Parameters that are `frozen` get no gradient.
    """
    dy, h, rstd = wide(dy), wide(saved), _per_row(rstd, dy)
    if not from_output:
        h = (h if mean is None else h - _per_row(mean, dy)) * rstd
    elif weight is not None:
        h = (h if bias is None else h - bias) / _away_from_zero(wide(weight), eps)
    dh = dy if weight is None else dy * weight
    dx = dh - h * (dh * h).mean(-1, keepdim=True)
    if centered:
        dx = dx - dh.mean(-1, keepdim=True)
    if frozen:
        return (dx * rstd).to(dtype), None, None
    dweight = None if weight is None else column_sums(dy * h).to(weight.dtype)
    dbias = None if bias is None else column_sums(dy).to(bias.dtype)
    return (dx * rstd).to(dtype), dweight, dbias


def _per_row(statistic: Tensor, x: Tensor) -> Tensor:
    return statistic.view(*x.shape[:-1], 1)


def _away_from_zero(weight: Tensor, eps: float) -> Tensor:
    return torch.where(weight < 0, weight.clamp(max=-eps), weight.clamp(min=eps))


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    (x, weight, bias, eps, centered, _, from_output), (y, mean, rstd) = inputs, output
    ctx.save_for_backward(y if from_output else x, mean, rstd, weight, bias)
    ctx.options = (eps, centered, x.dtype, from_output)


def norm_gradients(ctx: Any, dy: Tensor | None, dmean: Any, drstd: Any) -> Any:
    saved = ctx.saved_tensors
    dy = torch.zeros_like(saved[0]) if dy is None else dy
    frozen = not any(ctx.needs_input_grad[1:3])
    dx, dweight, dbias = norm_backward(dy, *saved, *ctx.options, frozen)
    if dmean is not None or drstd is not None:
        dx = dx + through_statistics(dmean, drstd, saved, ctx.options).to(dx.dtype)
    return dx, dweight, dbias


def through_statistics(dmean: Any, drstd: Any, saved: Sequence[Any], options: Any) -> Tensor:
    """dx by way of the mean and rstd, which only a double backward asks for."""
    (h, mean, rstd, weight, bias), (eps, _, _, from_output) = saved, options
    rows, width = (*h.shape[:-1], 1), h.shape[-1]
    h, rstd = h.to(rstd.dtype), rstd.view(rows)
    if not from_output:
        h = (h if mean is None else h - mean.view(rows)) * rstd
    elif weight is not None:
        h = (h if bias is None else h - bias) / weight.where(weight.abs() > eps, eps)
    dx = torch.zeros_like(h) if drstd is None else -drstd.view(rows) * rstd * rstd * h
    return (dx if dmean is None else dx + dmean.view(rows)) / width


norm.differentiate(_save, norm_gradients)


# The checks call the op, since the layers leave small tensors to torch.
KINDS, CHECKED_EPS = ("layer", "rms"), 1e-2


def by_formula(kind: str, x: Tensor, weight: Any = 1, bias: Any = 0) -> Tensor:
    x = x if kind == "rms" else x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + CHECKED_EPS).sqrt() * weight + bias


def _compare_norm(
    trial: Trial, kind: str, inputs: Sequence[Tensor], efficient: bool = False, **slacks: float
) -> Tensor:
    """`inputs` is x, and then the weight and the bias as far as they are wanted."""

    def layer(x: Tensor, weight: Any = None, bias: Any = None) -> Tensor:
        dtype = result_dtype(x, weight)
        return norm(x, weight, bias, CHECKED_EPS, kind == "layer", dtype, efficient)[0]

    oracle = partial(by_formula, kind)
    return trial.compare(layer, oracle, inputs[: 2 if kind == "rms" else 3], (), **slacks)


def norm_inputs(
    trial: Trial, rows: int, width: int, dtype: torch.dtype, parameters: torch.dtype
) -> list[Tensor]:
    """The weights have both signs, and stay clear of zero for `memory_efficient`'s sake."""
    weight = trial.random(torch.float32, width, std=0.3)
    weight = (weight + weight.sign()).to(parameters)
    return [trial.random(dtype, rows, width, mean=0.5), weight, trial.random(parameters, width)]


@check(KINDS, FLOATS)
def _check_norm(trial: Trial, kind: str, dtype: torch.dtype) -> None:
    for rows, width in trial.SIZES[:1] + trial.SIZES[2:]:  # one column has no spread to normalize
        trial.restart()
        _compare_norm(trial, kind, norm_inputs(trial, rows, width, dtype, dtype))


@check(KINDS, FLOATS, FLOATS)
def _check_norm_of_mixed_dtypes(
    trial: Trial, kind: str, dtype: torch.dtype, parameters: torch.dtype
) -> None:
    for rows, width in trial.FEW_SIZES:
        trial.restart("offset" if dtype is parameters else "aligned")
        y = _compare_norm(trial, kind, norm_inputs(trial, rows, width, dtype, parameters))
        wanted = dtype if parameters is torch.float32 else parameters
        trial.require(y.dtype is wanted, f"the result is {y.dtype}, not {wanted}")


@check(KINDS, [False, True])
def _check_norm_with_fewer_parameters(trial: Trial, kind: str, efficient: bool) -> None:
    for (rows, width), count in zip(((3, 1), *trial.FEW_SIZES), (1, 2, 1, 2)):
        trial.restart()
        x, *parameters = norm_inputs(trial, rows, width, torch.float32, torch.float32)
        _compare_norm(trial, kind, [x / 16, *parameters][:count], efficient)


@check(KINDS, FLOATS, FLOATS[:2])
def _check_norm_from_its_output(
    trial: Trial, kind: str, dtype: torch.dtype, parameters: torch.dtype
) -> None:
    for rows, width in trial.FEW_SIZES[:2]:
        trial.restart()
        slack = trial.rounding(dtype, parameters)
        inputs = norm_inputs(trial, rows, width, dtype, parameters)
        _compare_norm(trial, kind, inputs, True, gradient_slack=slack)


@check()
def _check_norm_of_a_large_mean(trial: Trial) -> None:
    """mean(x^2) - mean(x)^2 would lose the whole variance. The slack is a few ulps of the mean."""
    for rows, width in (*trial.FEW_SIZES, (2, 65536)):
        trial.restart()
        x, *parameters = norm_inputs(trial, rows, width, torch.float32, torch.float32)
        _compare_norm(trial, "layer", [x / 4 + 3000, *parameters], slack=2e-3)


@check(KINDS)
def _check_norm_of_large_halves(trial: Trial, kind: str) -> None:
    """The squares are far beyond fp16."""
    x, *parameters = norm_inputs(trial, 3, 200, torch.float16, torch.float16)
    _compare_norm(trial, kind, [x * 8000, *parameters])


@check(KINDS, FLOATS[:2])
def _check_norm_with_frozen_parameters(trial: Trial, kind: str, dtype: torch.dtype) -> None:
    def layer(x: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        return norm(x, weight, bias, CHECKED_EPS, kind == "layer", dtype, False)[0]

    for rows, width in (*trial.FEW_SIZES, (2, 8195)):
        x, *parameters = norm_inputs(trial, rows, width, dtype, dtype)
        trial.compare(layer, partial(by_formula, kind), [x], parameters[: 1 + (kind == "layer")])


@check(FLOATS)
def _check_norm_with_an_offset(trial: Trial, dtype: torch.dtype) -> None:
    """In 16 bits, 1 + weight would lose most of so small a weight."""
    inputs = [trial.random(dtype, 37, 40), trial.random(dtype, 40, std=0.01)]
    y = trial.compare(
        lambda x, weight: fused_rms_norm_affine(x, weight, 40, CHECKED_EPS, offset=1.0),
        lambda x, weight: by_formula("rms", x, 1 + weight),
        inputs,
    )
    trial.require(y.dtype is dtype, f"the result is {y.dtype}")


@check(KINDS, [math.inf, math.nan], needs_inf=True)
def _check_norm_passes_an_overflow_on(trial: Trial, kind: str, value: float) -> None:
    options = (None, None, 1e-5, kind == "layer", torch.float16, False)
    trial.require_overflow_to_show(lambda x: norm(x, *options)[0], value)
