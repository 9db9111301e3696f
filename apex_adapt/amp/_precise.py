"""Tensors that stay in full precision inside a 16-bit model, and yet fit its data path.

A buffer may be a precise constant, a running sum, or something that is added to activations, and
nothing about it says which. So it keeps its precision, and is rounded only by an op that combines
it with 16-bit tensors. JAX calls such a dtype weak.
"""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch
from ._nested import leaves, map_leaves

_ARITHMETIC = frozenset(
    [
        "add",
        "radd",
        "sub",
        "rsub",
        "subtract",
        "mul",
        "rmul",
        "multiply",
        "div",
        "rdiv",
        "divide",
        "truediv",
        "rtruediv",
        "true_divide",
        "addcmul",
        "addcdiv",
        "lerp",
        "outer",
        "where",
        "maximum",
        "minimum",
    ]
)
_ASSIGNMENTS = frozenset(
    [
        "__set__",
        "__setitem__",
        "__iadd__",
        "__isub__",
        "__imul__",
        "__idiv__",
        "__itruediv__",
        "__ipow__",
    ]
)
_CONVERSIONS = frozenset(["float", "double", "type"])
_TAKE_A_TEMPLATE = frozenset(["to", "type_as", "expand_as", "view_as", "reshape_as"])
_UPDATE_STATISTICS = frozenset(["batch_norm", "instance_norm"])
_NEVER_WRAPPED = torch.overrides.get_default_nowrap_functions()  # such as `.grad`


class PreciseTensor(Tensor):
    """An fp32 or fp64 tensor that yields to 16-bit tensors. So does what is computed from it.

    | An op with no 16-bit operand | gives a `PreciseTensor` |
    | An op in place | runs in the dtype of its target |
    | Arithmetic | runs in fp32, and is rounded if it broadcasts this over a 16-bit operand |
    | Any other op with a 16-bit operand, such as a matmul | runs in 16 bits |
    | A conversion that names a dtype | gives a plain tensor |
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with _torch.DisableTorchFunctionSubclass():
            return _run(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return mark(copy.deepcopy(plain(self), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds a plain tensor, which loads without this package."""
        return plain(self).__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)


def mark(tensor: Tensor) -> Tensor:
    """Makes the object itself a `PreciseTensor`, so that every name for it sees the change."""
    tensor.__class__ = PreciseTensor
    return tensor


def unmark(tensor: Tensor) -> None:
    if isinstance(tensor, PreciseTensor):
        tensor.__class__ = Tensor  # type: ignore[assignment]


def can_mark(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, PreciseTensor)
    return is_plain and tensor.layout is torch.strided and tensor.dtype in _WIDE


def is_precise(value: Any) -> bool:
    if isinstance(value, PreciseTensor):
        return True
    return _is_exported(value) and _TAG in vars(value)


def precise(value: Any) -> Any:
    """A `PreciseTensor` over `value`, if that is a full-precision tensor."""
    if not isinstance(value, Tensor) or value.dtype not in _WIDE or is_precise(value):
        return value
    if _is_exported(value):
        return _tagged(value.view_as(value))
    return value.as_subclass(PreciseTensor) if value.layout is torch.strided else value


def plain(value: Any) -> Any:
    if not is_precise(value):
        return value
    return value.view_as(value) if _is_exported(value) else value.as_subclass(Tensor)


class OnFakeTensors(TorchFunctionMode):
    """The same rules under `torch.export`, whose fake tensors get a tag in place of the class."""

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        super().__init__()
        for buffer in buffers:
            _tagged(buffer)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _has_precise((args, kwargs)):
            return _run(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def _is_exported(value: Any) -> bool:
    return not torch.compiler.is_dynamo_compiling() and isinstance(value, _torch.FakeTensor)


def _tagged(tensor: Tensor) -> Tensor:
    vars(tensor)[_TAG] = True
    return tensor


_TAG = "_amp_precise"
_HALVES = (torch.float16, torch.bfloat16)
_WIDE = (torch.float32, torch.float64)


def _name_of(func: Callable[..., Any]) -> str:
    is_aten = isinstance(func, _torch.OpOverload) and func.namespace == "aten"
    return func.name() if is_aten else func.__name__  # type: ignore[attr-defined]


# What `torch.compiler.assume_constant_result` does, without importing the compiler for it.
vars(_name_of)["_dynamo_marked_constant"] = True


def _run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = _name_of(func)
    if name.startswith("aten::"):  # of an exported graph, which has the casts in it already
        return func(*args, **kwargs)
    operands = leaves((args, kwargs))
    halves = [x for x in operands if _is_half(x)]
    wide = [x for x in operands if is_precise(x)]

    if _writes_in_place(name) or kwargs.get("out") is not None:
        target = leaves(args[0] if kwargs.get("out") is None else kwargs["out"])[0]
        if halves and target.is_floating_point():
            args, kwargs = _cast((args, kwargs), target.dtype)
        return func(*args, **kwargs)
    if name in _CONVERSIONS or any(isinstance(x, torch.dtype) for x in operands):
        return map_leaves(plain, func(*args, **kwargs))

    if halves and wide and name not in _TAKE_A_TEMPLATE:
        if name.strip("_") in _ARITHMETIC:
            if name == "lerp":  # the one that does not promote its operands
                args, kwargs = _cast((args, kwargs), wide[0].dtype)
            return _round_if_broadcast(func(*args, **kwargs), halves, wide)
        if name in _UPDATE_STATISTICS and _has_precise((args[1:], kwargs)):
            wide_args, kwargs = _cast((args, kwargs), wide[-1].dtype)
            return precise(func(*wide_args, **kwargs).to(args[0].dtype))
        args, kwargs = _cast((args, kwargs), halves[0].dtype)
    result = func(*args, **kwargs)
    if name == "__get__" and func in _NEVER_WRAPPED:
        return result
    return map_leaves(precise, result) if isinstance(result, (Tensor, tuple, list)) else result


def _round_if_broadcast(result: Any, halves: list[Tensor], wide: list[Any]) -> Any:
    """`x + table` is an activation. `0.99 * mean + 0.01 * x.mean(0)` is the buffer's next value."""
    if not isinstance(result, Tensor):
        return result  # NotImplemented
    size = result.numel()
    if any(x.numel() == size for x in halves) and all(x.numel() != size for x in wide):
        return result.to(halves[0].dtype)
    return precise(result)


def _writes_in_place(name: str) -> bool:
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _HALVES


def _has_precise(values: Any) -> bool:
    return any(is_precise(x) for x in leaves(values))


def _cast(values: Any, dtype: torch.dtype) -> Any:
    def cast(x: Any) -> Any:
        return x.to(dtype) if _is_half(x) or is_precise(x) else x

    return map_leaves(cast, values)
