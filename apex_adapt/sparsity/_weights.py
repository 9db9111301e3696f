"""Reads and writes weights at the full precision in which amp or an optimizer keeps them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..optimizers._fp32 import without_codes
from ..optimizers._state import MASTER
from ..weights._master import InOptimizer, Master, master_of, separates_of, weights_of
from ..weights._masters import Masters


@torch.no_grad()
def read(weight: Tensor, optimizers: Sequence[Optimizer]) -> Tensor:
    """It may be the weight itself, or its master, so it is not to be written to."""
    if master := _amps_master(weight):
        return master.read()
    masters = _own_masters(weight, optimizers)
    if masters:
        return masters[0].where(masters[0].to(weight.dtype) == weight, weight)
    return weight.detach()


@torch.no_grad()
def write(weight: Tensor, values: Tensor, optimizers: Sequence[Optimizer]) -> None:
    if master := _amps_master(weight):
        master.write(values)
        return
    for tensor in (weight, *_own_masters(weight, optimizers)):
        tensor.copy_(values)


@torch.no_grad()
def apply_masks(weights: Sequence[Tensor], masks: Sequence[Tensor], optimizer: Optimizer) -> None:
    """Masks the masters too, as one that rounds to zero would not show its weight's change."""
    masters, by_weight = Masters(separates_of(weights)), dict(zip(weights, masks))
    for weight, values in zip(masters.weights, masters.values().tensors):
        values.mul_(by_weight[weight])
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
        key: edit(weight, without_codes(saved["state"][key]))
        for key, weight in zip(keys, weights_of(params))
        if key in saved["state"]
    }
    state = {key: entry for key, entry in edited.items() if entry is not None}
    optimizer.load_state_dict({**saved, "state": state})


def _amps_master(weight: Tensor) -> Master | None:
    """A remainder goes with the rest of its optimizer's state."""
    master = master_of(weight)
    return None if isinstance(master, InOptimizer) else master


def _own_masters(weight: Tensor, optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Those of `master_weights=True`."""
    states = [optimizer.state.get(weight, {}) for optimizer in optimizers]
    return [state[MASTER] for state in states if MASTER in state]
