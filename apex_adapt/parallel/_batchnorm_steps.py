"""The local steps of a batch norm whose statistics come from elsewhere. The channel is dim 1.

Statistics are fp32 or wider, one value per channel.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from .. import _torch
from ..dispatch._runtime import runtime


class Steps:
    """From ops that every device has."""

    def moments(self, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance."""
        wide = x.to(statistics_dtype(x))
        variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
        return mean, variance

    def normalize(
        self, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        centred = x - _per_channel(mean, x)
        return (
            centred.mul_(_per_channel(invstd * weight, x)).add_(_per_channel(bias, x)).to(x.dtype)
        )

    def sums(
        self, dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Those of dy, and of dy * (x - mean)."""
        dims = [0, *range(2, x.dim())]
        return dy.sum(dims, dtype=mean.dtype), (x - _per_channel(mean, x)).mul_(dy).sum(dims)

    def input_grad(
        self,
        dy: Tensor,
        x: Tensor,
        mean: Tensor,
        invstd: Tensor,
        weight: Tensor,
        sums: Tensor,
        counts: Tensor,
    ) -> Tensor:
        """`sums` are the group's, stacked, and `counts` has each rank's values per channel."""
        mean_dy, mean_product = sums / counts.sum()
        slope = _per_channel(-mean_product * invstd * invstd, x)
        grad = (x - _per_channel(mean, x)).mul_(slope).add_(dy).sub_(_per_channel(mean_dy, x))
        return grad.mul_(_per_channel(invstd * weight, x)).to(x.dtype)


class FusedSteps(Steps):
    """One kernel each, which torch has for accelerators only."""

    def moments(self, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        mean, invstd = torch.batch_norm_stats(x, eps)
        return mean, (invstd.pow(-2) - eps).clamp_(min=0)

    def normalize(
        self, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, 0.0)

    def sums(
        self, dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        return torch.batch_norm_backward_reduce(dy, x, mean, invstd, weight, True, False, False)[:2]

    def input_grad(
        self,
        dy: Tensor,
        x: Tensor,
        mean: Tensor,
        invstd: Tensor,
        weight: Tensor,
        sums: Tensor,
        counts: Tensor,
    ) -> Tensor:
        return torch.batch_norm_backward_elemt(
            dy, x, mean, invstd, weight, sums[0], sums[1], counts.int()
        )


def steps_for(x: Tensor, eps: float) -> Steps:
    # Those kernels take no empty batch, and without `eps` they hide a variance of zero.
    suits_kernels = x.numel() and eps > 0 and _has_kernels(x.device.type)
    if suits_kernels and runtime().on(x.device).backend.fuses_batch_norm(x.dtype):
        return FusedSteps()
    return Steps()


def statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


@lru_cache(maxsize=None)
def _has_kernels(device_type: str) -> bool:
    key = _torch.dispatch_key_for_device(device_type)
    return _torch.has_kernel_for_dispatch_key("aten::batch_norm_stats", key)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))
