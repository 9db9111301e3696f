"""`conv_bias_relu`: a 2-D convolution and what follows it, with no extra copy of the result.

`bias` and `scale` are [1, channels, 1, 1], and `padding` comes before `stride`.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from ...layers._bottleneck import scaled_conv2d

__all__ = ["ConvBias", "ConvBiasMaskReLU", "ConvBiasReLU", "ConvFrozenScaleBiasReLU"]


def ConvBias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    return F.conv2d(x, weight, _per_channel("bias", bias, weight), stride, padding)


def ConvBiasReLU(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    return ConvBias(x, weight, bias, padding, stride).relu_()


def ConvBiasMaskReLU(
    x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int
) -> Tensor:
    return ConvBias(x, weight, bias, padding, stride).mul_(mask).relu_()


def ConvFrozenScaleBiasReLU(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int
) -> Tensor:
    scale, bias = _per_channel("scale", scale, weight), _per_channel("bias", bias, weight)
    return scaled_conv2d(x, weight, scale.detach(), bias.detach(), stride, padding).relu_()


def _per_channel(name: str, values: Tensor, weight: Tensor) -> Tensor:
    if values.numel() != len(weight):
        raise ValueError(
            f"{name} must be [1, {len(weight)}, 1, 1], one value for each output channel, but has "
            f"shape {tuple(values.shape)}"
        )
    return values.reshape(-1).to(weight.dtype)
