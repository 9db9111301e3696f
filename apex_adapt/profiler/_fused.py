"""Shows our own ops in a profile. They are no ops of torch's, so its profiler cannot see them."""

from __future__ import annotations

from math import prod
from typing import Any, Callable, ContextManager, Sequence

from torch import Tensor

from ..dispatch._intercept import intercepted
from ..dispatch._layer_contract import Kernel, LayerOp
from ..dispatch._table import Table
from ..dispatch.rules import PER_ROW_ROLES, Rule
from . import _marks
from ._costs import Cost, describe, matmul_sizes
from ._records import dtype_name

_RULE_METHODS = ("measure", "update", "measure_and_update")
_FLOPS_PER_ELEMENT = {
    **{"scale": 1, "grad_stats": 3, "tensor_norms": 2, "adopt_weights": 0, "count_steps": 1},
    **{"clip_factor": 2, "update_scale": 1},
}
_FLOPS_PER_SLOT = 5  # and as many again for the parameter
METHODS = (*_RULE_METHODS, "run_layer", *_FLOPS_PER_ELEMENT)


def marked() -> ContextManager[None]:
    return intercepted(_call, METHODS)


def _call(method: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if method == "run_layer":
        return _call_layer(function, *args)
    name = method
    if method in _RULE_METHODS:
        name = f"{args[0].name}_measure" if method == "measure" else args[0].name
    mark = _marks.Fused(f"apex_adapt::{name}")
    with _marks.marked(mark):
        result = function(*args, **kwargs)
    mark.cost = _cost(method, args, result)
    mark.skip = args[4] if method in ("update", "measure_and_update") else None
    return result


def _call_layer(run: Callable[..., Any], op: LayerOp, kernel: Kernel, args: Sequence[Any]) -> Any:
    if kernel is op.composition and op.flops is None and op.matmul is None:
        return run(op, kernel, args)  # the ops that it is made of show by themselves
    mark = _marks.Fused(f"apex_adapt::{op.name}")
    with _marks.marked(mark):
        result = run(op, kernel, args)
    written = [x for name, x in zip(op.arguments, args) if name in op.written]
    results = result if isinstance(result, tuple) else [result]
    mark.cost = _of_tensors(args, [*written, *results], op.flops or 0)
    if op.matmul is not None:
        m, n, k = op.matmul(*args)
        product: dict[str, Any] = {"flops": 2 * m * n * k, "dtype": dtype_name(args[0].dtype)}
        mark.cost = mark.cost._replace(kind="matmul", sizes=matmul_sizes(1, m, n, k), **product)
    return result


def _cost(method: str, args: Sequence[Any], result: Any) -> Cost:
    if method in _RULE_METHODS:
        return _of_rule(method, *args[:2])
    flops = _FLOPS_PER_ELEMENT[method]
    if isinstance(args[0], Tensor):
        return _of_tensors(args, result if isinstance(result, tuple) else [result], flops)
    written = {"scale": ("out", "x"), "count_steps": ("x",)}.get(method, ())
    return _of_tables(args[0], flops, written)


def _of_rule(method: str, rule: Rule, tables: Sequence[Table]) -> Cost:
    flops = _FLOPS_PER_SLOT * (len(rule.slots) + 1)
    measure = _of_tables(tables, flops, ())
    update = _of_tables(tables, flops, ("param", "weight", *rule.slots))
    if method == "measure_and_update":
        return update._replace(flops=2 * update.flops, bytes=measure.bytes + update.bytes)
    return measure if method == "measure" else update


def _of_tables(tables: Sequence[Table], flops_per_element: int, written: Sequence[str]) -> Cost:
    """Every role is read but `out`, which is written in the place of `x`."""
    elements = moved = 0
    for table in tables:
        count = sum(table.lengths)
        elements += count
        for role, dtype in table.dtypes.items():
            writes = role in written and not (role == "x" and "out" in table)
            if role not in PER_ROW_ROLES:
                moved += count * dtype.itemsize * ((role != "out") + writes)
    largest = max(tables, key=lambda table: sum(table.lengths), default=None)
    dtype_text = "" if largest is None else dtype_name(next(iter(largest.dtypes.values())))
    return Cost("fused", dtype_text, str(elements), "", flops_per_element * elements, moved)


def _of_tensors(args: Sequence[Any], results: Sequence[Any], flops_per_element: int) -> Cost:
    inputs = [x for x in args if isinstance(x, Tensor)]
    tensors = inputs + [x for x in results if x is not None]
    lead = max(inputs, key=Tensor.numel)
    moved = sum(_stored(x) * x.element_size() for x in tensors)
    shapes = describe([x.shape for x in inputs])
    return Cost(
        "fused", dtype_name(lead.dtype), shapes, "", flops_per_element * lead.numel(), moved
    )


def _stored(x: Tensor) -> int:
    """A mask is often expanded."""
    if 0 not in x.stride():
        return x.numel()
    return prod(size for size, stride in zip(x.shape, x.stride()) if stride)
