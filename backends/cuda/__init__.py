"""The CUDA backend. Its ops only queue kernels on torch's current stream, and never wait."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, cuda

from apex_adapt.dispatch import Backend, ScalePolicy, Table
from apex_adapt.dispatch.rules import RULES, Rule

from .. import _native
from . import _diagnosis, _launch, _nvtx
from ._layers import CudaLayers
from ._readback import read_later

__all__ = ["CudaBackend"]


class CudaBackend(CudaLayers, Backend):
    device_type = "cuda"
    rules = tuple(RULES)
    takes_narrow_state = True

    def __init__(self) -> None:
        self._kernels, self._not_loaded = _native.load_kernels(__name__, "APEX_CUDA_EXT")
        self._failures: dict[torch.device, str | None] = {}
        self._probed: torch.device | None = None

    def hardware(self) -> Mapping[str, object] | None:
        if _diagnosis.missing_gpu(self._kernels):
            return None
        major, minor = cuda.get_device_capability(self.device())
        name = cuda.get_device_name(self.device())
        return {"name": name, "compute_capability": float(f"{major}.{minor}")}

    def unavailable(self) -> str | None:
        if self._probed is None:
            reason = _diagnosis.missing_gpu(self._kernels) or self._not_loaded
            if reason:
                return reason
            self._probed = self.device()
        return self._failure(self._probed)

    def device(self) -> torch.device:
        """torch's current GPU. While that is still the first, a launcher's LOCAL_RANK decides."""
        rank = max(int(os.environ.get("LOCAL_RANK") or 0), 0)
        return torch.device("cuda", cuda.current_device() or rank % cuda.device_count())

    def collectives(self) -> str:
        return "nccl"

    def synchronize(self, device: torch.device) -> None:
        cuda.synchronize(device)

    def read_later(self, values: Tensor) -> Callable[[bool], list[float] | None]:
        return read_later(values) if self.serves(values.device) else super().read_later(values)

    @contextmanager
    def record(self, device: torch.device) -> Iterator[Iterable[dict[str, Any]]]:
        with super().record(device) as events, _nvtx.mirrored():
            yield events

    def annotate(self, label: str) -> ContextManager[object]:
        return _nvtx.annotate(label)

    def objection(self, op: str, table: Table) -> str | None:
        failure = self._failure(table.device)
        if failure:
            return f"cannot run on {table.device}: {failure}"
        steps = table.tensors("step") if "step" in table else ()
        if any(step.device != table.device or step.numel() != 1 for step in steps):
            return "needs each step count to be one number on its parameter's device"
        return _native.objection(op, table)

    def scale(
        self, tables: Sequence[Table], factor: Tensor | None, found_inf: Tensor | None
    ) -> None:
        device = tables[0].device
        self._write("scale", tables, *_addresses(device, factor=factor, found_inf=found_inf))

    def grad_stats(
        self,
        tables: Sequence[Table],
        order: float,
        factor: Tensor | None,
        found_inf: Tensor | None,
    ) -> Tensor:
        device, rows = tables[0].device, self._describe("grad_stats", tables)
        scalars = _addresses(device, factor=factor, found_inf=found_inf)
        partials = _empty(device, self._kernels.count_chunks(rows))
        self._launch("grad_stats", device, rows, order, *scalars, partials.data_ptr())
        return partials if len(partials) else partials.new_zeros(1)

    def tensor_norms(self, tables: Sequence[Table], order: float) -> Tensor:
        device, rows = tables[0].device, self._describe("tensor_norms", tables)
        partials = _empty(device, self._kernels.count_chunks(rows))
        norms = _empty(device, sum(map(len, tables)))
        self._launch("tensor_norms", device, rows, order, partials.data_ptr(), norms.data_ptr())
        return norms

    def clip_factor(
        self,
        partial_norms: Tensor,
        order: float,
        max_norm: float,
        factor: Tensor | None,
        eps: float = 1e-6,
    ) -> tuple[Tensor, Tensor]:
        device, count = partial_norms.device, partial_norms.numel()
        partials = _address("partial_norms", partial_norms, device, count)
        norm, clipped = _empty(device), _empty(device)
        scalars = _addresses(device, factor=factor, norm=norm, clipped=clipped)
        self._launch("clip_factor", device, partials, count, order, max_norm, eps, *scalars)
        return norm, clipped

    def update_scale(
        self, state: Tensor, policy: ScalePolicy, found_inf: Tensor, loss: Tensor
    ) -> Tensor:
        device, loss = state.device, loss.float()
        address, outcome = _address("state", state, device, 3), _empty(device, 3)
        scalars = _addresses(device, found_inf=found_inf, loss=loss)
        self._launch("update_scale", device, address, policy, *scalars, outcome.data_ptr())
        return outcome

    def count_steps(self, tables: Sequence[Table], skip: Tensor | None) -> None:
        device, rows = tables[0].device, self._describe("count_steps", tables)
        if any(table.lengths.count(1) != len(table) for table in tables):
            raise ValueError("a step count must be a tensor of one element")
        self._launch("count_steps", device, rows, *_addresses(device, skip=skip))

    def adopt_weights(self, tables: Sequence[Table]) -> None:
        self._write("adopt_weights", tables)

    def measure(
        self, rule: Rule, tables: Sequence[Table], groups: Sequence[Any], factor: Tensor | None
    ) -> None:
        self._pass("measure", rule, tables, groups, factor=factor)

    def update(
        self,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        factor: Tensor | None,
        skip: Tensor | None,
    ) -> None:
        self._pass("update", rule, tables, groups, factor=factor, skip=skip)
        for table in tables:
            _native.mark_written(rule.name, table)

    def _pass(
        self,
        op: str,
        rule: Rule,
        tables: Sequence[Table],
        groups: Sequence[Any],
        **scalars: Tensor | None,
    ) -> None:
        device, rows = tables[0].device, self._describe(rule.name, tables, groups)
        # A learning rate on a GPU is read by the kernel: no sync, and a replay sees a new value.
        rates = [
            lr.to(device, torch.float32)
            if isinstance(lr := group.lr, Tensor) and self.serves(lr.device)
            else None
            for group in groups
        ]
        options = [
            (group if rate is None else group._replace(lr=0), _address("lr", rate, device))
            for group, rate in zip(groups, rates)
        ]
        scratch = None
        if op == "measure" or rule.by_channel:
            scratch = _empty(device, self._kernels.scratch_size(rule.name, rows))
        addresses = *_addresses(device, **scalars), 0 if scratch is None else scratch.data_ptr()
        self._launch(op, device, rule.name, rows, options, *addresses)

    def _write(self, op: str, tables: Sequence[Table], *args: Any) -> None:
        self._launch(op, tables[0].device, self._describe(op, tables), *args)
        for table in tables:
            _native.mark_written(op, table)

    def _describe(self, op: str, tables: Sequence[Table], groups: Sequence[Any] = ()) -> list[Any]:
        if any(table.device != tables[0].device for table in tables):
            raise ValueError(f"{op} takes the tables of one device at a time")
        return [_native.describe(self._kernels, op, table, groups) for table in tables]

    def _launch(self, op: str, device: torch.device, *args: Any) -> None:
        if not self.serves(device):
            raise ValueError(f"the CUDA backend cannot run {op} on tensors on {device}")
        _launch.launch(self._kernels, op, device, *args)

    def _failure(self, device: torch.device) -> str | None:
        """Why the kernels cannot run on this GPU, or None. The driver is asked once."""
        if device not in self._failures:
            with cuda.device(device):
                try:
                    self._kernels.probe(cuda.current_device())
                    self._failures[device] = _diagnosis.old_driver(self._kernels)
                except self._kernels.Error as error:
                    self._failures[device] = _diagnosis.cause_and_fix(error, self._kernels)
        return self._failures[device]


def _empty(device: torch.device, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=device)


def _addresses(device: torch.device, **scalars: Tensor | None) -> list[int]:
    return [_address(name, scalar, device) for name, scalar in scalars.items()]


def _address(name: str, tensor: Tensor | None, device: torch.device, length: int = 1) -> int:
    """The address of `length` floats that a kernel on `device` can use, or 0 for None."""
    if tensor is None:
        return 0
    found = (tensor.dtype, tensor.device, tensor.numel(), tensor.is_contiguous())
    if found != (torch.float32, device, length, True):
        raise ValueError(
            f"{name} must be a contiguous float32 tensor of {length} element(s) on {device}; got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()
