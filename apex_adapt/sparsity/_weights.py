"""Reads and writes weights at the full precision in which amp or an optimizer keeps them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..gradients._masters import Masters, link_of, publish
from ..optimizers._fp32 import without_codes
from ..optimizers._state import MASTER


@torch.no_grad()
def read(weight: Tensor, optimizers: Sequence[Optimizer]) -> Tensor:
    """It may be the weight itself, or its master, so it is not to be written to."""
    if link := link_of(weight):
        Masters([link]).adopt_weights()
        return link.master.detach()
    masters = _own_masters(weight, optimizers)
    if masters:
        return masters[0].where(masters[0].to(weight.dtype) == weight, weight)
    return weight.detach()


@torch.no_grad()
def write(weight: Tensor, values: Tensor, optimizers: Sequence[Optimizer]) -> None:
    if link := link_of(weight):
        Masters([link]).adopt_weights()
        link.master.copy_(values)
        publish([link])
        return
    for tensor in (weight, *_own_masters(weight, optimizers)):
        tensor.copy_(values)


@torch.no_grad()
def apply_masks(weights: Sequence[Tensor], masks: Sequence[Tensor], optimizer: Optimizer) -> None:
    """Masks the masters too, as one that rounds to zero would not show its weight's change."""
    mastered = {link: mask for link, mask in zip(map(link_of, weights), masks) if link}
    if mastered:
        for master, mask in zip(Masters(list(mastered)).values().tensors, mastered.values()):
            master.mul_(mask)
    for weight, mask in zip(weights, masks):
        for tensor in (weight, *_own_masters(weight, [optimizer])):
            tensor.mul_(mask)


def edit_state(optimizer: Optimizer, edit: Callable[[Tensor, dict[str, Any]], Any]) -> None:
    """Replaces each weight's state by `edit(weight, state)`. None starts it afresh."""
    if not any(optimizer.state.values()):
        return
    saved = optimizer.state_dict()
    keys = (key for group in saved["param_groups"] for key in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    edited = {
        key: edit(_weight_of(param), without_codes(saved["state"][key]))
        for key, param in zip(keys, params)
        if key in saved["state"]
    }
    state = {key: entry for key, entry in edited.items() if entry is not None}
    optimizer.load_state_dict({**saved, "state": state})


def _weight_of(param: Tensor) -> Any:
    link = link_of(param)
    return link.weight() if link else param


def _own_masters(weight: Tensor, optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Those of `master_weights=True`."""
    states = [optimizer.state.get(weight, {}) for optimizer in optimizers]
    return [state[MASTER] for state in states if MASTER in state]
