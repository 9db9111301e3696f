"""What amp must do for torch's DistributedDataParallel, whichever of the two came first."""

from __future__ import annotations

import gc
import warnings
from typing import Iterable
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import Module, register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ..combine._ranks import Group, broadcast, has_group, has_peers, require_same
from ..gradients._masters import Masters, link_of, links_of

_UNREBUILDABLE = (
    "a DistributedDataParallel with its own process group, a communication hook or "
    "delay_all_reduce_named_params"
)

_wrappers_made = 0
_watch: RemovableHandle | None = None
_manual: WeakKeyDictionary[object, set[int]] = WeakKeyDictionary()


def watch_for_wrappers() -> None:
    global _watch
    _watch = _watch or register_module_module_registration_hook(_note_wrapper)


def stop_watching() -> None:
    global _watch
    if _watch is not None:
        _watch.remove()
        _watch = None


def _note_wrapper(parent: Module, name: str, child: Module) -> None:
    global _wrappers_made
    _wrappers_made += isinstance(parent, DistributedDataParallel)


def wrappers_of(weights: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """A module does not know what wraps it, so a distributed run searches the heap."""
    ids = set(map(id, weights)) if has_group() else set()
    if not ids:
        return []
    gc.collect()
    found = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
    return [
        x for x in found if hasattr(x, "reducer") and not ids.isdisjoint(map(id, x.parameters()))
    ]


def _can_rebuild(wrapper: DistributedDataParallel) -> bool:
    hooked = any(getattr(wrapper, x, None) for x in ("_comm_hooks", "_delay_all_reduce_params"))
    return wrapper.process_group is dist.group.WORLD and not hooked


def check_rebuildable(wrapper: DistributedDataParallel) -> None:
    if not _can_rebuild(wrapper):
        raise RuntimeError(
            f"the model is already wrapped in {_UNREBUILDABLE}, which would stop averaging once "
            "the weights are cast. Call amp.initialize before wrapping the model."
        )


def rebuild(wrapper: DistributedDataParallel) -> None:
    """The reducer hooks the weights as they were, and falls silent when their dtype changes."""
    if _can_rebuild(wrapper):
        wrapper.__setstate__(wrapper.__getstate__())
    else:
        warnings.warn(
            f"the weights changed dtype under {_UNREBUILDABLE}, so it no longer averages. "
            "Wrap the model again.",
            stacklevel=3,
        )


def note_manual_averaging(reducer: object, weights: list[Tensor]) -> None:
    """`reducer` averages these weights' gradients, but perhaps only after amp has checked them."""
    global _wrappers_made
    _wrappers_made += 1
    _manual[reducer] = set(map(id, weights))


class Wrappers:
    """The DDP wrappers round one optimizer's weights.

    Attributes:
        own_grads: the gradients are views of their buckets.
    """

    def __init__(self) -> None:
        self.own_grads = False
        self._groups: list[Group] = []
        self._uninformed: list[Group] = []
        self._found: WeakSet[DistributedDataParallel] = WeakSet()
        self._searched_at = -1
        self._weights: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._found)

    def meet(self, weights: list[Tensor]) -> bool:
        """Looks for wrappers if any may be new, and returns whether there were."""
        if (self._searched_at == _wrappers_made and weights is self._weights) or not has_peers():
            return False
        served = set(map(id, self._weights))
        self._searched_at, self._weights = _wrappers_made, weights
        new = [wrapper for wrapper in wrappers_of(weights) if wrapper not in self._found]
        self._found.update(new)
        self.own_grads = any(wrapper.gradient_as_bucket_view for wrapper in self._found)

        ids, owners = set(map(id, weights)), _owners(self._found)
        groups = dict.fromkeys(owners[id(w)] for w in weights if id(w) in owners)
        self._groups = list(groups)
        self._uninformed = [] if len(groups) == 1 and ids <= set(owners) else list(groups)
        if any(not ids.isdisjoint(averaged) for averaged in _manual.values()):
            self._uninformed.append(None)

        # DDP's opening broadcast carried only the weights, so the masters' low bits still differ.
        served.difference_update(_owners(new))
        fresh = [weight for weight in weights if id(weight) not in served]
        for group in groups:
            _broadcast_masters([w for w in fresh if owners.get(id(w)) is group], group)
        return bool(new)

    def uninformed(self) -> list[Group]:
        """The groups whose ranks might not find this rank's inf in their own gradients."""
        in_no_sync = any(not wrapper.require_backward_grad_sync for wrapper in self._found)
        return self._uninformed + (self._groups if in_no_sync and self.await_reduction() else [])

    def await_reduction(self) -> bool:
        """Whether the last backward was kept to this rank, as it is under `no_sync`."""
        return any(not wrapper.require_forward_param_sync for wrapper in self._found)


def _owners(wrappers: Iterable[DistributedDataParallel]) -> dict[int, Group]:
    """The group that averages each weight, by the weight's id."""
    return {
        id(weight): wrapper.process_group
        for wrapper in wrappers
        for name, weight in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }


def broadcast_weights(weights: list[Tensor], group: Group = None) -> None:
    """Gives every rank the weights of the first, and any masters that they have."""
    if weights:
        require_same(weights, "the parameters", group)
        broadcast([weight for weight in weights if link_of(weight) is None], group)
        _broadcast_masters(weights, group)


def _broadcast_masters(weights: list[Tensor], group: Group) -> None:
    masters = Masters(links_of(weights))
    masters.adopt_weights()
    broadcast(masters.tensors, group)
    masters.mark_equal()
    with torch.no_grad():  # through `.data`, since a forward pass may have saved the weights
        for weight, master in zip(masters.weights, masters.tensors):
            weight.data.copy_(master)
