"""The kernels of a synchronized batch norm, which torch has for accelerators only."""

import torch

from .kernels import _KERNELS, _LIMITS, _is_950, _registers, _require


@_registers(_LIMITS, "batch_norm_stats")
def _statistics_limits(device, x, eps):
    _require(x.dtype is not torch.bfloat16 or _is_950(), "aclnnBatchNormStats has no bf16")
    _require(2 <= x.dim() <= 8, "2 to 8 dims")


@_registers(_LIMITS, "batch_norm_backward_reduce")
def _sums_limits(device, dy, x, *rest):
    _require(dy.dtype is x.dtype, "dy of x's dtype")


@_registers(_LIMITS, "batch_norm_backward_elemt")
def _input_grad_limits(device, *arguments):
    _require(arguments[-1].dtype in (torch.float32, torch.float16, torch.int32), "no int64 counts")


@_registers(_KERNELS, "batch_norm_stats")
def _statistics(device, x, eps):
    variance, mean = torch.var_mean(_channels_last(x), 0, correction=0)
    return mean, 1 / (variance + eps).sqrt()


@_registers(_KERNELS, "batch_norm_elemt")
def _normalize(device, x, weight, bias, mean, invstd, eps):
    return _shaped_like(x, (_channels_last(x) - mean) * invstd * weight + bias)


@_registers(_KERNELS, "batch_norm_backward_reduce")
def _sums(device, dy, x, mean, invstd, *rest):
    """Unlike torch's own kernel, it takes the mean out only after it has summed the products."""
    dy = _channels_last(dy)
    return dy.sum(0), (dy * _channels_last(x)).sum(0) - mean * dy.sum(0)


@_registers(_KERNELS, "batch_norm_backward_elemt")
def _input_grad(device, dy, x, mean, invstd, weight, sum_dy, sum_product, counts):
    correction = (sum_dy + (_channels_last(x) - mean) * invstd**2 * sum_product) / counts.sum()
    return _shaped_like(x, (_channels_last(dy) - correction) * invstd * weight)


def _channels_last(x):
    return x.float().movedim(1, -1).flatten(0, -2)


def _shaped_like(x, rows):
    return rows.view(x.movedim(1, -1).shape).movedim(-1, 1)
