"""`groupbn` and `cudnn_gbn`: batch norms whose statistics span a few consecutive ranks."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...combine._ranks import Group, require_group, talking
from ...parallel import SyncBatchNorm, create_syncbn_process_group
from .._autocast import cast_if_autocast_enabled


class _GroupBatchNorm(SyncBatchNorm):
    def __init__(self, num_features: int, group_size: int, **options: Any) -> None:
        if group_size < 1:
            raise ValueError(f"a group must have at least one rank, not {group_size}")
        super().__init__(num_features, **options)
        self.group_size = group_size
        if group_size > 1:
            require_group(f"a batch norm over {group_size} ranks")
            self.process_group = _shared_group(group_size, dist.group.WORLD)

    def _has_peers(self) -> bool:
        return self.group_size > 1

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() != 4:
            raise ValueError(f"expected 4 dimensions; got shape {tuple(input.shape)}")


@lru_cache(maxsize=None)
def _shared_group(size: int, world: Group) -> Group:
    """One group for all the layers of a world, as each group costs a communicator."""
    return create_syncbn_process_group(size)


class BatchNorm2d_NHWC(_GroupBatchNorm):
    """For [N, H, W, C], over `bn_group` ranks. The last three arguments tuned apex's kernels."""

    def __init__(
        self,
        num_features: int,
        fuse_relu: bool = False,
        bn_group: int = 1,
        max_cta_per_sm: int = 2,
        cta_launch_margin: int = 12,
        multi_stream: bool = False,
    ) -> None:
        super().__init__(num_features, bn_group, channel_last=True, fuse_relu=fuse_relu)
        self.bn_group = bn_group

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return super().forward(x, z)


class GroupBatchNorm2d(_GroupBatchNorm):
    """For [N, C, H, W], over `group_size` ranks. The parameters get the group's mean gradient."""

    def __init__(
        self,
        num_features: int,
        group_size: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        options = dict(momentum=momentum, affine=affine, track_running_stats=track_running_stats)
        super().__init__(num_features, group_size, eps=eps, **options)
        rank = dist.get_rank() if self._has_peers() else 0
        self.group_id, self.group_rank = divmod(rank, group_size)

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        return super().forward(*cast_if_autocast_enabled(input, z))

    def _affine_parameters(self) -> tuple[Tensor | None, Tensor | None]:
        if not self.affine:
            return None, None
        both = _MeanGradient.apply(torch.stack([self.weight, self.bias]), self.process_group)
        return both[0], both[1]


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        mean = grad / dist.get_world_size(ctx.group)
        with talking("batch norm gradients"):
            dist.all_reduce(mean, group=ctx.group)
        return mean, None
