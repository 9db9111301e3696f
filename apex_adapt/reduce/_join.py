"""After DDP's `join()`, every rank carries on from the one that trained longest.

torch evens out only the weights. The masters, the loss scale and the optimizer's state would
differ, and from then on the ranks would take different steps.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .. import _torch
from ..combine._ranks import broadcast, talking
from ..gradients._arrivals import owners_of
from ..gradients._gradients import Gradients, live_gradients
from ..weights._master import low_bits_of, separates_of


def even_out_after_join(wrapper: Any) -> None:
    vars(wrapper)["_sync_final_model"] = _SyncFinalModel(wrapper)


class _SyncFinalModel:
    """The wrapper's method. A cycle would keep its buckets and its process group alive."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.ref(wrapper)

    def __call__(self, is_last_joiner: bool) -> None:
        _sync_final_model(self._wrapper(), is_last_joiner)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SyncFinalModel, (self._wrapper(),)


def _sync_final_model(wrapper: Any, is_last_joiner: bool) -> None:
    weights = list(wrapper.module.parameters())
    for separate in separates_of(weights):
        separate.catch_up()
    type(wrapper)._sync_final_model(wrapper, is_last_joiner)
    group = wrapper.process_group
    source = dist.get_global_rank(group, wrapper._authoritative_rank)
    owners = {owner for weight in weights for owner in owners_of(weight)}
    broadcast(low_bits_of(weights), group, wrapper._authoritative_rank)
    with talking("the state after join()"):
        for optimizer, gradients in live_gradients():
            if gradients in owners:
                _share_state(optimizer, gradients, source, group)


def _share_state(optimizer: Any, gradients: Gradients, source: int, group: Any) -> None:
    """The state goes as an object, since a rank that took no step has none to receive it into."""
    scalers, is_source = gradients.policy.scalers, dist.get_rank() == source
    message: list[Any] = [None, None]
    if is_source:
        state = _torch.tree_map_only(Tensor, Tensor.cpu, optimizer.state_dict())
        message = [state, [scaler.state_dict() for scaler in scalers]]
    dist.broadcast_object_list(message, source, group)
    if not is_source:
        optimizer.load_state_dict(message[0])
        for scaler, saved in zip(scalers, message[1]):
            scaler.load_state_dict(saved)
