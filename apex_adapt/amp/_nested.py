"""Casts the floating tensors inside nested containers, keeping each container's type."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any, Callable

import torch
from torch import Tensor, nn

SCALARS = (type(None), int, float, str)

_Function = Callable[[Any], Any]


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return map_leaves(lambda leaf: cast_leaf(leaf, dtype), value)


def cast_leaf(leaf: Any, dtype: torch.dtype) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.to(dtype) if leaf.is_floating_point() else leaf
    # A batch class of the user's own takes part by offering `to`, as in apex.
    castable = not isinstance(leaf, (type, nn.Module)) and callable(getattr(leaf, "to", None))
    return leaf.to(dtype) if castable else leaf


def map_leaves(function: _Function, value: Any, by_name: _Function | None = None) -> Any:
    """A container in which nothing changes is returned itself; no container is written to.

    `by_name` gets each key and field, and returns another function for that item, or None.
    """
    if isinstance(value, (Tensor, *SCALARS)):
        return function(value)
    if isinstance(value, (tuple, list, deque)):
        items = [map_leaves(function, item, by_name) for item in value]
        unchanged = all(_same(new, old) for new, old in zip(items, value))
        return value if unchanged else _like_sequence(value, items)
    if isinstance(value, Mapping):
        changed = _changed(function, value, by_name)
        return _like_mapping(value, changed) if changed else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        changed = _changed(function, {name: getattr(value, name, None) for name in names}, by_name)
        result = copy.copy(value) if changed else value
        for name, item in changed.items():
            object.__setattr__(result, name, item)  # it may be frozen
        return result
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value)
    return found


def _changed(
    function: _Function, items: Mapping[Any, Any], by_name: _Function | None
) -> dict[Any, Any]:
    changed = {}
    for key, item in items.items():
        other = None if by_name is None else by_name(key)
        new = map_leaves(function, item, by_name) if other is None else map_leaves(other, item)
        if not _same(new, item):
            changed[key] = new
    return changed


def _same(new: Any, old: Any) -> bool:
    return not torch.compiler.is_compiling() and new is old  # the compiler cannot trace `is`


def _like_sequence(original: Any, items: list[Any]) -> Any:
    if isinstance(original, tuple):
        return getattr(original, "_make", type(original))(items)
    result = copy.copy(original)
    for index, item in enumerate(items):
        result[index] = item
    return result


def _like_mapping(original: Any, changed: dict[Any, Any]) -> Any:
    if torch.compiler.is_compiling():  # which cannot trace `copy.copy` of a dict's subclass
        items = {**original, **changed}
        if dataclasses.is_dataclass(original):  # as a ModelOutput of transformers is
            return type(original)(**items)  # type: ignore[misc]
        if not isinstance(original, defaultdict):
            return type(original)(items)
    if not isinstance(original, (dict, UserDict)):
        # Another mapping's shallow copy may share its items with the original.
        return type(original)({**original, **changed})
    result = copy.copy(original)
    for key, item in changed.items():
        result[key] = item
    return result
