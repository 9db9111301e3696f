"""Brings `amp_C`'s lists of tensors to the ops of the contract."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, Sequence, Union

import torch
from torch import Tensor

from ..dispatch._column import Column
from ..dispatch._router import GradStats, Router, RuleRouter, Scale
from ..dispatch._runtime import runtime
from ..dispatch.rules import RULES

Tensors = Sequence[Tensor]
Lists = Sequence[Tensors]
Number = Union[float, Tensor]


def checked(flag: Tensor, lists: Lists, *counts: int) -> list[Tensors]:
    """The lists, with each tensor in the shape of the first list's. There are one of `counts`."""
    lengths = [len(tensors) for tensors in lists]
    if len(lists) not in counts or len(set(lengths)) > 1 or not lengths[0]:
        raise RuntimeError(
            f"tensor_lists must be {' or '.join(map(str, counts))} lists of one length, not empty; "
            f"their lengths are {lengths}"
        )
    if not isinstance(flag, Tensor) or flag.numel() != 1 or flag.device != lists[0][0].device:
        raise RuntimeError(f"noop_flag must be a tensor of one int on {lists[0][0].device}")
    shapes = [x.shape for x in lists[0]] if len(lists) > 1 else []
    return [lists[0], *(_shaped(tensors, shapes) for tensors in lists[1:])]


def _shaped(tensors: Tensors, shapes: list[torch.Size]) -> Tensors:
    if [x.shape for x in tensors] == shapes:
        return tensors
    for index, (x, shape) in enumerate(zip(tensors, shapes)):
        if x.shape != shape and not (x.numel() == shape.numel() and x.is_contiguous()):
            raise RuntimeError(
                f"the tensors at position {index} have shapes {tuple(shape)} and {tuple(x.shape)}. "
                "They must have one shape, or be contiguous and of one size."
            )
    return [x if x.shape == shape else x.view(shape) for x, shape in zip(tensors, shapes)]


def scalar(value: Number, op: str, beside: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`value` as a 0-d tensor, where `op` wants it. It costs no sync."""
    device = runtime().scalar_device(op, beside.device)
    if isinstance(value, Tensor) and not value.is_cpu:
        return value.reshape(()).to(device, dtype)
    return torch.full((), float(value), dtype=dtype, device=device)


def wide_like(tensors: Tensors) -> list[Tensor]:
    return [torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def scale(factor: Number | None, flag: Tensor | None, **lists: Tensors) -> None:
    """out = x * factor + addend. An inf or NaN in x sets `flag`."""
    first, columns = lists["x"][0], {role: Column.of(x) for role, x in lists.items()}
    found_inf = None if flag is None else flag.new_zeros((), dtype=torch.float32)
    if found_inf is not None and not isinstance(factor, Tensor) and factor == 0:
        GradStats()(columns["x"], 2.0, None, found_inf)  # the product would hide it
    factor = None if factor is None else scalar(factor, "scale", first)
    _router(Scale, _site(lists))(factor, found_inf, **columns)
    if flag is not None and found_inf is not None:
        flag.logical_or_(found_inf)


def norms(flag: Tensor, tensors: Tensors, per_tensor: bool | None) -> tuple[Tensor, Tensor]:
    """The norm of all, as [1], and those of each if asked. An infinite norm sets `flag`."""
    column, site = Column.of(tensors), _site({"x": tensors})
    if per_tensor:
        launches = list(_router(Router, site, "tensor_norms").launches({"x": column}))
        parts = torch.cat([each.backend.tensor_norms(each.tables, 2.0) for each in launches])
        rows = [row for each in launches for table in each.tables for row in table.rows("x")]
        if rows != sorted(rows):  # the dtypes were mixed
            parts = torch.stack([part for _, part in sorted(zip(rows, parts))])
    else:
        parts = _router(GradStats, site)(column, 2.0, None)
    total = torch.linalg.vector_norm(parts).reshape(1)
    flag.logical_or_(~total[0].isfinite())
    return total, parts if per_tensor else parts.new_empty(0)


def update(
    rule: str,
    options: Any,
    lists: Lists,
    step: Number,
    factor: Number | None = None,
    skip: Tensor | None = None,
    **per_row: Tensors,
) -> None:
    """`lists` are the gradients, the parameters, and those of the rule's slots that it uses."""
    grads, params, *slots = lists
    first, count = grads[0], len(grads)
    named = {"grad": grads, "param": params, **dict(zip(RULES[rule].slots, slots)), **per_row}
    named["step"] = [scalar(step, rule, first, torch.int32)] * count
    if RULES[rule].sums:
        dtype = torch.promote_types(params[0].dtype, torch.float32)
        named["sums"] = first.new_empty(count, RULES[rule].sums, dtype=dtype).unbind()
    # The kernels keep state in fp32, and apex in the parameters' dtype.
    narrow = {role: x for role, x in zip(RULES[rule].slots, slots) if x[0].element_size() < 4}
    for role, tensors in narrow.items():
        named[role] = wide_like(tensors)
        scale(None, None, x=tensors, out=named[role])
    scalars = (None if x is None else scalar(x, rule, first) for x in (factor, skip))
    columns = {role: Column.of(tensors) for role, tensors in named.items()}
    _router(RuleRouter, _site(named), RULES[rule])(columns, [options], *scalars)
    for role, tensors in narrow.items():
        scale(None, None, x=named[role], out=tensors)


def _site(lists: dict[str, Tensors]) -> object:
    """Tells most call sites apart, so that each keeps a router that knows its layout."""
    return tuple((role, len(x), x[0].dtype, x[0].shape) for role, x in lists.items())


@lru_cache(maxsize=64)
def _router(kind: Callable[..., Router], site: object, *op: object) -> Any:
    return kind(*op)
