"""Launches each kernel, with the arguments of the backend's op of the same name."""

from __future__ import annotations

import math
from array import array
from typing import Any, Sequence

import torch
import triton.language as tl
from apex_adapt_npu_kernels import gradients, rules
from apex_adapt_npu_kernels.logit_loss import logit_loss as logit_loss_kernel
from apex_adapt_npu_kernels.update import NARROW_TILE, WIDE_TILE
from apex_adapt_npu_kernels.update import update as update_kernel
from torch import Tensor

from apex_adapt.dispatch import ScalePolicy, Table
from apex_adapt.dispatch.formats import scales_role
from apex_adapt.dispatch.rules import Rule

from .. import _chip
from . import _tables

_SLOTS = 3


def scale(tables: Sequence[Table], factor: Tensor | None, found_inf: Tensor | None) -> None:
    for table in tables:
        roles = "x", "out" if "out" in table else "x", "addend"
        jobs = _tables.jobs(table, gradients.TILE.value)
        rows = _tables.addresses(table, roles), len(table)
        scalars = _scalar(factor, 1, table.device), _flag(found_inf, table.device)
        _run(gradients.scale, jobs.programs, jobs.words, *rows, *scalars, *_dtypes(table, roles))


def grad_stats(
    tables: Sequence[Table], order: float, factor: Tensor | None, found_inf: Tensor | None
) -> Tensor:
    device, all_jobs = tables[0].device, [_tables.jobs(x, gradients.TILE.value) for x in tables]
    counts = [jobs.programs for jobs in all_jobs]
    norms = _empty(device, sum(counts))
    scalars = float(order), _scalar(factor, 1, device), _flag(found_inf, device)
    for table, jobs, own in zip(tables, all_jobs, norms.split(counts)):
        arguments = jobs.words, _tables.addresses(table, ["x"]), *scalars, own
        _run(gradients.grad_stats, jobs.programs, *arguments, *_dtypes(table, ["x"]), kind(order))
    return norms


def clip_factor(
    parts: Tensor, order: float, max_norm: float, factor: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    norm, clipped = _empty(parts.device), _empty(parts.device)
    numbers = map(float, (order, max_norm, eps))
    arguments = len(parts), *numbers, _scalar(factor, 1, parts.device), norm, clipped, kind(order)
    _run(gradients.clip_factor, 1, parts.contiguous(), *arguments)
    return norm, clipped


def update_scale(state: Tensor, policy: ScalePolicy, found_inf: Tensor, loss: Tensor) -> Tensor:
    outcome, loss = _empty(state.device, 3), _scalar(loss, 0, state.device)
    _run(gradients.update_scale, 1, state, found_inf, loss, outcome, *map(float, policy))
    return outcome


def count_steps(tables: Sequence[Table], skip: Tensor | None) -> None:
    for table in tables:
        programs = min(len(table), _tables.cores(table.device))
        rows = _tables.addresses(table, ["x"]), len(table)
        _run(gradients.count_steps, programs, *rows, _scalar(skip, 0, table.device))


def adopt_weights(tables: Sequence[Table]) -> None:
    roles = "param", "weight"
    for table in tables:
        jobs = _tables.jobs(table, gradients.TILE.value)
        rows = _tables.addresses(table, roles), len(table)
        _run(gradients.adopt_weights, jobs.programs, jobs.words, *rows, *_dtypes(table, roles))


def update(
    rule: Rule,
    tables: Sequence[Table],
    groups: Sequence[Any],
    factor: Tensor | None,
    skip: Tensor | None,
) -> None:
    slots = [*rule.slots, *[""] * (_SLOTS - len(rule.slots))]
    roles = ["grad", "param", "weight", "remainder", "step", *slots]
    for table in tables:
        tile = NARROW_TILE if table.places else WIDE_TILE
        device, jobs = table.device, _tables.jobs(table, tile)
        rows = _tables.addresses(table, [*roles, *map(scales_role, slots)]), len(table)
        is_rounded = table.dtypes.get(slots[1]) not in (None, torch.float32)
        bounded = is_rounded and slots[1] in (rule.squares or ())
        scalars = _scalar(factor, 1, device), _scalar(skip, 0, device)
        variant = tile, rule.name, bool(table.places), bounded, *_dtypes(table, roles)
        numbers = _numbers(rule, groups, device)
        _run(update_kernel, jobs.programs, jobs.words, *rows, numbers, *scalars, *variant)


def logit_loss(
    logits: Tensor,
    labels: Tensor,
    dloss: Tensor | None,
    smoothing: float,
    padding_idx: int,
    softcap: float,
    z_loss: float,
    scale: float,
) -> Tensor:
    loss, programs = _empty(logits.device, len(logits)), _tables.cores(logits.device)
    tensors = logits, labels, loss if dloss is None else dloss, loss
    numbers = float(smoothing), padding_idx, *map(float, (softcap, z_loss, scale))
    variant = bool(softcap), bool(smoothing), dloss is not None
    sizes = *logits.shape, logits.stride(0)
    _run(logit_loss_kernel, min(len(logits), programs), *tensors, *sizes, *numbers, *variant)
    return loss


def kind(order: float) -> str:
    return {2: "2", math.inf: "inf"}.get(order, "any")


def _run(kernel: Any, programs: int, first: Tensor, *rest: Any) -> None:
    with _chip.npu().device(first.device):
        kernel[(programs,)](first, *rest)


def _numbers(rule: Rule, groups: Sequence[Any], device: torch.device) -> Tensor:
    """A learning rate that is on the device stays there."""
    rates = {i: o.lr for i, o in enumerate(groups) if isinstance(o.lr, Tensor) and not o.lr.is_cpu}
    numbers = array("f")
    for index, options in enumerate(groups):
        lr = 0.0 if index in rates else float(options.lr)
        numbers.extend(rules.numbers(rule.name, options, lr, rule.floor(options)))
    uploaded = _tables.upload(bytes(numbers), torch.float32, device)
    if rates:
        uploaded = uploaded.clone()
        for index, rate in rates.items():
            uploaded[index * rules.NUMBERS.value + rules.LR.value].copy_(rate.reshape(()))
    return uploaded


def _dtypes(table: Table, roles: Sequence[str]) -> list[Any]:
    names = (str(table.dtypes[role]).split(".")[1] if role in table else None for role in roles)
    return [name and getattr(tl, name) for name in names]


def _scalar(value: Tensor | None, default: float, device: torch.device) -> Tensor:
    if value is None or value.is_cpu:
        return _chip.constant(default if value is None else value.item(), device)
    return value if value.dtype is torch.float32 else value.float()


def _flag(found_inf: Tensor | None, device: torch.device) -> Tensor:
    return _empty(device) if found_inf is None else found_inf


def _empty(device: torch.device, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=device)
