"""ResNet's bottleneck block with frozen batch norms, whole or split between ranks by rows."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._arguments import check_floats


class FrozenBatchNorm2d(nn.Module):
    """A batch norm of `n` channels that never learns. Its tensors are buffers; it has no eps."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.ones(n))
        self.register_buffer("bias", torch.zeros(n))
        self.register_buffer("running_mean", torch.zeros(n))
        self.register_buffer("running_var", torch.ones(n))

    def get_scale_bias(self, nhwc: bool = False) -> tuple[Tensor, Tensor]:
        """The norm as `x * scale + bias`, shaped for [N, C, H, W], or with `nhwc` [N, H, W, C]."""
        scale = self.weight * self.running_var.rsqrt()
        shape = (1, 1, 1, -1) if nhwc else (1, -1, 1, 1)
        return scale.view(shape), (self.bias - self.running_mean * scale).view(shape)

    def forward(self, x: Tensor) -> Tensor:
        scale, bias = self.get_scale_bias()
        return torch.addcmul(bias.to(x.dtype), x, scale.to(x.dtype))


def scaled_conv2d(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, stride: Any, padding: Any
) -> Tensor:
    """conv2d(x, weight) * scale + bias in one pass, as the scale goes into the weight."""
    folded = (weight * scale.reshape(-1, 1, 1, 1)).to(weight.dtype)
    return F.conv2d(x, folded, bias.reshape(-1).to(weight.dtype), stride, padding)


class Bottleneck(nn.Module):
    """Convolutions of 1x1, 3x3 and 1x1 with frozen batch norms and ReLUs, and a shortcut.

    The stride is the first convolution's. With `explicit_nhwc` the input and the result are
    [N, H, W, C], and the weights [out, height, width, in]. `use_cudnn` only makes the block read
    the cache of `get_scale_bias_callable`. `groups`, `dilation` and `norm_func` cannot be changed.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
    ) -> None:
        super().__init__()
        if (groups, dilation, norm_func) != (1, 1, None):
            raise RuntimeError(
                f"{type(self).__name__} supports only groups=1, dilation=1 and its own norm; "
                f"got groups={groups}, dilation={dilation}, norm_func={norm_func}"
            )
        self.in_channels, self.stride = in_channels, stride
        self.use_cudnn, self.explicit_nhwc = use_cudnn, explicit_nhwc
        self.downsample: nn.Sequential | None = None
        if stride != 1 or in_channels != out_channels:
            shortcut = self._convolution(in_channels, out_channels, 1, stride)
            self.downsample = nn.Sequential(shortcut, FrozenBatchNorm2d(out_channels))
        self.conv1 = self._convolution(in_channels, bottleneck_channels, 1, stride)
        self.conv2 = self._convolution(bottleneck_channels, bottleneck_channels, 3, 1)
        self.conv3 = self._convolution(bottleneck_channels, out_channels, 1, 1)
        self.bn1 = FrozenBatchNorm2d(bottleneck_channels)
        self.bn2 = FrozenBatchNorm2d(bottleneck_channels)
        self.bn3 = FrozenBatchNorm2d(out_channels)
        self.w_scale: list[Tensor] | None = None
        self.w_bias: list[Tensor] | None = None

    @property
    def w_conv(self) -> list[Tensor]:
        """The three weights, and then the shortcut's if it has one."""
        return [conv.weight for conv, _ in self._stages()]

    def get_scale_bias_callable(self) -> Callable[[], None]:
        """Caches the norms' scales and biases, and returns a function that refreshes them."""

        def current() -> list[tuple[Tensor, Tensor]]:
            return [norm.get_scale_bias(self.explicit_nhwc) for _, norm in self._stages()]

        def refresh() -> None:
            for scale, bias, (new_scale, new_bias) in zip(scales, biases, current()):
                scale.copy_(new_scale)
                bias.copy_(new_bias)

        scales, biases = map(list, zip(*current()))
        self.w_scale, self.w_bias = scales, biases
        return refresh

    def forward(self, x: Tensor) -> Tensor:
        check_floats("x", x)
        if x.dim() != 4 or x.shape[3 if self.explicit_nhwc else 1] != self.in_channels:
            layout = "[N, H, W, {}]" if self.explicit_nhwc else "[N, {}, H, W]"
            raise ValueError(
                f"x must be {layout.format(self.in_channels)}, but has shape {tuple(x.shape)}"
            )
        x = self._channels_first(x)
        shortcut = x if self.downsample is None else self._stage(3, x)
        y = self._stage(2, self._middle(x).relu_()).add_(shortcut).relu_()
        return y.permute(0, 2, 3, 1) if self.explicit_nhwc else y

    def _middle(self, x: Tensor) -> Tensor:
        """The first two stages."""
        return self._stage(1, self._stage(0, x).relu_())

    def _stage(self, index: int, x: Tensor, padding: tuple[int, int] | None = None) -> Tensor:
        conv, norm = self._stages()[index]
        if self.use_cudnn and self.w_scale and self.w_bias:
            scale, bias = self.w_scale[index], self.w_bias[index]
        else:
            scale, bias = norm.get_scale_bias()
        weight = self._channels_first(conv.weight)
        return scaled_conv2d(x, weight, scale, bias, conv.stride, padding or conv.padding)

    def _stages(self) -> list[Any]:
        stages = [(self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)]
        return stages if self.downsample is None else [*stages, tuple(self.downsample)]

    def _channels_first(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2) if self.explicit_nhwc else x

    def _convolution(self, inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
        conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        nn.init.kaiming_uniform_(conv.weight, a=1)
        if self.explicit_nhwc:
            conv.weight = nn.Parameter(conv.weight.detach().permute(0, 2, 3, 1).contiguous())
        return conv


class SpatialBottleneck(Bottleneck):
    """A `Bottleneck` of which each rank computes a band of rows, with the first rank's on top.

    `spatial_parallel_args` is apex's tuple: (group size, rank in the group, communicator, halo
    exchanger, method, use_delay_kernel). The communicator and the last two only served apex.
    The weights' gradients cover this rank's band only, so the caller sums them over the group.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
        spatial_parallel_args: Sequence[Any] | None = None,
    ) -> None:
        channels = in_channels, bottleneck_channels, out_channels
        super().__init__(*channels, stride, groups, dilation, norm_func, use_cudnn, explicit_nhwc)
        self.spatial_parallel_args = spatial_parallel_args or (1, 0, None, None, 0, False)
        size, rank, _, exchanger, _, _ = self.spatial_parallel_args
        if size > 1 and not (
            exchanger and (exchanger.group_size, exchanger.rank_in_group) == (size, rank)
        ):
            raise ValueError(
                f"spatial_parallel_args needs a halo exchanger for rank {rank} of a group of {size}"
            )

    def _middle(self, x: Tensor) -> Tensor:
        size, rank, _, exchanger, _, _ = self.spatial_parallel_args
        if size == 1:
            return super()._middle(x)
        height = x.shape[2]
        if height == 0 or (height % self.stride and rank < size - 1):
            raise ValueError(
                f"this rank's band has {height} rows, but every band needs some, and all but the "
                f"last a multiple of the stride, {self.stride}"
            )
        padded = _WithHalos.apply(self._stage(0, x).relu_(), exchanger)
        return self._stage(1, padded, padding=(0, 1))


class _WithHalos(torch.autograd.Function):
    """Adds the neighbours' nearest rows above and below a band, and returns their gradients."""

    @staticmethod
    def forward(ctx: Any, band: Tensor, exchanger: Any) -> Tensor:
        ctx.exchanger = exchanger
        above, below = exchanger.left_right_halo_exchange(band[:, :, :1], band[:, :, -1:])
        return torch.cat([above, band, below], 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        above, below = ctx.exchanger.left_right_halo_exchange(grad[:, :, :1], grad[:, :, -1:])
        own = grad[:, :, 1:-1].clone()
        own[:, :, :1] += above
        own[:, :, -1:] += below
        return own, None
