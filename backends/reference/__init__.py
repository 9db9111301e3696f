"""The reference backend: every op in plain torch, on any device.

It is the readable definition of each op, and the fallback for whatever another backend lacks.
It decides on the host whether to skip, which costs one sync per step.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import Backend, ScalePolicy, Table
from apex_adapt.dispatch.rules import Rule

from . import _narrow, _passes, _whole
from ._batches import Batch, batches, store, values, widen
from ._layers import ReferenceLayers

__all__ = ["ReferenceBackend"]


class ReferenceBackend(ReferenceLayers, Backend):
    priority = 0
    host_scalars = True
    runs_torch_forms = True
    takes_narrow_state = True

    def __init__(self) -> None:
        self.device_type = _accelerator() or "cpu"

    def serves(self, device: torch.device) -> bool:
        return True

    def collectives(self) -> str:
        defaults = torch.distributed.Backend.default_device_backend_map
        return defaults.get(self.device_type, super().collectives())

    def synchronize(self, device: torch.device) -> None:
        getattr(torch, device.type).synchronize(device)

    @torch.no_grad()
    def scale(
        self, tables: Sequence[Table], factor: Tensor | None, found_inf: Tensor | None
    ) -> None:
        for table in tables:
            for _, batch in batches(table):
                result = _times(widen(batch["x"]), factor)
                if factor is not None and not factor.is_cpu:
                    result = [x.masked_fill_(factor == 0, 0) for x in result]
                _check(result, found_inf)
                if "addend" in table:
                    result = list(torch._foreach_add(result, batch["addend"]))
                store(batch.get("out", batch["x"]), result)

    @torch.no_grad()
    def grad_stats(
        self,
        tables: Sequence[Table],
        order: float,
        factor: Tensor | None,
        found_inf: Tensor | None,
    ) -> Tensor:
        norms = [torch.zeros((), dtype=torch.float32, device=tables[0].device)]
        for table in tables:
            for _, batch in batches(table):
                x = _times(widen(batch["x"]), factor)
                _check(x, found_inf)
                norms += torch._foreach_norm(x, order)
        return torch.stack(norms).float()

    @torch.no_grad()
    def tensor_norms(self, tables: Sequence[Table], order: float) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return torch.linalg.vector_norm(x if x.numel() else x.new_zeros(()), order).float()

        rows = (x for table in tables for x in table.tensors("x"))
        return torch.stack([norm(*widen([values(x)])) for x in rows])

    def clip_factor(
        self,
        partial_norms: Tensor,
        order: float,
        max_norm: float,
        factor: Tensor | None,
        eps: float = 1e-6,
    ) -> tuple[Tensor, Tensor]:
        norm = torch.linalg.vector_norm(partial_norms, order)
        coefficient = (max_norm / (norm + eps)).clamp(max=1)
        return norm, coefficient if factor is None else coefficient * factor

    def update_scale(
        self, state: Tensor, policy: ScalePolicy, found_inf: Tensor, loss: Tensor
    ) -> Tensor:
        scale, inv_scale, unskipped = state.tolist()
        overflowed = bool(found_inf)
        unskipped += 1
        if overflowed:
            floor = policy.min_scale if math.isfinite(loss) else policy.min_scale_for_bad_loss
            scale, unskipped = min(scale, max(scale * policy.backoff_factor, floor)), 0
            found_inf.zero_()
        elif unskipped >= policy.window:
            scale, unskipped = min(scale * policy.growth_factor, policy.max_scale), 0
        state[0], state[2] = scale, unskipped
        state[1] = 1 / state[0]
        return state.new_tensor([overflowed, inv_scale, scale])

    def count_steps(self, tables: Sequence[Table], skip: Tensor | None) -> None:
        for table in () if skip else tables:
            torch._foreach_add_(table.tensors("x"), 1)

    @torch.no_grad()
    def adopt_weights(self, tables: Sequence[Table]) -> None:
        for table in tables:
            for _, batch in batches(table):
                _adopt(batch)

    @torch.no_grad()
    def measure(
        self, rule: Rule, tables: Sequence[Table], groups: Sequence[Any], factor: Tensor | None
    ) -> None:
        for table in tables:
            if table.places:
                _narrow.measure(rule, table, groups, factor)
                continue
            torch._foreach_zero_(table.tensors("sums"))
            for (group, step), batch in batches(table, _passes.keys_of(table)):
                params = widen(batch["param"])
                if "weight" in table:
                    params = list(map(_passes.adopted, params, batch["weight"]))
                grads = _times(widen(batch["grad"]), factor)
                order, terms = rule.terms(params, grads, batch, step, groups[group])
                _passes.add_to_sums(batch["sums"], order, terms)

    @torch.no_grad()
    def update(
        self,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        apply: Any = partial(_whole.apply, rule) if rule.whole_tensor else rule.update
        for table in () if skip else tables:
            if table.places:
                _narrow.update(rule, table, groups, factor, apply)
                continue
            keys = _passes.keys_of(table)
            scales = {"scale": _passes.scales(rule, table, keys, groups)} if rule.sums else {}
            if rule.whole_tensor:
                parts = _whole.batches(table, keys)
            else:
                parts = batches(table, keys, scales, split=not rule.by_channel)
            for (group, step), batch in parts:
                if rule.whole_tensor and table.device.type != "cpu":
                    _whole.update_as_stacks(rule, batch, step, groups[group], factor)
                    continue
                if "weight" in table:
                    _adopt(batch)
                params = widen(batch["param"])
                grads = _times(widen(batch["grad"]), factor)
                apply(params, grads, batch, step, groups[group])
                for role in ("param", "weight"):
                    if role in table and rule.writes_params:
                        store(batch[role], params)


def _adopt(batch: Batch) -> None:
    for master, weight in zip(batch["param"], batch["weight"]):
        master.copy_(_passes.adopted(master, weight))


def _times(tensors: list[Tensor], factor: Tensor | None) -> list[Tensor]:
    if factor is None:
        return tensors
    return list(torch._foreach_mul(tensors, factor.item() if factor.is_cpu else factor))


def _check(tensors: Sequence[Tensor], found_inf: Tensor | None) -> None:
    if found_inf is not None:
        largest = torch.stack(torch._foreach_norm(list(tensors), math.inf))
        found_inf.masked_fill_(~largest.isfinite().all(), 1)


def _accelerator() -> str | None:
    for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return name
    return None
