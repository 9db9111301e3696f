"""The loss scale of a schedule, which runs many forward and backward passes in one call."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from ... import amp
from ...amp._state import _amp_state
from ...dispatch import device


@contextmanager
def loss_scale(chunks: Sequence[nn.Module], grad_scaler: Any) -> Iterator[Tensor]:
    """Yields what to multiply each loss by. Under amp, the whole call is one `scale_loss` block.

    Only the last stage has a loss, but every stage has scaled gradients. So each scales a 1.
    """
    one, optimizers = torch.ones((), device=device()), _optimizers_under_amp(chunks)
    if not optimizers:
        yield one if grad_scaler is None else grad_scaler.scale(one)
        return
    if grad_scaler is not None and grad_scaler.is_enabled():
        raise ValueError("amp.initialize scales this model's loss already. Leave grad_scaler out.")
    with amp.scale_loss(one, optimizers) as scale:
        yield scale


def _optimizers_under_amp(chunks: Sequence[nn.Module]) -> list[Any]:
    under_amp = [optimizer for setup in _amp_state.setups for optimizer in setup.optimizers]
    if not under_amp:
        return []
    weights = [weight for chunk in chunks for weight in chunk.parameters()]
    places = {id(amp.master_of(weight)): place for place, weight in enumerate(weights)}

    def first_place(optimizer: Any) -> int:
        params = (param for group in optimizer.param_groups for param in group["params"])
        return min((places.get(id(param), len(weights)) for param in params), default=len(weights))

    # The order must be the same on every rank, which that of a set is not.
    return sorted((x for x in under_amp if first_place(x) < len(weights)), key=first_place)
