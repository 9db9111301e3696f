"""Reorders a model's channels, so that its large weights do not compete within a group of four."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, Dict, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..optimizers._ema import averages_of
from . import _weights
from ._channels import Untraceable, reorderable_sets
from ._search import best_order

_Orders = Dict[int, Tensor]  # of one tensor, by dimension


@torch.no_grad()
def permute_channels(
    model: nn.Module,
    weights: Iterable[Tensor] | None = None,
    optimizers: Sequence[Optimizer] = (),
) -> dict[str, dict[int, list[int]]]:
    """Reorders channels in place, so that 2:4 pruning keeps more and `forward` is unchanged.

    `weights` are those that will be pruned; by default, all. The state of `optimizers` is reordered
    with them, as is any `WeightEMA`. Returns, for each changed parameter or buffer and each
    dimension, the old index of each new position. A model that torch.fx cannot trace is a
    ValueError.
    """
    try:
        sets = reorderable_sets(model)
    except Untraceable as error:
        raise ValueError(
            f"{type(model).__name__}'s channels cannot be permuted: {error}"
        ) from error
    pruned = set(model.parameters() if weights is None else weights)
    orders: dict[Tensor, _Orders] = defaultdict(dict)
    for members in sets:
        consumers = [x for x, dim in members if dim == 1 and x in pruned and x.shape[1] % 4 == 0]
        if not consumers:
            continue
        rows = [_weights.read(x, optimizers).movedim(1, -1).flatten(0, -2) for x in consumers]
        order = best_order(torch.cat([x.abs().float().cpu() for x in rows]))
        if not order.equal(torch.arange(len(order))):
            for tensor, dim in members:
                orders[tensor][dim] = order
    if not orders:
        return {}

    values = {x: _reordered(_weights.read(x, optimizers), by_dim) for x, by_dim in orders.items()}
    for optimizer in optimizers:
        _weights.edit_state(optimizer, partial(_reordered_state, orders))
    for tensor, reordered in values.items():
        _weights.write(tensor, reordered, optimizers)
    for weight, average in averages_of(orders):
        average.copy_(_reordered(average, orders[weight]))
    named = (*model.named_parameters(), *model.named_buffers())
    return {
        name: {dim: order.tolist() for dim, order in orders[x].items()}
        for name, x in named
        if x in orders
    }


def _reordered(tensor: Tensor, orders: _Orders) -> Tensor:
    for dim, order in orders.items():
        if tensor.shape[dim] > 1:  # factored state, as Adafactor's, has one entry for all
            tensor = tensor.index_select(dim, order.to(tensor.device))
    return tensor


def _reordered_state(
    orders: dict[Tensor, _Orders], weight: Tensor, state: dict[str, Any]
) -> dict[str, Any] | None:
    """None for state that is not laid out like the weight, and so cannot be reordered."""
    if weight not in orders:
        return state
    arrays = {name: x for name, x in state.items() if isinstance(x, Tensor) and x.numel() > 1}
    for x in arrays.values():
        if x.dim() != weight.dim() or any(a not in (1, b) for a, b in zip(x.shape, weight.shape)):
            return None
    return {**state, **{name: _reordered(x, orders[weight]) for name, x in arrays.items()}}
