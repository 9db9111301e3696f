"""Reads and writes weights and state at full precision, wherever and however they are kept."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..dispatch._shards import is_distributed
from ..dispatch.formats import of_codes
from ..weights._master import OnHost, Separate, master_of, separate_of
from . import _state
from ._checkpoint import STORAGE
from ._state import MASTERS, REMAINDERS
from ._storage import form_of, full_precision

if TYPE_CHECKING:
    from ._engine import FusedOptimizer


class Index:
    """Finds a parameter in `param_groups`. It looks through them again only after an edit."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int]] = {}

    def find(self, groups: Sequence[dict[str, Any]], param: Tensor) -> dict[str, Any] | None:
        """The group that has `param`."""
        with suppress(LookupError):
            group, place = self._places[id(param)]
            if groups[group]["params"][place] is param:
                return groups[group]
        self._places = {
            id(x): (group, place)
            for group, members in enumerate(groups)
            for place, x in enumerate(members["params"])
        }
        return groups[self._places[id(param)][0]] if id(param) in self._places else None


def read(weight: Tensor, entry: Mapping[str, Any]) -> Tensor:
    master = master_of(weight)
    if isinstance(master, (Separate, OnHost)):
        return master.read().clone()
    # The low bits of a weight that has been resized since no longer belong to it.
    fitting = {
        key: entry[key] for key in MASTERS if key in entry and entry[key].shape == weight.shape
    }
    return _state.full_value(fitting, weight)


@torch.inference_mode(False)
@torch.no_grad()
def write(optimizer: FusedOptimizer, weight: Tensor, value: Tensor) -> None:
    param, master, groups = weight, separate_of(weight), optimizer.param_groups
    group = optimizer._index.find(groups, weight if master is None else master.param)
    if group is not None and master is not None:
        param = master.param
    group = group or optimizer._index.find(groups, weight)
    if group is None:
        raise ValueError(f"this weight is in none of the {type(optimizer).__name__}'s groups")
    key, param = param, optimizer._home_of(param)
    _write(optimizer, group, key, param, master, value.to(param.device))
    if param is not key:
        weight.copy_(param)


def _write(
    optimizer: FusedOptimizer,
    group: dict[str, Any],
    key: Tensor,
    param: Tensor,
    master: Separate | None,
    value: Tensor,
) -> None:
    form = form_of(optimizer.storage, param)
    if form.remainder is not None and master is None:
        entry = optimizer.state[key]
        if key.requires_grad:  # a distributed checkpoint loads only what a nonempty state has
            entry.setdefault("step", 0)
        _state.master_in_form(entry, param, form, create=True)
        _state.write_weight(param, entry[REMAINDERS[param.dtype]], value)
        for slot in optimizer.slots_for(group) if "step" in entry else ():
            _state.fill(entry, param, form, optimizer.rule_for(group), slot)
        return
    for name in REMAINDERS.values() if optimizer._has_fp32_master(param) else MASTERS:
        optimizer.state.get(key, {}).pop(name, None)
    if master is not None:
        master.write(value)
        return
    param.copy_(value)
    if optimizer._has_fp32_master(param):
        _state.master_of(param, optimizer.state[key]).copy_(value)


@torch.inference_mode(False)
def remainder_of(optimizer: FusedOptimizer, weight: Tensor) -> Tensor | None:
    form = form_of(optimizer.storage, weight)
    if form.remainder is None:
        return None
    entry = optimizer.state[weight]
    _state.master_in_form(entry, weight, form, create=True)
    return entry[REMAINDERS[weight.dtype]]


def model_state_dict(model: nn.Module, state: Mapping[Tensor, Any]) -> dict[str, Any]:
    """A tied weight is converted once, and stays tied."""
    weights, done = dict(model.named_parameters(remove_duplicate=False)), {}
    saved = model.state_dict(keep_vars=True)
    for name, value in saved.items():
        source = weights.get(name, value)
        if isinstance(source, Tensor):
            if id(source) not in done:
                wide = read(source, state.get(source, {})) if source.is_floating_point() else source
                done[id(source)] = source, _on_host(wide.detach())
            saved[name] = done[id(source)][1]
    return saved


def widen(saved: dict[str, Any]) -> dict[str, Any]:
    """Turns a state dict of any storage into one of torch's, in place."""
    for group in saved["param_groups"]:
        group.pop(STORAGE, None)
        for key in filter(saved["state"].__contains__, group["params"]):
            entry = saved["state"].pop(key)
            names = _state.slot_names(entry) - {"step", *MASTERS}
            if names and entry.get("step", 1):
                slots = {name: _wide_slot(entry, name) for name in sorted(names)}
                saved["state"][key] = {"step": entry["step"], **slots}
    return saved


def without_codes(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict's entry whose 8-bit slots are decoded, so that elements can be moved."""
    return {
        name: entry[name] if name in entry else _wide_slot(entry, name)
        for name in _state.slot_names(entry)
    }


def _wide_slot(entry: Mapping[str, Any], name: str) -> Any:
    stored = _state.find(entry, name)
    if stored is None or not isinstance(stored.codes, Tensor):
        return entry[name]
    like = stored.codes
    if not is_distributed(like):
        like = torch.empty((), dtype=like.dtype, device="cpu").expand(like.shape)
    format = of_codes(full_precision(like.dtype))
    return _state.in_form(stored, like, form_of(None, like), format, copy=True).codes


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if is_distributed(tensor) else tensor.cpu()
