"""Exchanges an optimizer's weights for their masters, and back."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, DefaultDict, Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..optimizers._state import MASTER
from ..weights._master import Separate, make_separate, separate_of
from ..weights._masters import Masters
from ._copies import keep_narrow
from ._state_dict import narrowed


class _State(DefaultDict[Tensor, Any]):
    """An optimizer's state, where a model's weight finds the entry of its master."""

    def __missing__(self, param: Tensor) -> Any:
        key = master_of(param)
        return super().__missing__(param) if key is param else self[key]

    def __contains__(self, param: Any) -> bool:
        return super().__contains__(param) or super().__contains__(master_of(param))

    def get(self, param: Tensor, default: Any = None) -> Any:
        return super().get(param, super().get(master_of(param), default))


def master_of(param: Tensor) -> Tensor:
    """The master weight that an optimizer updates for `param`, or `param` if it has none."""
    master = separate_of(param)
    return master.param if master else param


def watch_loads(optimizer: Optimizer) -> list[RemovableHandle]:
    """Hooks `load_state_dict`, which makes a new `state`, and may bring an optimizer's own masters.

    Those give their low bits to the weights that are their rounding, now or when the model's state
    dict is loaded next.
    """
    brought: list[Tensor | None] = []

    def before(_: Optimizer, saved: dict[str, Any]) -> None:
        keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
        brought[:] = [saved["state"].get(key, {}).get(MASTER) for key in keys]

    def after(optimizer: Optimizer) -> None:
        _let_weights_find_state(optimizer)
        params = (param for group in optimizer.param_groups for param in group["params"])
        for master, values in zip(map(separate_of, params), brought):
            if master is not None and values is not None:
                master.take_low_bits(values)
        brought.clear()

    _let_weights_find_state(optimizer)
    return [
        optimizer.register_load_state_dict_pre_hook(before),
        optimizer.register_load_state_dict_post_hook(after),
    ]


def _let_weights_find_state(optimizer: Optimizer) -> None:
    if type(optimizer.state) is defaultdict:
        optimizer.state = _State(dict, optimizer.state)


def swap_in_masters(optimizer: Optimizer, groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    """Puts masters in place of the 16-bit weights of these groups, with their state.

    Returns the frozen weights that came in 16 bits, such as a LoRA's base. They need none yet.
    """
    frozen = []
    for group in groups:
        params = group["params"]
        for index, param in enumerate(params):
            master = separate_of(param)
            if master is None and param.is_floating_point() and param.element_size() < 4:
                if param.requires_grad or param in narrowed:
                    master = make_separate(param)
                else:
                    frozen.append(param)
            if master is not None and param is not master.param:
                params[index] = master.param
                move_state(optimizer, param, master.param)
    return frozen


def swap_out_masters(optimizer: Optimizer) -> None:
    if isinstance(optimizer.state, _State):
        optimizer.state = defaultdict(dict, optimizer.state)
    for group in optimizer.param_groups:
        params = group["params"]
        for index, param in enumerate(params):
            master = separate_of(param)
            if master is not None and param is master.param:
                params[index] = master.weight()
                if param in optimizer.state:
                    optimizer.state[params[index]] = optimizer.state.pop(param)


def move_state(optimizer: Optimizer, old: Tensor, new: Tensor) -> None:
    """Hands `old`'s state to `new`, in `new`'s dtype."""
    if old in optimizer.state.keys():  # noqa: SIM118 (`_State` would find its master's)
        entry = optimizer.state[new] = optimizer.state.pop(old)
        for key, value in entry.items():
            if key != "step" and isinstance(value, Tensor) and value.is_floating_point():
                entry[key] = value.to(new.dtype)


def state_for_copying(state: dict[str, Any], masters: Masters) -> dict[str, Any]:
    """An optimizer's `__getstate__`, so that a copy made with the model stays tied to it.

    The copy holds the copied weights, and finds their masters when it comes under amp.
    """
    masters.adopt_weights()
    weights = dict(zip(masters.tensors, masters.weights))
    groups = [
        {**group, "params": [weights.get(param, param) for param in group["params"]]}
        for group in state["param_groups"]
    ]
    entries = {weights.get(param, param): entry for param, entry in state["state"].items()}
    links = _Relink(masters.weights, [master.values for master in masters.records])
    return {**state, "param_groups": groups, "state": defaultdict(dict, entries), "_links": links}


class _Relink:
    """Links weights and masters as it is unpickled. Stored optimizers name `_relink`: keep it."""

    def __init__(self, weights: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
        self._arguments = weights, masters

    def __reduce__(self) -> Any:
        return _relink, self._arguments


def _relink(weights: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    keep_narrow(weights)
    for weight, master in zip(weights, masters):
        Separate(weight, master)
