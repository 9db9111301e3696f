"""Leaves that are not parameters, such as a model's input or a pipeline stage's.

As in apex their gradients stay scaled, so that another backward pass can go on from them. But one
that is in any optimizer is a parameter after all, and each block covers it.
"""

from __future__ import annotations

import gc
from typing import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from ..dispatch import _patches
from ..dispatch._column import Column
from ..dispatch._router import Scale, all_zero
from . import _arrivals

_scaled = WeakIdKeyDictionary()  # each input's factor, with its gradient's id and version


def find_trained() -> None:
    """A tensor does not know its optimizers. The heap is searched once, and new ones then tell."""
    if _patches.added_groups.is_applied:
        return
    for found in gc.get_objects():
        if issubclass(type(found), Optimizer):
            for group in vars(found).get("param_groups", ()):
                make_parameters(group["params"])
    _patches.added_groups.apply(make_parameters)


def note_scaled(inputs: list[Tensor], inv_scale: Tensor, found_inf: Tensor | None) -> None:
    factor = inv_scale.clone() if found_inf is None else inv_scale.masked_fill(found_inf != 0, 0)
    for leaf in inputs:
        if leaf.grad is not None:
            _scaled[leaf] = factor, (id(leaf.grad), leaf.grad._version)


@_torch.disable_dynamo
def make_parameters(tensors: Iterable[Tensor]) -> None:
    """Has blocks cover the plain leaves among these, and unscales what earlier ones left."""
    for leaf in tensors:
        if isinstance(leaf, nn.Parameter) or _arrivals.is_watched(leaf):
            continue
        if leaf in _scaled and leaf.grad is not None:
            _unscale(leaf.grad, *_scaled[leaf])
        _scaled.pop(leaf, None)
        _arrivals.watch([leaf])


def _unscale(grad: Tensor, factor: Tensor, left: tuple[int, int]) -> None:
    if (id(grad), grad._version) == left:
        Scale()(factor, x=Column.of([grad]))
    elif not all_zero([grad]):
        raise RuntimeError(
            "a tensor got a scaled gradient in an amp.scale_loss block before it was in any "
            "optimizer, and that gradient has been edited since. Make the optimizer before the "
            "block, wrap the tensor in nn.Parameter, or set its .grad to None."
        )
