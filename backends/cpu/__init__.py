"""The CPU backend: threaded SIMD kernels, picked for the processor at run time."""

from __future__ import annotations

import os
import platform
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import Backend, ScalePolicy, Table
from apex_adapt.dispatch.rules import RULES, Rule

from .. import _native
from ._layers import CpuLayers

__all__ = ["CpuBackend"]

_ISA_VARIABLE = "APEX_ADAPT_CPU_ISA"


class CpuBackend(CpuLayers, Backend):
    rules = tuple(RULES)
    takes_narrow_state = True

    def __init__(self) -> None:
        self._kernels, self._unavailable = _native.load_kernels(__name__, "APEX_CPP_EXT")
        self.instruction_sets = self._kernels.instruction_sets() if self._kernels else ["none"]
        self.instruction_set = os.environ.get(_ISA_VARIABLE) or self.instruction_sets[0]
        if self._kernels and self.instruction_set not in self.instruction_sets:
            self._unavailable = (
                f"{_ISA_VARIABLE} is {self.instruction_set!r}, but this processor runs "
                f"{', '.join(self.instruction_sets)}. Choose one of those, or unset it."
            )

    def hardware(self) -> Mapping[str, object]:
        return {"machine": platform.machine(), "isa": self.instruction_set}

    def unavailable(self) -> str | None:
        return self._unavailable

    def objection(self, op: str, table: Table) -> str | None:
        return _native.objection(op, table)

    def scale(
        self, tables: Sequence[Table], factor: Tensor | None, found_inf: Tensor | None
    ) -> None:
        _flag(found_inf, all(self._write("scale", tables, _value(factor))))

    def grad_stats(
        self,
        tables: Sequence[Table],
        order: float,
        factor: Tensor | None,
        found_inf: Tensor | None,
    ) -> Tensor:
        norms, finite = zip(*self._run("stats", tables, order, _value(factor)))
        _flag(found_inf, all(finite))
        return _floats(norms)

    def tensor_norms(self, tables: Sequence[Table], order: float) -> Tensor:
        return _floats([norm for norms in self._run("norms", tables, order) for norm in norms])

    def clip_factor(
        self,
        partial_norms: Tensor,
        order: float,
        max_norm: float,
        factor: Tensor | None,
        eps: float = 1e-6,
    ) -> tuple[Tensor, Tensor]:
        norm, coefficient = self._kernels.clip(partial_norms.tolist(), order, max_norm, eps)
        return _floats(norm), _floats(coefficient * _value(factor))

    def update_scale(
        self, state: Tensor, policy: ScalePolicy, found_inf: Tensor, loss: Tensor
    ) -> Tensor:
        outcome = torch.empty_like(state)
        overflowed = bool(found_inf)
        self._kernels.update_scale(
            state.data_ptr(), outcome.data_ptr(), policy, overflowed, loss.item()
        )
        if overflowed:
            found_inf.zero_()
        return outcome

    def count_steps(self, tables: Sequence[Table], skip: Tensor | None) -> None:
        if not skip:
            self._run("count_steps", tables)

    def adopt_weights(self, tables: Sequence[Table]) -> None:
        self._write("adopt_weights", tables)

    def measure(
        self, rule: Rule, tables: Sequence[Table], groups: Sequence[Any], factor: Tensor | None
    ) -> None:
        self._pass("measure", rule, tables, groups, factor)

    def update(
        self,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        if not skip:
            self._pass("update", rule, tables, groups, factor)

    def measure_and_update(
        self,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        if not skip:
            self._pass("measure_and_update", rule, tables, groups, factor)

    def _ops(self) -> Any:
        return self._kernels.Ops(self.instruction_set, torch.get_num_threads())

    def _pass(
        self,
        op: str,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
    ) -> None:
        for table in tables:
            rows = _native.describe(self._kernels, rule.name, table, groups)
            getattr(self._ops(), op)(rows, rule.name, groups, _value(factor))
            if op != "measure":
                _native.mark_written(rule.name, table)

    def _run(self, op: str, tables: Sequence[Table], *args: Any) -> list[Any]:
        kernel = getattr(self._ops(), op)
        return [kernel(_native.describe(self._kernels, op, table), *args) for table in tables]

    def _write(self, op: str, tables: Sequence[Table], *args: Any) -> list[Any]:
        results = self._run(op, tables, *args)
        for table in tables:
            _native.mark_written(op, table)
        return results


def _value(factor: Tensor | None) -> float:
    return 1.0 if factor is None else factor.item()


def _floats(values: float | Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _flag(found_inf: Tensor | None, finite: bool) -> None:
    if found_inf is not None and not finite:
        found_inf.fill_(1)
