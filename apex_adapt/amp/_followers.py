"""Finds the weights that may be a running average of trained ones, as a momentum encoder's are.

Nothing tells those from weights that never change, so the test is wide: it goes by shapes, and not
by classes or paths. Those that come with their twin stay in fp32 from the start, since a compiled
`forward` may update them. The rest, and those that look like the frozen lower blocks of a stack,
are watched, and are 16-bit until something updates them.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..dispatch._walk import has_plain_storage
from ..gradients._arrivals import owners_of
from ..optimizers._engine import is_sharded
from ..optimizers._state import MASTERS
from ..optimizers._storage import HALVES
from ..weights import _watched
from ..weights._master import InOptimizer, Separate, master_of, weights_of
from ..weights._weight import Weight, may_have_grad
from . import _model
from ._admission import keeps_masters
from ._calls import Cast, calls_of
from ._copies import CopiedWeight
from ._state import _amp_state
from ._state_dict import narrowed
from ._swap import move_state

_stepped: WeakSet[Optimizer] = WeakSet()  # with amp or without
_idle = WeakIdKeyDictionary()  # their 16-bit weights that no step has yet found a gradient of


def find(
    models: Sequence[nn.Module], optimizers: Sequence[Optimizer], half: torch.dtype
) -> set[int]:
    """The ids of the untrained fp32 weights with a trained twin. Earlier optimizers count too."""
    optimized = set(map(id, _weights_in([*optimizers, *_amps_optimizers()])))
    modules = [module for model in models for module in model.modules()]
    weights = [pair for module in modules for pair in _shaped(module)]
    trained = {id(x) for x, _ in weights if x.requires_grad and id(x) in optimized}
    shapes = {shape for x, shape in weights if id(x) in trained}
    twins = [x for x, shape in weights if shape in shapes and _is_plain(x)]
    found = {id(x) for x in twins if x.dtype is torch.float32 or x in narrowed}
    if optimizers:  # These are about to be cast, and would get fp32 masters.
        found |= {id(x) for x in twins if x.requires_grad and x.dtype in {*HALVES} - {half}}
    lower = {id(x) for module in modules for x in _below_trained_blocks(module, trained)}
    return found - trained - lower


def watch() -> None:
    """Watches each untrained 16-bit weight of a cast model that has a trained weight's shape."""
    optimized = _weights_in([*_amps_optimizers(), *_stepped])
    trained = [x for x in optimized if _is_trained(x) and not nn.parameter.is_lazy(x)]
    shapes, ids = {x.shape for x in trained}, set(map(id, trained))
    _watched.stop(trained)
    models = [model for setup in _amp_state.setups for model in setup.models] if trained else []
    modules = {x for model in models for x in model.modules() if isinstance(calls_of(x), Cast)}
    holders: dict[Tensor, WeakSet[nn.Module]] = {}
    for module in modules:
        for weight in module.parameters():
            if id(weight) not in ids and _may_watch(weight) and weight.shape in shapes:
                holders.setdefault(weight, WeakSet()).add(module)
    for twin, its_holders in holders.items():
        # One that may yet be trained is spared a change of dtype for a clamp or a restore.
        needs_scaling = twin.requires_grad and twin in _idle
        _watched.watch(twin, partial(_follow, its_holders), needs_scaling)


def before_step(optimizer: Optimizer, has_closure: bool) -> None:
    """Only a step shows what is trained: a student may be outside amp, and a teacher trainable."""

    def is_stepped(weight: Tensor) -> bool:
        return may_have_grad(weight) or (has_closure and weight.requires_grad)

    if optimizer not in _stepped:
        _stepped.add(optimizer)
        weights = [] if is_sharded(optimizer) else _weights_in([optimizer])
        has_grads = any(map(is_stepped, weights))  # A step without any shows nothing.
        idle = [x for x in weights if has_grads and x.dtype in HALVES and not is_stepped(x)]
        _idle.update((weight, True) for weight in idle)
        if idle or optimizer not in _amps_optimizers():
            watch()
    if _watched.watches:
        if stepped := set(map(id, filter(is_stepped, _watched.weights()))):
            for weight in [x for x in _weights_in([optimizer]) if id(x) in stepped]:
                _idle.pop(weight, None)
                _watched.stop([weight])
        _watched.look_for_writes()


def forget_steps() -> None:
    _stepped.clear()
    _idle.clear()


def _follow(holders: WeakSet[nn.Module], weight: Tensor) -> None:
    """An optimizer may have taken the weight up since it was first watched."""
    optimizers = _amps_optimizers()
    if not _may_watch(weight):
        return
    if _is_trained(weight) and id(weight) in map(id, _weights_in(optimizers)):
        return
    master = master_of(weight)
    _model.follow_from_now(weight, holders, any(map(keeps_masters, optimizers)))
    for optimizer in optimizers:  # One holds a master even for a frozen weight.
        if isinstance(master, InOptimizer):
            for name in MASTERS:
                optimizer.state.get(weight, {}).pop(name, None)
        elif isinstance(master, Separate):
            for params in (group["params"] for group in optimizer.param_groups):
                params[:] = [weight if x is master.param else x for x in params]
            move_state(optimizer, master.param, weight)
    for gradients in owners_of(weight):  # They may no longer keep its gradient out of its slot.
        gradients.look_again()


def _is_trained(weight: Tensor) -> bool:
    """Of a weight in an optimizer."""
    return may_have_grad(weight) or (weight.requires_grad and weight not in _idle)


def _may_watch(weight: Tensor) -> bool:
    is_plain = _is_plain(weight) or type(weight) is Weight
    return is_plain and weight.dtype in HALVES and has_plain_storage(weight)


def _amps_optimizers() -> list[Optimizer]:
    return [optimizer for setup in _amp_state.setups for optimizer in setup.optimizers]


def _weights_in(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return weights_of(x for o in optimizers for group in o.param_groups for x in group["params"])


def _shaped(module: nn.Module) -> Iterator[tuple[Tensor, Any]]:
    """A bias goes by its layer's weight too, since its own shape says little."""
    own = dict(module.named_parameters(recurse=False))
    for name, weight in own.items():
        yield weight, (name, weight.shape, own["weight"].shape) if "weight" in own else weight.shape


def _is_plain(weight: Tensor) -> bool:
    """A parameter of another class keeps it, as does one that already has a master to train."""
    kinds = (nn.Parameter, _watched.WatchedWeight)
    return type(weight) in kinds or isinstance(weight, CopiedWeight)


def _below_trained_blocks(module: nn.Module, trained: set[int]) -> list[Tensor]:
    """The lower blocks of a partly frozen stack. A list of two may be a teacher and its student."""
    blocks = list(module.children()) if isinstance(module, (nn.Sequential, nn.ModuleList)) else []
    if len(blocks) > 2 and len(set(map(type, blocks))) == 1:
        for index, block in enumerate(blocks):
            if not trained.isdisjoint(map(id, block.parameters())):
                return [weight for lower in blocks[:index] for weight in lower.parameters()]
    return []
