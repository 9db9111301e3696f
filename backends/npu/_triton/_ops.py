"""The ops that have Triton kernels. Each returns what it could not do, for torch's ops to do."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
from apex_adapt_npu_kernels.rules import OWN_NUMBERS
from torch import Tensor

from apex_adapt.dispatch import Table
from apex_adapt.dispatch.rules import Rule

from . import _launch, _tables, _trials, passes


class TritonOps:
    rules = frozenset(OWN_NUMBERS)

    update_scale = staticmethod(_launch.update_scale)
    count_steps = staticmethod(_launch.count_steps)

    def scale(
        self, tables: Sequence[Table], factor: Tensor | None, found_inf: Tensor | None
    ) -> list[Table]:
        taken, left = _sort("scale", tables, _trials.scale)
        _launch.scale(taken, factor, found_inf)
        return left

    def grad_stats(
        self, tables: Sequence[Table], order: float, factor: Tensor | None, found_inf: Tensor | None
    ) -> tuple[list[Tensor], list[Table]]:
        trial = partial(_trials.grad_stats, order=order)
        taken, left = _sort("grad_stats", tables, trial, _launch.kind(order))
        return [_launch.grad_stats(taken, order, factor, found_inf)] if taken else [], left

    def clip_factor(
        self, parts: Tensor, order: float, max_norm: float, factor: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor] | None:
        trial = partial(_trials.clip_factor, parts.device, order)
        if parts.dtype is torch.float32 and passes("clip_factor", _launch.kind(order), trial):
            return _launch.clip_factor(parts, order, max_norm, factor, eps)
        return None

    def adopt_weights(self, tables: Sequence[Table]) -> list[Table]:
        taken, left = _sort("adopt_weights", tables, _trials.adopt_weights)
        _launch.adopt_weights(taken)
        return left

    def update(
        self,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
    ) -> list[Table]:
        if rule.op not in self.rules:
            return list(tables)
        taken, left = _sort(rule.op, tables, partial(_trials.update, rule=rule, groups=groups))
        _launch.update(rule, taken, groups, factor, skip)
        return left

    def logit_loss(
        self, logits: Tensor, labels: Tensor, dloss: Tensor | None, *formula: Any
    ) -> Tensor | None:
        smoothing, _, softcap, *_ = formula
        variant = logits.dtype, bool(smoothing), bool(softcap), dloss is not None
        if passes("logit_loss", variant, partial(_trials.logit_loss, logits.device, *variant)):
            return _launch.logit_loss(logits, labels, dloss, *formula)
        return None


def _sort(
    name: str, tables: Sequence[Table], trial: Callable[[Table], None], *options: str
) -> tuple[list[Table], list[Table]]:
    """The tables that the kernel takes, and the rest."""
    taken: list[Table] = []
    left: list[Table] = []
    for table in tables:
        variant = *table.dtypes.items(), bool(table.places), *options
        fits = _tables.is_plain(table) and passes(name, variant, partial(trial, table))
        (taken if fits else left).append(table)
    return taken, left
