"""Passes over long lists of tensors. With thousands of small ones, these are most of a step's time.

A native module makes them where it can: it is optional, and its walker needs a torch with DLPack's
C exchange interface. In Python each pass is a `map` of a builtin, which is the next best thing.
"""

from __future__ import annotations

import importlib
from array import array
from contextlib import suppress
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, not_
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from ._shards import any_distributed, local_shards

_native: Any = None
_walker: Any = None
with suppress(ImportError, AttributeError):
    _native = importlib.import_module("._walk_native", __package__)
    _walker = _native.Walker(Tensor)


class Survey(NamedTuple):
    addresses: bytes  # 64 bits each, and 0 for a tensor without plain storage
    layout: object  # equal for two lists that any kernel would treat alike
    has_opaque: bool = False  # some tensor lacks plain storage, or is lazy
    of_shards: bool = False  # some tensor is a DTensor, and its local shard was surveyed


def is_native() -> bool:
    return _walker is not None


def survey(
    tensors: list[Tensor], known: Survey | None = None, is_backed: bool = False, quick: bool = False
) -> Survey:
    """Whether a tensor's storage is long enough is slow to ask, and resizing it moves it.

    So the walker asks only where the address is not that of `known`, and never if the caller knows
    that all are backed. With `quick`, Python returns `known` if no address has changed.
    """
    verified = known.addresses if known and isinstance(known.layout, bytes) else b""
    found = _walker and _walker.survey(tensors, verified, is_backed)
    if found:
        return Survey(*found)
    if any_distributed(tensors):
        return survey(local_shards(tensors), known, is_backed, quick)._replace(of_shards=True)
    pointers = _each(Tensor.data_ptr, tensors, 0)
    addresses = array("Q", pointers).tobytes()
    if quick and known is not None and addresses == known.addresses:
        return known
    sizes = list(map(Tensor.numel, tensors))
    getters: list[Any] = [type, attrgetter("dtype"), Tensor.get_device]
    layout = [sizes, *(list(map(getter, tensors)) for getter in getters)]
    # A negated view is half of a complex tensor, so with more than one element it has gaps.
    has_opaque = (0 in pointers and any(compress(sizes, map(not_, pointers)))) or (
        1 in sizes and any(x.is_neg() for x, size in zip(tensors, sizes) if size == 1)
    )
    layout += [_each(Tensor.stride, tensors, ()), _each(_is_backed, tensors, True)]
    return Survey(addresses, layout, has_opaque)


def require_memory(tensors: Iterable[Tensor]) -> None:
    """A survey's layout changes when this does, so it need only be called for a new one."""
    for tensor in local_shards(list(tensors)):
        if has_plain_storage(tensor) and not _is_backed(tensor):
            raise RuntimeError(
                f"a tensor of shape {tuple(tensor.shape)} has only "
                f"{tensor.untyped_storage().nbytes()} bytes of storage: its memory was freed or "
                "shrunk, as FSDP and offloading do. Bring each parameter, its gradient and its "
                "state back before the step."
            )


def _is_backed(tensor: Tensor) -> bool:
    """Whether the storage reaches to the tensor's last element."""
    extent = tensor.numel()
    if extent == 0 or tensor._is_zerotensor():
        return True
    if not tensor.is_contiguous():
        extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return (tensor.storage_offset() + extent) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def same_objects(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def values_of(dicts: list[dict[Any, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, dicts)))


def hold_same_values(dicts: list[dict[Any, Any]], values: list[Any]) -> bool:
    return same_objects(values_of(dicts), values)


def attributes(items: list[Any], name: str, for_none: Any = None) -> list[Any]:
    return [for_none if value is None else value for value in map(attrgetter(name), items)]


def any_attribute(items: list[Any], name: str) -> bool:
    """Whether that attribute of some item is not None."""
    return any(map(is_not, map(attrgetter(name), items), repeat(None)))


def set_attributes(
    items: list[Any], name: str, values: Sequence[Any] | None, for_none: Any = None
) -> None:
    """Gives each item its own value, or every one None. `for_none` stands for None there."""
    for item, value in zip(items, values or repeat(None)):
        setattr(item, name, None if value is for_none else value)


def leaves_of(tensor: Tensor) -> list[Tensor]:
    """The leaves that a backward pass from `tensor` would give gradients, as far as they show."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    return leaves_behind(tensor.grad_fn)


def leaves_behind(root: Any) -> list[Tensor]:
    nodes, seen, leaves = [root], {root, None}, []
    for node in nodes:
        edges = node.next_functions
        if not edges and hasattr(node, "variable"):
            leaves.append(node.variable)
        for following, _ in edges:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return leaves


def versions(tensors: list[Tensor]) -> list[int]:
    return attributes(tensors, "_version")


def overlapping(starts: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The indices of ranges without which none would overlap. Both lists are 64-bit buffers."""
    found, end = [], 0
    for index in sorted(compress(range(len(sizes)), sizes), key=starts.__getitem__):
        if starts[index] < end:
            found.append(index)
        else:
            end = starts[index] + sizes[index]
    return found


IN_PYTHON = {
    function.__name__: function
    for function in (
        *(same_objects, hold_same_values, versions, overlapping),
        *(attributes, any_attribute, set_attributes, leaves_behind),
    )
}
"""The passes that the native module replaces, name for name, where it was built."""

if _native is not None:
    globals().update({name: getattr(_native, name) for name in IN_PYTHON})


def _bump_each(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)


bump_versions: Callable[[Sequence[Tensor]], None] = (
    torch.autograd.graph.increment_version if torch.__version__ >= "2.5" else _bump_each
)
"""Tells autograd about a write through raw pointers."""


def has_plain_storage(tensor: Tensor) -> bool:
    """False for sparse tensors and for wrappers such as DTensor."""
    return (
        tensor.layout is torch.strided
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not tensor.is_meta
    )


def is_lazy(tensor: Tensor) -> bool:
    """Whether torch has put off making its values: a zero without memory, or a negated view."""
    return tensor._is_zerotensor() or tensor.is_neg()


def _each(read: Callable[[Tensor], Any], tensors: Sequence[Tensor], otherwise: Any) -> list[Any]:
    try:
        return list(map(read, tensors))
    except RuntimeError:
        return [read(tensor) if has_plain_storage(tensor) else otherwise for tensor in tensors]
