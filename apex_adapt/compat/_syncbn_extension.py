"""`syncbn`: the local steps of a synchronized batch norm, for callers with their own autograd.

The channel is dimension 1, or the last in the `_c_last` forms. Statistics are fp32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..parallel._batchnorm_steps import Steps, steps_for

__all__ = [
    "batchnorm_backward",
    "batchnorm_backward_c_last",
    "batchnorm_forward",
    "batchnorm_forward_c_last",
    "reduce_bn",
    "reduce_bn_c_last",
    "relu_bw_c_last",
    "welford_mean_var",
    "welford_mean_var_c_last",
    "welford_parallel",
]


@torch.no_grad()
def welford_mean_var(x: Tensor) -> list[Tensor]:
    """The mean and the biased variance."""
    return list(Steps().moments(x, 0))


@torch.no_grad()
def welford_parallel(
    means: Tensor, variances: Tensor, counts: Tensor | int, eps: float
) -> list[Tensor]:
    """Joins the ranks' moments, [ranks, channels], into mean, unbiased variance and 1 / std."""
    counts = torch.as_tensor(counts).to(means).reshape(-1, 1).expand(len(means), 1)
    count = counts.sum()
    mean = (counts * means).sum(0) / count
    squares = (counts * (variances + (means - mean).square())).sum(0)
    return [mean, squares / (count - 1), (squares / count + eps).rsqrt()]


@torch.no_grad()
def batchnorm_forward(
    x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
    return _steps(x, mean).normalize(x, mean, invstd, _gain(weight, mean), shift)


@torch.no_grad()
def reduce_bn(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None
) -> list[Tensor]:
    """The sums of dy and of dy * (x - mean), and the gradients of the weight and the bias."""
    sums = _steps(x, mean).sums(dy, x, mean, invstd, _gain(weight, mean))
    if weight is None:
        return [*sums, mean.new_empty(0), mean.new_empty(0)]
    return [*sums, (sums[1] * invstd).to(weight.dtype), sums[0].to(weight.dtype).clone()]


@torch.no_grad()
def batchnorm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    """The sums are those over all ranks, and `counts` has each rank's values per channel."""
    sums = torch.stack([sum_dy, sum_dy_xmu])
    return _steps(x, mean).input_grad(dy, x, mean, invstd, _gain(weight, mean), sums, counts)


def welford_mean_var_c_last(x: Tensor) -> list[Tensor]:
    return welford_mean_var(x.movedim(-1, 1))


@torch.no_grad()
def batchnorm_forward_c_last(
    x: Tensor,
    z: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    fuse_relu: bool,
) -> Tensor:
    y = batchnorm_forward(x.movedim(-1, 1), mean, invstd, weight, bias).movedim(1, -1)
    y = y if z is None else y.add_(z)
    return y.relu_() if fuse_relu else y


@torch.no_grad()
def relu_bw_c_last(dy: Tensor, x: Tensor, z: Tensor | None, *rest: Any) -> Tensor:
    """dy before the fused ReLU. `rest` is mean, invstd, weight and bias."""
    return dy.where(batchnorm_forward_c_last(x, z, *rest, fuse_relu=False) > 0, 0)  # type: ignore[misc]


def reduce_bn_c_last(dy: Tensor, x: Tensor, *rest: Tensor) -> list[Tensor]:
    return reduce_bn(dy.movedim(-1, 1), x.movedim(-1, 1), *rest)


def batchnorm_backward_c_last(dy: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
    return batchnorm_backward(dy.movedim(-1, 1), x.movedim(-1, 1), *rest).movedim(1, -1)


def _steps(x: Tensor, mean: Tensor) -> Steps:
    if x.shape[1:2] != mean.shape:
        raise RuntimeError(
            f"the statistics have shape {tuple(mean.shape)}, but there are {x.shape[1]} channels"
        )
    return steps_for(x, eps=1)  # only the moments depend on eps


def _gain(weight: Tensor | None, mean: Tensor) -> Tensor:
    return torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
