"""Leaves that are not parameters, such as a model's input or a pipeline stage's.

As in apex their gradients stay scaled, so that another backward pass can go on from them. But one
that an optimizer steps is a parameter after all, and from then on each block covers it.
"""

from __future__ import annotations

from typing import Iterable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..dispatch._column import Column
from ..dispatch._router import Scale
from . import _arrivals

_scaled = WeakIdKeyDictionary()  # each input's factor, with its gradient's id and version


def note_scaled(inputs: list[Tensor], inv_scale: Tensor, found_inf: Tensor | None) -> None:
    factor = inv_scale.clone() if found_inf is None else inv_scale.masked_fill(found_inf != 0, 0)
    for leaf in inputs:
        if leaf.grad is not None:
            _scaled[leaf] = factor, (id(leaf.grad), leaf.grad._version)


def make_parameters(tensors: Iterable[Tensor]) -> None:
    """Unscales the gradients of any inputs among these. One that the script has edited stays."""
    for leaf in [tensor for tensor in tensors if tensor in _scaled] if _scaled else ():
        (factor, left), grad = _scaled.pop(leaf), leaf.grad
        _arrivals.watch([leaf])
        if grad is not None and (id(grad), grad._version) == left:
            Scale()(factor, x=Column.of([grad]))
