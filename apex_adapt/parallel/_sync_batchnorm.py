"""Batch norm over the joined batches of a process group."""

from __future__ import annotations

import copy
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import _torch
from ..amp import disable_casts
from ..combine._overlap import stop_overlapping
from ..combine._ranks import Group, has_group, talking
from ._batchnorm_steps import statistics_dtype, steps_for


class SyncBatchNorm(_torch.BatchNorm):
    """In training, normalizes by the statistics of all the group's batches, of any sizes.

    In evaluation, and without a process group, it is torch's batch norm. With `channel_last` the
    channel is the input's last dimension. `forward(input, z)` adds `z` to the result, and
    `fuse_relu` applies a ReLU after that.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Group = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        x = input.movedim(-1, 1) if self.channel_last else input
        if x.shape[1] != self.num_features:
            raise ValueError(
                f"expected {self.num_features} channels in dimension "
                f"{-1 if self.channel_last else 1}; got shape {tuple(input.shape)}"
            )
        if self.training and self._has_peers():
            with disable_casts():
                y = _Normalize.apply(x, *self._affine_parameters(), self)
        else:
            y = super().forward(x)
        y = y.movedim(1, -1) if self.channel_last else y
        if z is None:
            return y.relu() if self.fuse_relu else y
        return (y + z).relu_() if self.fuse_relu else y + z

    def __deepcopy__(self, memo: dict[int, Any]) -> SyncBatchNorm:
        memo[id(self.process_group)] = self.process_group  # a group cannot be copied
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        return twin

    def _has_peers(self) -> bool:
        return has_group() and dist.get_world_size(self.process_group) > 1

    def _affine_parameters(self) -> tuple[Tensor | None, Tensor | None]:
        """The weight and the bias of a synchronized pass."""
        return self.weight, self.bias

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2 dimensions; got shape {tuple(input.shape)}")

    def _specify_process_group(self, process_group: Group) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        if not self.track_running_stats or self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        batches = self.num_batches_tracked.add_(1)
        rate = 1 / batches.to(mean.dtype) if self.momentum is None else self.momentum
        weight = (count > 1).to(mean.dtype) * rate  # fewer values have no unbiased variance
        unbiased = variance * (count / (count - 1).clamp(min=1))
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.data.copy_(running.to(value.dtype).lerp(value, weight))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, module: SyncBatchNorm
    ) -> Tensor:
        steps, group = steps_for(x, module.eps), module.process_group
        local = x.new_zeros((3, x.shape[1]), dtype=statistics_dtype(x))
        if x.numel():
            local[0], local[1] = steps.moments(x, module.eps)
            local[2].fill_(x.numel() // x.shape[1])
        everyone = local.new_empty((dist.get_world_size(group), *local.shape))
        with talking("batch statistics"):
            dist.all_gather(list(everyone), local, group)

        means, variances, counts = everyone[:, 0], everyone[:, 1], everyone[:, 2, 0]
        count = counts.sum()
        shares = (counts / count.clamp(min=1)).unsqueeze(1)
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        module._track(mean, variance, count)

        invstd = (variance + module.eps).rsqrt()
        gain = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        shift = torch.zeros_like(mean) if bias is None else bias.to(mean.dtype)
        ctx.save_for_backward(x, mean, invstd, gain, counts)
        ctx.steps, ctx.group = steps, group
        if any(ctx.needs_input_grad):
            stop_overlapping()
        return steps.normalize(x, mean, invstd, gain, shift)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, invstd, gain, counts = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        sum_dy, sum_product = ctx.steps.sums(dy, x, mean, invstd, gain)
        dx = None
        if wants_x:
            stop_overlapping()  # for any buckets that were laid out since the forward pass
            sums = torch.stack([sum_dy, sum_product])
            with talking("batch norm gradients"):
                dist.all_reduce(sums, group=ctx.group)
            dx = ctx.steps.input_grad(dy, x, mean, invstd, gain, sums, counts)
        # The parameters' gradients are this rank's alone, to be averaged like any other.
        dweight = sum_product * invstd if wants_weight else None
        return dx, dweight, sum_dy if wants_bias else None, None


def convert_syncbn_model(
    module: nn.Module, process_group: Group = None, channel_last: bool = False
) -> nn.Module:
    """Replaces every batch norm in `module` by a `SyncBatchNorm`, and returns the result.

    The new layers hold the same parameters and buffers, so an existing optimizer stays valid.
    """
    norms = {id(x): x for x in module.modules() if isinstance(x, _torch.BatchNorm)}
    for norm in norms.values():
        _require_convertible(norm)
    synced = {key: _converted(norm, process_group, channel_last) for key, norm in norms.items()}
    for parent in list(module.modules()):
        for name, child in parent._modules.items():
            parent._modules[name] = synced.get(id(child), child)
    return synced.get(id(module), module)


def _require_convertible(norm: _torch.BatchNorm) -> None:
    name = type(norm).__name__
    if isinstance(norm, nn.modules.lazy.LazyModuleMixin):
        raise ValueError(f"{name} has no size yet. Run one forward pass before converting.")
    if type(norm).forward not in _PLAIN_FORWARDS:
        raise ValueError(
            f"{name} has a forward of its own, which converting would drop. Use a converter that "
            "knows the class, or build it on SyncBatchNorm."
        )


_PLAIN_FORWARDS = (_torch.BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward)


def _converted(norm: Any, group: Group, channel_last: bool) -> SyncBatchNorm:
    """A norm with methods bound to it, as amp sets them, has to stay the same object."""
    synced = _synced(norm, group, channel_last)
    if not any(isinstance(value, MethodType) for value in vars(norm).values()):
        return synced
    norm.__class__ = SyncBatchNorm
    norm.process_group, norm.channel_last, norm.fuse_relu = group, channel_last, synced.fuse_relu
    return norm


def _synced(norm: _torch.BatchNorm, group: Group, channel_last: bool) -> SyncBatchNorm:
    fuse_relu = getattr(norm, "fuse_relu", False)
    synced = SyncBatchNorm(norm.num_features)
    # Its whole state moves over: options, tensors, mode and hooks.
    vars(synced).update({k: copy.copy(v) if k[0] == "_" else v for k, v in vars(norm).items()})
    synced.process_group, synced.channel_last, synced.fuse_relu = group, channel_last, fuse_relu
    return synced
