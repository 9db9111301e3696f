"""The Ascend backend: our Triton kernels, or else torch_npu's ops on whole flat buffers.

None of torch_npu's can skip itself, so with those the host reads the overflow flag: a step's sync.
"""

from __future__ import annotations

import sys
from typing import Any, Callable, ContextManager, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import Backend, ScalePolicy, Table
from apex_adapt.dispatch.rules import Rule

from .. import _ascend_setup, _native
from ..reference import ReferenceBackend
from . import _chip, _gradients, _rules, _tracing, _triton
from ._layers import NpuLayers

__all__ = ["NpuBackend"]

_TAKE_SCALARS_ON_DEVICE = ("scale", "grad_stats", "clip_factor", "update_scale", "count_steps")


class NpuBackend(NpuLayers, Backend):
    """It never imports torch_npu. torch does that, wherever torch_npu is installed."""

    device_type = "npu"
    host_scalars = True
    takes_narrow_state = True
    rules = ("adam",)
    runs_torch_forms = True

    def __init__(self) -> None:
        self._reference = ReferenceBackend()
        self._extension: tuple[Any, str | None] | None = None

    def hardware(self) -> Mapping[str, object] | None:
        if self.unavailable():
            return None
        extension = "absent" if self._load_extension()[1] else "built"
        return {**_chip.facts(), "extension": extension, "triton": _triton.status()}

    def unavailable(self) -> str | None:
        return _chip.problem() if sys.modules.get("torch_npu") else _ascend_setup.diagnose()

    def keeps_scalars_on_host(self, op: str) -> bool:
        triton = _triton.active()
        return triton is None or not (op in triton.rules or op in _TAKE_SCALARS_ON_DEVICE)

    def device(self) -> torch.device:
        return _chip.device()

    def collectives(self) -> str:
        return "hccl"

    def synchronize(self, device: torch.device) -> None:
        _chip.npu().synchronize(device)

    def read_later(self, values: Tensor) -> Callable[[bool], list[float] | None]:
        return super().read_later(values) if values.is_cpu else _chip.read_later(values)

    def record(self, device: torch.device) -> ContextManager[Iterable[dict[str, Any]]]:
        return _tracing.record()

    def annotate(self, label: str) -> ContextManager[object]:
        return _tracing.annotate(label)

    def can_combine(self, tensor: Tensor) -> bool:
        return _chip.has_base_format(tensor)

    def storage_size(self, tensor: Tensor) -> int:
        if _chip.has_base_format(tensor):
            return tensor.numel()
        return torch.ops.npu.get_storage_size(tensor)

    def repoint(self, tensor: Tensor, flat: Tensor, offset: int) -> None:
        extension, missing = self._load_extension()
        if missing:
            raise RuntimeError(
                f"the npu backend cannot move a tensor in a private format, because {missing} "
                "with --no-build-isolation. Or convert it with torch_npu.npu_format_cast(x, 2)."
            )
        extension.repoint(tensor, flat, offset)

    def fuses_batch_norm(self, dtype: torch.dtype) -> bool:
        """aclnnBatchNormStats has bf16 only on the 950."""
        return dtype is not torch.bfloat16 or "Ascend950" in str(_chip.facts()["chip"])

    def saturates(self) -> bool:
        return _chip.saturates()

    def take_overflow_status(self, found_inf: Tensor) -> None:
        _chip.take_overflow_status(found_inf)

    def objection(self, op: str, table: Table) -> str | None:
        return _native.objection(op, table)

    def scale(
        self, tables: Sequence[Table], factor: Tensor | None, found_inf: Tensor | None
    ) -> None:
        triton = _triton.active()
        left = triton.scale(tables, factor, found_inf) if triton else tables
        if left and triton and factor is not None:
            factor = factor.cpu()  # With Triton it may be 0, which torch's form must know.
        _gradients.scale(left, factor, found_inf)
        _mark_written("scale", tables)

    def grad_stats(
        self,
        tables: Sequence[Table],
        order: float,
        factor: Tensor | None,
        found_inf: Tensor | None,
    ) -> Tensor:
        triton = _triton.active()
        parts, left = (
            triton.grad_stats(tables, order, factor, found_inf) if triton else ([], tables)
        )
        if left:
            parts.append(_gradients.partial_norms(left, order, factor, found_inf))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def tensor_norms(self, tables: Sequence[Table], order: float) -> Tensor:
        return _gradients.row_norms(tables, order)

    def clip_factor(
        self,
        partial_norms: Tensor,
        order: float,
        max_norm: float,
        factor: Tensor | None,
        eps: float = 1e-6,
    ) -> tuple[Tensor, Tensor]:
        triton, arguments = _triton.active(), (partial_norms, order, max_norm, factor, eps)
        result = triton.clip_factor(*arguments) if triton else None
        return result or _gradients.clip_factor(*arguments)

    def update_scale(
        self, state: Tensor, policy: ScalePolicy, found_inf: Tensor, loss: Tensor
    ) -> Tensor:
        triton = _triton.active()
        if triton and not state.is_cpu:
            return triton.update_scale(state, policy, found_inf, loss)
        if loss.is_cpu:
            flag = found_inf.cpu()
        else:  # one read brings both
            flag, loss = torch.stack([found_inf, loss.float()]).cpu()
        if flag:
            found_inf.zero_()
        return self._reference.update_scale(state, policy, flag, loss)

    def count_steps(self, tables: Sequence[Table], skip: Tensor | None) -> None:
        (_triton.active() or self._reference).count_steps(tables, skip)

    def adopt_weights(self, tables: Sequence[Table]) -> None:
        triton = _triton.active()
        _rules.adopt_weights(triton.adopt_weights(tables) if triton else tables)
        _mark_written("adopt_weights", tables)

    def measure(
        self, rule: Rule, tables: Sequence[Table], groups: Sequence[Any], factor: Tensor | None
    ) -> None:
        _rules.measure(rule, tables, groups, factor)

    def update(
        self,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        if rule.whole_tensor:  # a run has lost the shapes
            self._reference.update(rule, tables, groups, factor, skip)
            return
        triton = _triton.active()
        left = triton.update(rule, tables, groups, factor, skip) if triton else tables
        if left and not skip:
            _rules.update(rule, left, groups, factor)
        _mark_written(rule.name, tables)

    def _load_extension(self) -> tuple[Any, str | None]:
        """Only once torch_npu is loaded, since the extension links against it."""
        self._extension = self._extension or _native.load_kernels(__name__, "APEX_NPU_EXT")
        return self._extension


def _mark_written(op: str, tables: Sequence[Table]) -> None:
    """A write to a run bumps the version of its first row at most."""
    for table in tables:
        _native.mark_written(op, table)
