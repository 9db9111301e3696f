"""What amp must do for torch's DistributedDataParallel, whichever of the two came first."""

from __future__ import annotations

import gc
from functools import partial
from typing import Any, Iterable, NoReturn
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..combine._ranks import Group, broadcast, has_group, has_peers, require_same
from ..dispatch import _patches
from ..gradients._reader import any_slot
from ..gradients._reducer import Opening, Reducer, Reduction, Sends
from ..gradients._rows import Rows
from ..gradients._store import GradStore
from ..weights._master import OnHost, low_bits_of, master_of, separates_of
from ._join import even_out_after_join
from ._others import Cover

_UNREBUILDABLE = (
    "a DistributedDataParallel with a communication hook or delay_all_reduce_named_params"
)


class _Known:
    """The wrappers that amp has seen being made, or has found.

    Attributes:
        manual: the ids of the weights of each `parallel.Reducer`.
        version: changes whenever there may be a new wrapper.
    """

    def __init__(self) -> None:
        self.wrappers: WeakSet[DistributedDataParallel] = WeakSet()
        self.manual: WeakKeyDictionary[object, set[int]] = WeakKeyDictionary()
        self.version = 0

    def note(self, wrapper: DistributedDataParallel) -> None:
        self.wrappers.add(wrapper)
        self.version += 1
        even_out_after_join(wrapper)

    def around(self, weights: list[Tensor]) -> list[DistributedDataParallel]:
        ids = set(map(id, weights))
        whole = (wrapper for wrapper in self.wrappers if hasattr(wrapper, "reducer"))
        return [wrapper for wrapper in whole if not ids.isdisjoint(map(id, wrapper.parameters()))]


_known = _Known()


def watch_for_wrappers() -> None:
    _patches.module_registrations.apply(_note_new)


def _note_new(parent: object, *_: object) -> None:
    if isinstance(parent, DistributedDataParallel) and parent not in _known.wrappers:
        _known.note(parent)
        if not hasattr(parent, "reducer"):
            vars(parent)["_ddp_init_helper"] = partial(_finish_constructor, parent)


def _finish_constructor(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Follows the wrapper's opening broadcast, which has carried the weights but no masters."""
    del vars(wrapper)["_ddp_init_helper"]
    _broadcast_masters(_averaged_by(wrapper), wrapper.process_group)
    wrapper._ddp_init_helper(*args, **kwargs)


def wrappers_of(weights: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """A module does not know what wraps it, so one made before `initialize` has to be found.

    The heap is searched only if no wrapper is known, and yet something in torch holds a weight, as
    a wrapper's reducer does.
    """
    listed: list[Any] = list(weights) if has_group() else []
    if not (_known.around(listed) or any(weight._use_count() > 1 for weight in listed)):
        return []
    gc.collect()  # A wrapper that the script has dropped lingers in a reference cycle.
    if not _known.around(listed):
        for found in gc.get_objects():
            if issubclass(type(found), DistributedDataParallel) and found not in _known.wrappers:
                _known.note(found)
    return _known.around(listed)


def _can_rebuild(wrapper: DistributedDataParallel) -> bool:
    return not any(getattr(wrapper, x, None) for x in ("_comm_hooks", "_delay_all_reduce_params"))


def check_rebuildable(wrapper: DistributedDataParallel) -> None:
    if not _can_rebuild(wrapper):
        raise RuntimeError(
            f"the model is already wrapped in {_UNREBUILDABLE}, which would stop averaging once "
            "the weights are cast. Call amp.initialize before wrapping the model."
        )


def rebuild(wrapper: DistributedDataParallel) -> None:
    """The reducer hooks the weights as they were, and falls silent when their dtype changes."""
    if _can_rebuild(wrapper):
        # `__getstate__` takes only the default group, but `__setstate__` takes any.
        group, vars(wrapper)["process_group"] = wrapper.process_group, dist.group.WORLD
        wrapper.__setstate__({**wrapper.__getstate__(), "process_group": group})
    else:
        wrapper.register_forward_pre_hook(_refuse_forward)


def _refuse_forward(*_: object) -> NoReturn:
    raise RuntimeError(
        f"amp.reset() changed the weights' dtype under {_UNREBUILDABLE}, so it can no longer "
        "average their gradients. Wrap its `module` again."
    )


def note_manual_averaging(reducer: object, weights: list[Tensor]) -> None:
    """`reducer` averages these weights' gradients, but perhaps only after amp has checked them."""
    _known.manual[reducer] = set(map(id, weights))
    _known.version += 1


class TorchDDP(Reducer):
    """Leaves the averaging to whatever wrappers there are round one optimizer's weights."""

    def __init__(self) -> None:
        self.wrappers: WeakSet[DistributedDataParallel] = WeakSet()
        self._groups: list[Group] = []
        self._flag_groups: list[Group] = []
        self._weights: list[Tensor] = []
        self._others: list[Tensor] = []  # the wrappers' other weights, if a rank may not use them
        self._cover = Cover()
        self._version = -1  # of `_known`, when `_weights` were looked up

    def replicas(self) -> list[Group]:
        return [] if self._flag_groups else self._groups

    def follow(self, store: GradStore) -> None:
        if store.weights is not self._weights:
            wrappers_of(store.weights)

    def prepare(self, store: GradStore) -> bool:
        weights, owned_grads = store.weights, self.owns_grads
        if self._version != _known.version or weights is not self._weights:
            if has_peers():
                self._meet(weights, wrappers_of(weights) if _known.around(weights) else [])
            self._version, self._weights = _known.version, weights
        return self.owns_grads != owned_grads

    def sends(self, wanted: bool) -> Sends:
        """torch's wrapper has decided in its forward pass, and apex's decides in backward."""
        if not self._groups:
            return Sends.NO
        flags = [
            (x.require_forward_param_sync, x.require_backward_grad_sync) for x in self.wrappers
        ]
        if not any(map(any, flags)):
            return Sends.NO
        return Sends.YES if all(map(all, flags)) else Sends.MAYBE

    def begin(self, opening: Opening) -> None:
        if self._others and self.sends(True) is not Sends.NO:
            self._cover.begin(opening.loss, [x for x in self._others if x.requires_grad])

    def end(self, complete: bool) -> None:
        if self._others:
            self._cover.end()

    def reduction(self, rows: Rows) -> Reduction:
        groups = [*self._flag_groups, *rows.shard_groups]
        held_back = bool(rows.shard_groups) and not any_slot(rows.weights)  # FSDP2 sets no `.grad`.
        if self._groups and not all(x.require_forward_param_sync for x in self.wrappers):
            held_back = True
            if not all(x.require_backward_grad_sync for x in self.wrappers):  # Still in `no_sync`.
                groups += self._groups
        return Reduction(groups, held_back)

    def _meet(self, weights: list[Tensor], found: list[DistributedDataParallel]) -> None:
        self.wrappers.update(found)
        self.owns_grads = any(wrapper.gradient_as_bucket_view for wrapper in self.wrappers)

        ids = set(map(id, weights))
        owners = {id(w): x.process_group for x in self.wrappers for w in _averaged_by(x)}
        uneven = (wrapper for wrapper in self.wrappers if wrapper.find_unused_parameters)
        self._others = [w for wrapper in uneven for w in _averaged_by(wrapper) if id(w) not in ids]
        self._groups = list(dict.fromkeys(owners[id(w)] for w in weights if id(w) in owners))
        # An inf travels with the gradients only if one group averages them all.
        self._flag_groups = [] if len(self._groups) == 1 and ids <= set(owners) else [*self._groups]
        if any(not ids.isdisjoint(averaged) for averaged in _known.manual.values()):
            self._flag_groups.append(None)


def _averaged_by(wrapper: DistributedDataParallel) -> list[Tensor]:
    ignored = wrapper.parameters_to_ignore
    return [weight for name, weight in wrapper.module.named_parameters() if name not in ignored]


def broadcast_weights(weights: list[Tensor], group: Group = None) -> None:
    """Gives every rank the weights of the first, and any masters that they have."""
    if weights:
        require_same(weights, "the parameters", group)
        for master in separates_of(weights):
            master.catch_up()
        broadcast(weights, group)
        _broadcast_masters(weights, group)


def _broadcast_masters(weights: list[Tensor], group: Group) -> None:
    broadcast(low_bits_of(weights), group)
    for master in map(master_of, weights):
        if isinstance(master, OnHost):  # They go one by one, to spare the device's memory.
            value = master.read().clone()
            broadcast([value], group)
            master.write(value)
