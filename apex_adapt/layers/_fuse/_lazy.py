"""Tensors whose values are computed only when an op reads them.

The laziness lies below autograd. So their graph, hooks, views and version counters are torch's own,
and any op, in Python or in C++, gets the values that it would have got.
"""

from __future__ import annotations

import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ... import _torch
from ...amp._nested import leaves, map_leaves

_aten = torch.ops.aten
_POSTPONABLE = (
    *(_aten.clone, _aten._unsafe_view, _aten._to_copy, _aten.index),
    *(_aten.mul, _aten.div, _aten.add, _aten.tanh),
)

# These reach a tensor's memory without an op.
_READ_MEMORY = {
    *("data_ptr", "untyped_storage", "storage", "numpy", "tolist", "__array__", "__dlpack__"),
    *("__cuda_array_interface__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
}


class Lineage:
    """A lazy tensor and those made from it.

    They are all computed together, so that an op in place cannot change what another was made of.
    """

    def __init__(self) -> None:
        self.is_computed = self.is_postponing = False
        self._values: list[weakref.ref[_Value]] = []

    def add(self, function: Callable[..., Tensor], args: Any, kwargs: Any) -> _Value:
        value = _Value(self, function, *map_leaves(_value_of, (args, kwargs)))
        self._values.append(weakref.ref(value))
        return value

    def compute(self) -> None:
        if self.is_computed:
            return
        with torch.no_grad(), _torch.DisableAutocast():
            for reference in self._values:
                if value := reference():
                    value.compute()
        self.is_computed = True

    @contextmanager
    def postponing(self) -> Iterator[None]:
        """Has copies and arithmetic give lazy tensors too, as views always do.

        Profilers and offloading are not shown these ops, which move and hold no memory.
        """
        unhooked = saved_tensors_hooks(Tensor.detach, lambda x: x)
        self.is_postponing = True
        try:
            with _torch.disable_dispatch_modes(), unhooked:
                yield
        finally:
            self.is_postponing = False


class _Value:
    """Apart from its tensor, which would otherwise keep its parent, and that one's graph, alive."""

    def __init__(self, lineage: Lineage, *call: Any) -> None:
        self.lineage, self._call = lineage, call
        self.tensor: Tensor

    def compute(self) -> None:
        if self._call:
            function, args, kwargs = map_leaves(_tensor_of, self._call)
            self.tensor, self._call = function(*args, **kwargs), ()


class LazyTensor(Tensor):
    _value: _Value

    @staticmethod
    def __new__(cls: Any, value: _Value, like: Tensor, device: torch.device) -> Any:
        layout = like.shape, like.stride(), like.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
        self._value = value
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def of_shape(
        cls: Any, value: _Value, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Any:
        with _torch.disable_dispatch_modes():
            return cls(value, torch.empty(shape, dtype=dtype, device="meta"), device)

    def as_subclass(self, cls: Any) -> Any:
        return in_memory(self).as_subclass(cls)

    @classmethod
    @_torch.disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = args, kwargs or {}
        with _torch.DisableTorchFunctionSubclass():
            lazy = [x for x in leaves(arguments) if isinstance(x, LazyTensor)]
            lineage, device = lazy[0]._value.lineage, lazy[0].device
            if len(lazy) == 1 and _can_postpone(func, arguments, lineage, device):
                meta_args, meta_kwargs = map_leaves(_on_meta, arguments)
                like = func(*meta_args, **meta_kwargs)
                return cls(lineage.add(func, *arguments), like, device)
            for x in lazy:
                x._value.lineage.compute()
            real_args, real_kwargs = map_leaves(lambda x: _tensor_of(_value_of(x)), arguments)
            result = func(*real_args, **real_kwargs)
            if torch.Tag.inplace_view in func.tags:  # such as `t_`, which changes the strides
                return _torch.return_and_correct_aliasing(func, *arguments, result)
            return result


def in_memory(leaf: Any) -> Any:
    """A plain tensor with a lazy one's values and its very place in the graph.

    A view would be a branch of its own. Autograd makes such a twin when it unpacks a saved tensor.
    """
    if not isinstance(leaf, LazyTensor):
        return leaf
    leaf._value.lineage.compute()
    values = leaf._value.tensor.detach()
    if not leaf.requires_grad:
        return values
    with torch.enable_grad(), saved_tensors_hooks(lambda _: None, lambda _: values):
        keeper = _Keep.apply(leaf)
        return keeper.grad_fn.saved_tensors[0]


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.empty(0)


def with_memory(function: str, args: Any) -> Any:
    """The arguments for a function of that name, which a subclass's `__torch_function__` calls."""
    return map_leaves(in_memory, args) if function in _READ_MEMORY else args


@_torch.assume_constant_result
def name_of(func: Any) -> str:
    """That of the function, or of the property that it gets."""
    if getattr(func, "__name__", "") == "__get__":
        func = getattr(func.__self__, "fget", func.__self__)
    return getattr(func, "__name__", "")


def _can_postpone(func: Any, arguments: Any, lineage: Lineage, device: torch.device) -> bool:
    if lineage.is_computed or [str(result.type) for result in func._schema.returns] != ["Tensor"]:
        return False
    stays = all(x == device for x in leaves(arguments) if isinstance(x, torch.device))
    is_step = lineage.is_postponing and func.overloadpacket in _POSTPONABLE
    masks = func.overloadpacket is _aten.index and any(map(_is_mask, leaves(arguments)))
    return stays and (func.is_view or (is_step and not masks))


def _is_mask(leaf: Any) -> bool:
    """Its values decide the size of what it selects."""
    return isinstance(leaf, Tensor) and leaf.dtype in (torch.bool, torch.uint8)


def _on_meta(leaf: Any) -> Any:
    if isinstance(leaf, torch.device):
        return torch.device("meta")
    if not isinstance(leaf, Tensor):
        return leaf
    empty = torch.empty(0, dtype=leaf.dtype, device="meta")
    return empty.set_(empty.untyped_storage(), leaf.storage_offset(), leaf.shape, leaf.stride())


def _value_of(leaf: Any) -> Any:
    return leaf._value if isinstance(leaf, LazyTensor) else leaf


def _tensor_of(leaf: Any) -> Any:
    return leaf.tensor if isinstance(leaf, _Value) else leaf
