"""`fused_layer_norm_cuda`: the two passes of the norms, for callers with their own autograd."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..layers import _norm

__all__ = [
    "backward",
    "backward_affine",
    "forward",
    "forward_affine",
    "forward_affine_mixed_dtypes",
    "rms_backward",
    "rms_backward_affine",
    "rms_forward",
    "rms_forward_affine",
    "rms_forward_affine_mixed_dtypes",
]

_Shape = Sequence[int]


def forward(x: Tensor, shape: _Shape, eps: float) -> list[Tensor]:
    return _forward(x, shape, None, None, eps, x.dtype, centered=True)


def forward_affine(
    x: Tensor, shape: _Shape, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    return _forward(x, shape, weight, bias, eps, x.dtype, centered=True)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: _Shape, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    return _forward(x, shape, weight, bias, eps, weight.dtype, centered=True)


def rms_forward(x: Tensor, shape: _Shape, eps: float) -> list[Tensor]:
    return _forward(x, shape, None, None, eps, x.dtype, centered=False)


def rms_forward_affine(x: Tensor, shape: _Shape, weight: Tensor, eps: float) -> list[Tensor]:
    return _forward(x, shape, weight, None, eps, x.dtype, centered=False)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: _Shape, weight: Tensor, eps: float
) -> list[Tensor]:
    return _forward(x, shape, weight, None, eps, weight.dtype, centered=False)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: _Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(dy, mean, invvar, saved, shape, None, None, eps, True, memory_efficient)[0]


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: _Shape,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _backward(dy, mean, invvar, saved, shape, weight, bias, eps, True, memory_efficient)


def rms_backward(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: _Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(dy, None, invvar, saved, shape, None, None, eps, False, memory_efficient)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    saved: Tensor,
    shape: _Shape,
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _backward(dy, None, invvar, saved, shape, weight, None, eps, False, memory_efficient)


@torch.no_grad()
def _forward(
    x: Tensor,
    shape: _Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    centered: bool,
) -> list[Tensor]:
    _norm.check_norm(x, weight, bias, tuple(shape))
    y, mean, invvar = _norm.norm(*_as_rows(shape, x, weight, bias), eps, centered, dtype, False)
    return [y.view(x.shape), mean, invvar] if centered else [y.view(x.shape), invvar]


@torch.no_grad()
def _backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    saved: Tensor,
    shape: _Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    from_output: bool,
) -> list[Tensor]:
    _norm.check_norm(saved, weight, bias, tuple(shape))
    if centered and mean is None and not from_output:
        raise ValueError("mean may be None only with memory_efficient=True")
    rows = saved.shape[: -len(shape)].numel()
    if dy.shape != saved.shape or any(x is not None and x.numel() != rows for x in (mean, invvar)):
        raise RuntimeError(
            f"dy must have the input's shape, {tuple(saved.shape)}, and mean and invvar one "
            "element for each of its rows. Pass what the forward function returned."
        )
    flat_dy, flat_saved, *parameters = _as_rows(shape, dy, saved, weight, bias)
    options = (eps, centered, saved.dtype, from_output, False)
    grads = _norm.norm_backward(flat_dy, flat_saved, mean, invvar, *parameters, *options)
    return [grad.view(x.shape) for grad, x in zip(grads, (saved, weight, bias)) if x is not None]


def _as_rows(shape: _Shape, *tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.flatten(-len(shape)) for x in tensors]
