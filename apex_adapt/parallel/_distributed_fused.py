"""The sharded optimizers of `apex.contrib`, with their arguments."""

from __future__ import annotations

import inspect
import math
import warnings
from typing import Any, Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from ..combine._ranks import Group, require_group
from ..optimizers import FusedAdam, FusedLAMB, FusedOptimizer, Storage, clip_grad_norm_
from ..optimizers._engine import steps_on_engine
from ..reduce._shards import Route, Sharding
from ._layout import LaidOut, check_dtypes
from ._sharded import ShardedOptimizer


class DistributedFusedAdam(LaidOut, FusedAdam):
    """`FusedAdam`, with gradients, moments and master weights sharded over the ranks.

    It broadcasts the parameters, and averages their gradients during backward, so the model is not
    wrapped in DistributedDataParallel. docs/parallel.md describes the arguments.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        process_group: Group = None,
        distributed_process_group: Group = None,
        redundant_process_group: Group = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
        *,
        storage: str | Storage = "fp32",
    ) -> None:
        idle = "overlap_param_sync store_param_remainders nccl_ub"
        _check_unused(DistributedFusedAdam, locals(), refused="", idle=idle)
        check_dtypes(
            dtype=dtype, grad_sync_dtype=grad_sync_dtype, param_sync_dtype=param_sync_dtype
        )
        if with_scaled_states and (dtype is torch.float32 or not store_params):
            raise ValueError("with_scaled_states needs a 16-bit dtype, and store_params")
        rule = lr, bias_correction, betas, eps, adam_w_mode, weight_decay, amsgrad
        masters = store_params or store_param_remainders
        if dtype is not torch.float32:
            if storage != "fp32":
                raise ValueError(f"dtype={dtype} and storage={storage!r} clash. Give only one.")
            storage = Storage(master_bits=32 if masters else 16, moment_bits=16)
            grad_sync_dtype, param_sync_dtype = grad_sync_dtype or dtype, param_sync_dtype or dtype
        super().__init__(params, *rule, capturable=capturable, storage=storage)
        if self.storage is None:
            self.master_weights = masters
        elif not masters and self.storage.master_bits > 16:
            raise ValueError(f"{self.storage} keeps masters, so leave store_params on")
        for param in self.parameters():
            _check_placement(param, device)
        groups = _groups(self, process_group, distributed_process_group, redundant_process_group)
        buffers = _buffers(bucket_cap_mb, pipeline_size)
        route = Route(grad_sync_dtype, param_sync_dtype)
        self._shard(Sharding(*groups, average_grad_sync, overlap_grad_sync, route, *buffers))
        self.contiguous_grad_buffer = contiguous_grad_buffer
        if contiguous_param_buffer:
            self.init_param_buffer()


class DistributedFusedLAMB(ShardedOptimizer, FusedLAMB):
    """`FusedLAMB`, sharded as `DistributedFusedAdam` is. Note that the defaults differ."""

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        adam_w_mode: bool = True,
        use_nvlamb: bool = False,
        step_supports_amp_scaling: bool = True,
        overlap_reductions: bool = True,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_chunks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        fused_norm: bool = False,
        e5m2_allgather: bool = False,
        verbose: bool = False,
        clip_after_ar: bool = True,
        full_ar: bool = False,
        set_param_views_to_flat_buffer: bool = False,
        skip_allgather: bool = False,
        fuse_scale: bool = False,
        param_order: Any = None,
        nccl_allgather_channels: int = 0,
        *,
        process_group: Group = None,
        bucket_cap_mb: float = 100.0,
        storage: str | Storage = "fp32",
    ) -> None:
        _check_unused(
            DistributedFusedLAMB,
            locals(),
            refused="step_supports_amp_scaling skip_allgather",
            idle="dwu_group_size dwu_num_blocks dwu_num_chunks dwu_num_rs_pg dwu_num_ar_pg "
            "dwu_num_ag_pg fused_norm verbose full_ar set_param_views_to_flat_buffer fuse_scale "
            "param_order nccl_allgather_channels",
        )
        super().__init__(
            params,
            *(lr, bias_correction, betas, eps, weight_decay),
            adam_w_mode=adam_w_mode,
            grad_averaging=grad_averaging,
            max_grad_norm=max_grad_norm,
            use_nvlamb=use_nvlamb,
            storage=storage,
        )
        self.master_weights = self.storage is None
        self.global_scale: Tensor | None = None
        groups, buffers = _groups(self, process_group, None, None), _buffers(bucket_cap_mb, 2)
        route = Route(weight_dtype=torch.float8_e5m2 if e5m2_allgather else None)
        self._shard(Sharding(*groups, True, overlap_reductions, route, *buffers))
        self._clips_first = not clip_after_ar and max_grad_norm > 0
        self.set_is_accumulation_step(False)

    @property
    def L2_grad_norm(self) -> Tensor:
        return self.grad_norm()

    def set_global_scale(self, global_scale: Tensor | float) -> None:
        """Without a `grad_scaler`, each step divides the gradients by this and checks them."""
        self.global_scale = torch.as_tensor(global_scale)

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        """While true, backward passes act as under `no_sync`."""
        self._exchange.syncs = not (is_accumulation_step or self._clips_first)

    def set_last_step(self, last_step: bool) -> None:
        """apex must be told not to send early on the last step. Here that is always safe."""

    def complete_reductions(self) -> None:
        if not self._clips_first:  # That clip waits for the step, which knows the loss scale.
            self.grad_sync()

    def grad_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        self.grad_sync()
        return super().grad_norm(*args, **kwargs)

    def grad_sync(self) -> None:
        self._clip_own_grads(1 if self.global_scale is None else self.global_scale)
        super().grad_sync()

    def _lazy_init_stage1(self) -> None:
        """apex's loops call this before the first backward. The constructor has done it all."""

    def _lazy_init_stage2(self) -> None:
        """And this after it."""

    def _unscale_and_check(self, inv_scale: Tensor) -> Tensor:
        self._clip_own_grads(1 / inv_scale)
        return super()._unscale_and_check(inv_scale)

    def _unscale_for_step(self, grad_scaler: Any) -> None:
        if grad_scaler is None and self.global_scale is not None and "found_inf" not in vars(self):
            self.unscale_grads(inv_scale=1 / self.global_scale)
        super()._unscale_for_step(grad_scaler)
        self._clip_own_grads(1)

    def _clip_own_grads(self, scale: Tensor | float) -> None:
        """Without `clip_after_ar`, each rank clips what it is about to send."""
        if self._clips_first and self._exchange.has_unsent:
            clip_grad_norm_(self.parameters(), self.defaults["max_grad_norm"] * float(scale))


def sharded(optimizer_class: type[FusedOptimizer]) -> type[ShardedOptimizer]:
    """A subclass of a fused optimizer that is sharded over the ranks, as `DistributedFusedAdam` is.

    It takes the arguments of `optimizer_class`, and the keywords `process_group` and
    `bucket_cap_mb`. Each 16-bit parameter gets an fp32 master.
    """
    if not (isinstance(optimizer_class, type) and steps_on_engine(optimizer_class)):
        raise TypeError(
            "sharded() takes a subclass of optimizers.FusedOptimizer that leaves `step` to the "
            f"engine; got {optimizer_class!r}"
        )

    class Sharded(ShardedOptimizer, optimizer_class):  # type: ignore[misc,valid-type]
        def __init__(
            self, *args: Any, process_group: Group = None, bucket_cap_mb: float = 100.0, **kw: Any
        ) -> None:
            super().__init__(*args, **kw)
            self.master_weights = True
            groups, buffers = _groups(self, process_group, None, None), _buffers(bucket_cap_mb, 2)
            self._shard(Sharding(*groups, True, True, Route(), *buffers))

        def check_group(self, group: dict[str, Any]) -> None:
            super().check_group(group)
            if self._records or not self.rule_for(group).can_be_cut:
                raise ValueError(
                    f"{optimizer_class.__name__} needs each tensor whole, so its state cannot be "
                    "sharded. Use it as it is, with DistributedDataParallel."
                )

    Sharded.__name__ = Sharded.__qualname__ = f"Sharded{optimizer_class.__name__}"
    return Sharded


def _check_unused(
    constructor: Callable[..., Any], given: Mapping[str, Any], refused: str, idle: str
) -> None:
    """`refused` names arguments that would change the results, and `idle` those that tune apex."""
    parameters = inspect.signature(constructor).parameters

    def changed(names: str) -> str:
        pairs = ((name, given[name]) for name in names.split())
        return ", ".join(f"{k}={value}" for k, value in pairs if value != parameters[k].default)

    if changed(refused):
        raise ValueError(f"{constructor.__name__} does not support {changed(refused)}")
    if changed(idle):
        warnings.warn(
            f"{changed(idle)}: this tunes apex's own buffers and transport, and has no effect here",
            stacklevel=3,
        )


def _check_placement(param: Tensor, device: Any) -> None:
    if device is not None and torch.device(device).type != param.device.type:
        raise ValueError(
            f"device is {device}, but a parameter is on {param.device}, and its state stays with "
            "it. Move the model first, and leave device out."
        )


def _groups(
    optimizer: object, everyone: Group, shards: Group, copies: Group
) -> tuple[Group, Group, Group]:
    require_group(type(optimizer).__name__)
    shards = everyone if shards is None else shards
    sizes = [dist.get_world_size(group) for group in (everyone, shards)]
    sizes.append(1 if copies is None else dist.get_world_size(copies))
    if sizes[0] != sizes[1] * sizes[2]:
        raise ValueError(
            "process_group has {} ranks, which is not distributed_process_group's {} times "
            "redundant_process_group's {}".format(*sizes)
        )
    return everyone, shards, copies if sizes[2] > 1 else None


def _buffers(megabytes: float, count: int) -> tuple[float, int]:
    if not (0 < megabytes < math.inf and isinstance(count, int) and count > 0):
        raise ValueError(
            f"bucket_cap_mb and pipeline_size must be positive; got {megabytes} and {count}"
        )
    return megabytes * 2**20, count
