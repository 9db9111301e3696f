"""Casts the arguments of a model's `forward`. Those that are no activations go by their names."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from ._nested import cast_leaf, map_leaves

# bf16 has no time step 997, and fp16 no price of 70,000. Where a name misleads, the first layer
# or matmul rounds the tensor.
_EXACT = ("label", "labels", "target", "targets", "time", "times", "timestep", "timesteps")
_MASKS = ("mask", "masks")


def cast_input(name: str, value: Any, dtype: torch.dtype) -> Any:
    """The keys and fields inside `value` count as names too."""
    cast, by_name = partial(cast_leaf, dtype=dtype), partial(_cast_by_name, dtype=dtype)
    special = by_name(name)
    return map_leaves(cast, value, by_name) if special is None else map_leaves(special, value)


def _cast_by_name(name: Any, dtype: torch.dtype) -> Callable[[Any], Any] | None:
    if dtype.itemsize >= 4 or not isinstance(name, str):
        return None
    for word in name.split("_")[::-1]:  # The last word decides, as in `target_mask`.
        if word in _MASKS:
            return partial(_cast_mask, dtype=dtype)
        if word in _EXACT or name == "t":
            return _unchanged
    return None


def _unchanged(leaf: Any) -> Any:
    return leaf


def _cast_mask(leaf: Any, dtype: torch.dtype) -> Any:
    """As -inf, a mask's -1e9 would give NaN in a row that is all masked, as padding's is.

    Half the range is left for the scores that it is added to.
    """
    cast = cast_leaf(leaf, dtype)
    is_dense = isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested
    if is_dense and leaf.dtype != cast.dtype:
        return cast.masked_fill(cast.isneginf() & leaf.isfinite(), torch.finfo(dtype).min / 2)
    return cast
