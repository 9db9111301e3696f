"""amp in the schedules of `torch.distributed.pipelining`.

Only the last stage has a loss, and a schedule runs the forward and backward passes in one call. So
that whole call is one `amp.scale_loss` block on every stage, and the last one scales the gradient.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import amp
from ._options import AmpOptions

__all__ = ["clip_grad_norm_", "with_amp"]

Schedule = TypeVar("Schedule")

_EPS = 1e-6  # which a clip adds to the norm that it divides by


def with_amp(
    schedule: Schedule, optimizers: Optimizer | Sequence[Optimizer], **options: Any
) -> Schedule:
    """Puts this rank's stages under amp, makes `schedule.step` scale the loss, and returns it.

    Call it on every rank. The stages keep one scale, and an overflow on any skips the step on all.
    The losses that `step` reports are not scaled.

    Args:
        schedule: a schedule with a `loss_fn`, which has not stepped yet.
        optimizers: the optimizer of this rank's stages, or a list of them.
        options: those of `amp.initialize`. `overflow_group` is the stages' group by default. With
            bfloat16 the loss is not scaled, unless an option asks for it.
    """
    _ScaledSchedule(schedule, optimizers, options)
    return schedule


def clip_grad_norm_(
    optimizer: Any,
    max_norm: float,
    norm_type: float = 2.0,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Clips the total norm of all stages' gradients, and returns what it was. It costs a sync.

    Args:
        optimizer: that of this rank's stages.
        group: the stages' process group. By default it is every rank.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0; got {max_norm}")
    own = optimizer.clip_optimizer_grad_norm_fused(torch.inf, norm_type)
    norms = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(norms, own, group)
    total = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    share = ((own + _EPS) / (total + _EPS)).item()  # this rank's part of the limit
    if share > 0:  # or else a stage has overflowed, and the step will be skipped
        optimizer.clip_optimizer_grad_norm_fused(max_norm * share, norm_type)
    return total


class _ScaledSchedule:
    def __init__(self, schedule: Any, optimizers: Any, options: dict[str, Any]) -> None:
        if getattr(schedule, "_loss_fn", None) is None:
            raise ValueError(
                "with_amp needs a pipeline schedule that was given a loss_fn, on every stage; got "
                f"a {type(schedule).__name__} without one."
            )
        if "step" in vars(schedule):
            raise ValueError("call with_amp once on a schedule.")
        stages = getattr(schedule, "_stages", None) or [schedule._stage]
        group = stages[0].group or dist.group.WORLD
        self._optimizers = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
        models = [_without_ddp(stage.submod) for stage in stages]
        AmpOptions({"overflow_group": group, **options}).initialize(models, self._optimizers)

        self._schedule, self._stages = schedule, stages
        self._step, self._loss_fn = schedule.step, schedule._loss_fn
        schedule.step = self.step

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._schedule._has_backward:  # as in `schedule.eval`
            return self._step(*args, **kwargs)
        device = torch.device(self._stages[0].device)
        casts = _Casts(device.type)
        with ExitStack() as stack:
            # The scaled form of a loss of 1 is the scale itself.
            scale = stack.enter_context(
                amp.scale_loss(torch.ones((), device=device), self._optimizers)
            )
            for stage in self._stages:
                stack.enter_context(stage.submod.register_forward_pre_hook(casts.resume))
                stack.enter_context(stage.submod.register_forward_hook(casts.pause))
            self._schedule._loss_fn = functools.partial(self._loss, scale, casts)
            stack.callback(setattr, self._schedule, "_loss_fn", self._loss_fn)
            return self._step(*args, **kwargs)

    def _loss(self, scale: Tensor, casts: _Casts, *args: Any, **kwargs: Any) -> Tensor:
        casts.resume()
        loss = self._loss_fn(*args, **kwargs).float()
        casts.pause()
        loss.register_hook(scale.mul)
        return loss


class _Casts:
    """`scale_loss` turns O1's casts off for the backward passes, but the forward ones need them."""

    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        self._were_on = torch.is_autocast_enabled(device_type)

    def resume(self, *_: Any) -> None:
        torch.set_autocast_enabled(self._device_type, self._were_on)

    def pause(self, *_: Any) -> None:
        torch.set_autocast_enabled(self._device_type, False)


def _without_ddp(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module
