"""The ops between backward and the update: unscaling, the overflow check, norms and the clip."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import Table

from . import _chip
from ._runs import runs, suits_fused_kernels

_KERNEL_ORDERS = (1, 2, 3, math.inf)  # CANN's norm kernel refuses any other
_NO_LIMIT = 1e30  # stands for a max_norm of inf, which would set the status register


def scale(tables: Sequence[Table], factor: Tensor | None, found_inf: Tensor | None) -> None:
    if factor is not None and tables:
        # The clip factor of a NaN norm is NaN, which must not reach the padding between rows:
        # nothing would clear it. Whatever made the norm NaN stays NaN.
        factor = factor.masked_fill(factor != factor, 0)
    wipes = factor is not None and factor.is_cpu and factor == 0
    in_place = []
    for table in tables:
        for _, run in runs(table):
            x, out, addend = run["x"], run.get("out", run["x"]), run.get("addend")
            if wipes:
                x = torch.zeros_like(x)
            only_copies = factor is None and found_inf is None
            if addend is None and (out.dtype is torch.float32 or only_copies):
                in_place.append(out if out.data_ptr() == x.data_ptr() else out.copy_(x))
            else:
                product = _product(x, factor, found_inf)
                out.copy_(product if addend is None else product.add_(addend))
    _multiply(in_place, factor, found_inf)


def partial_norms(
    tables: Sequence[Table], order: float, factor: Tensor | None, found_inf: Tensor | None
) -> Tensor:
    parts = (run["x"] for table in tables for _, run in runs(table))
    if factor is not None or found_inf is not None:
        parts = (_product(x, factor, found_inf) for x in parts)
    norms = [_norm(x, order) for x in parts] or [_chip.constant(0, tables[0].device).clone()]
    return norms[0].view(1) if len(norms) == 1 else torch.stack(norms)


def row_norms(tables: Sequence[Table], order: float) -> Tensor:
    norms: list[Tensor] = []
    for table in tables:
        rows = {row: run["x"] for (row,), run in runs(table, range(len(table)))}
        batches = order == 2 and table.dtypes["x"] is torch.float32
        if rows and batches and all(map(suits_fused_kernels, rows.values())):
            found = dict(zip(rows, torch._foreach_norm(list(rows.values()))))
        else:
            found = {row: _norm(x, order) for row, x in rows.items()}
        zero = _chip.constant(0.0, table.device)
        norms += (found.get(row, zero) for row in range(len(table)))
    return torch.stack(norms)


def clip_factor(
    parts: Tensor, order: float, max_norm: float, factor: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    norm = parts[0] if len(parts) == 1 else _norm(parts, order)
    limit = _chip.constant(min(max_norm, _NO_LIMIT), norm.device)
    coefficient = (limit / (norm + eps)).clamp_(max=1)
    return norm, coefficient if factor is None else coefficient.mul_(factor)


def _norm(x: Tensor, order: float) -> Tensor:
    if order in _KERNEL_ORDERS:
        return torch.linalg.vector_norm(x, order, dtype=torch.float32)
    return x.float().abs().pow_(order).sum().pow_(1 / order)


def _product(x: Tensor, factor: Tensor | None, found_inf: Tensor | None) -> Tensor:
    product = x.to(x.device, torch.float32, copy=True)  # 2.7.1 drops `copy` without a device.
    _multiply([product], factor, found_inf)
    return product


def _multiply(tensors: list[Tensor], factor: Tensor | None, found_inf: Tensor | None) -> None:
    """Scales fp32 tensors in place, and checks the products."""
    # On a chip that saturates, the fused kernel would ignore the values and use up the register.
    checks = found_inf is not None and not _chip.saturates()
    fusable = checks and all(map(suits_fused_kernels, tensors))
    # It checks before it multiplies, so it may apply only a factor that cannot overflow.
    fused_factor = 1.0
    if fusable and factor is not None and factor.is_cpu and factor.abs() <= 1:
        fused_factor = factor.item()
    elif factor is not None:
        for tensor in tensors:
            tensor.mul_(factor)
    if found_inf is not None and checks and tensors:
        if not fusable:  # x * 0 is NaN just where x is not finite
            tensors = [tensor.mul(0).sum().view(1) for tensor in tensors]
        inv_scale = _chip.constant(fused_factor, found_inf.device)
        torch._amp_foreach_non_finite_check_and_unscale_(
            tensors, found_inf.view(1), inv_scale.view(1)
        )
