"""The state dict of a fused optimizer: torch's layout, with NVIDIA's `group["step"]` beside it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ..dispatch._column import ABSENT
from ..dispatch._shards import is_distributed
from ..dispatch._walk import has_plain_storage
from ..dispatch.formats import GROUP
from ..dispatch.rules import RULES, Rule
from . import _impossible, _state
from ._state import MASTER, MASTERS, REMAINDERS, Entry, Stored
from ._steps import STEP_AS_SAVED
from ._storage import HALVES, Form, Storage

STORAGE = "storage"
"""The key under which each saved group of narrow state describes its format."""

_VERSION = 2  # Version 1 is the same, but that it has no negative scales.

# Options that tell one kind of optimizer from another, where their state looks alike. Where there
# are two, either will do.
_TELLTALES = (
    ("betas",),
    ("b1",),
    ("delta",),
    ("grad_averaging",),
    ("norm_type",),
    ("momentum_decay",),
    ("lr_in_momentum",),
    ("ns_steps",),
    ("amsgrad", "bias_correction"),
)
_ANY_RULES_SLOTS = {slot for rule in RULES.values() for slot in rule.slots}


class Slots(NamedTuple):
    """What the saved state of a parameter holds, if it has any."""

    required: Collection[str]
    optional: Collection[str]
    scalar: str | None


class Target(NamedTuple):
    """A parameter that state is loaded for, and how its optimizer keeps that."""

    param: Tensor
    rule: Rule
    slots: Slots
    form: Form
    current: Mapping[str, Any]  # its state until now


class Checked(NamedTuple):
    """A saved entry that fits its target. Its tensors are still the state dict's own."""

    target: Target
    entry: Entry
    own: Collection[str]  # the keys of tensors that are the optimizer's already
    views: Mapping[str, Tensor]  # its slots' places in flat buffers, which are used again


def export(
    state_dict: dict[str, Any], assigned: Mapping[int, int], storage: Storage | None
) -> None:
    """Turns the device's counters into what torch and apex store, in place."""
    state = state_dict["state"]
    for index, group in enumerate(state_dict["param_groups"]):
        keys = [key for key in group["params"] if key in state]
        for name in ("lr", "initial_lr"):
            if isinstance(group.get(name), Tensor):
                group[name] = float(group[name])
        if storage is not None:
            group[STORAGE] = {"version": _VERSION, "group_size": GROUP, **asdict(storage)}
        if "step" in group:
            group["step"] = group[STEP_AS_SAVED] = int(group["step"])
            if assigned.get(index) and not any(map(state.get, keys)):  # none can carry it yet
                del group[STEP_AS_SAVED]
        for key in keys:
            entry = state[key] = {name: _standalone(x) for name, x in state[key].items()}
            count = assigned.get(index, entry.get("step"))
            if entry and count is not None:
                entry["step"] = torch.tensor(float(count), dtype=torch.float32, device="cpu")


def _standalone(value: Any) -> Any:
    """A view would take its whole buffer into a file. Its copy takes no memory of the device."""
    return value.to("cpu", copy=True) if _is_view(value) else value


def _is_view(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and has_plain_storage(value)
    return is_plain and value.untyped_storage().nbytes() > value.numel() * value.element_size()


def _is_in_flat_buffer(value: Any, target: Target) -> bool:
    if target.form.place is not None or not _is_view(value):
        return False
    wanted = target.param.shape, target.param.device, target.form.exact
    return (value.shape, value.device, value.dtype) == wanted


def check_groups(
    saved_groups: Sequence[Mapping[str, Any]],
    groups: Sequence[Mapping[str, Any]],
    defaults: Mapping[str, Any],
) -> None:
    sizes = [[len(group["params"]) for group in side] for side in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"the state dict has parameter groups of sizes {sizes[0]}, but the optimizer has "
            f"{sizes[1]}. Build the optimizer as it was when the state was saved."
        )
    for saved, group in zip(saved_groups, groups):
        for names in _TELLTALES:
            has, may_have, must_have = (side.keys() & names for side in (saved, group, defaults))
            if (has and not may_have) or (must_have and not has):
                raise ValueError(
                    f"the state dict {'has' if has else 'lacks'} the option "
                    f"{min(has or must_have)!r}. It comes from another kind of optimizer."
                )


def starting_steps(state_dict: Mapping[str, Any]) -> dict[int, int]:
    """The counts that were assigned to groups with no state yet, by the index of the group."""
    return {
        index: int(group["step"])
        for index, group in enumerate(state_dict["param_groups"])
        if _was_edited(group) and not any(map(state_dict["state"].get, group["params"]))
    }


def _was_edited(saved_group: Mapping[str, Any]) -> bool:
    return "step" in saved_group and bool(saved_group["step"] != saved_group.get(STEP_AS_SAVED))


def saved_seed(groups: Sequence[Mapping[str, Any]]) -> int | None:
    """The seed of narrow state, after a check of its version; None for other state."""
    format = next((group[STORAGE] for group in groups if STORAGE in group), None)
    if format is None:
        return None
    known = [(version, GROUP) for version in range(1, _VERSION + 1)]
    if (
        not isinstance(format, Mapping)
        or (format.get("version"), format.get("group_size")) not in known
    ):
        raise ValueError(
            f"the state dict has narrow state in the format {format!r}, but this release reads "
            f"versions up to {_VERSION}, with groups of {GROUP}. Upgrade apex-adapt, or save "
            "`fp32_state_dict()` with the one that wrote it."
        )
    return Storage(seed=format.get("seed", -1)).seed


def check(
    state_dict: Mapping[str, Any], targets: Sequence[Sequence[Target]]
) -> tuple[dict[Any, Any], list[Checked]]:
    """Returns the state that belongs to no parameter, and the entries. It copies no tensor.

    `targets` has a list for each group. `state_dict["param_groups"]` must be a private copy: the
    marks of `export` are taken out of it.
    """
    required = {name for group in targets for x in group for name in x.slots.required}
    unlisted, checked = _unlisted(state_dict, required), []
    for saved, group in zip(state_dict["param_groups"], targets):
        edited, counts = _was_edited(saved), []
        was_narrow = saved.pop(STORAGE, None) is not None
        saved.pop(STEP_AS_SAVED, None)
        for key, target in zip(saved["params"], group):
            entry = {k: v for k, v in state_dict["state"].get(key, {}).items() if v is not None}
            if MASTER not in target.slots.optional and target.form.remainder is None:
                entry.pop(MASTER, None)
            if entry:
                _check_entry(key, entry, target)
                if edited:
                    entry["step"] = int(saved["step"])
            if (entry or not was_narrow) and entry.keys().isdisjoint(MASTERS):
                # The low bits then came with the model's own state dict, perhaps just before.
                entry.update((k, x) for k, x in target.current.items() if k in MASTERS)
            if entry:
                own = {name for name, value in entry.items() if value is target.current.get(name)}
                views = {k: x for k, x in target.current.items() if _is_in_flat_buffer(x, target)}
                checked.append(Checked(target._replace(current={}), entry, own, views))
                counts.append(entry.get("step", 0))
        if not edited and "step" in saved:  # a torch optimizer may have taken steps since
            saved["step"] = max([saved["step"], *counts])
    return unlisted, checked


def restore(checked: Checked) -> Entry:
    """Copies an entry into its target's form."""
    (param, rule, slots, form, _), entry, own, views = checked
    for name in slots.optional:
        stored = _state.find(entry, name)
        if stored is not None:
            format, view = form.format_of(rule, name), views.get(name, ABSENT)
            copy = any(key not in own for key in stored.items(name))
            _state.put(entry, name, _state.in_form(stored, param, form, format, view, copy))
    if param.dtype in HALVES and MASTER not in slots.optional:
        _state.master_in_form(entry, param, form, copy=REMAINDERS[param.dtype] not in own)
    else:  # the first step adds a remainder to the weight, which may not have been loaded yet
        for key in filter(entry.__contains__, REMAINDERS.values()):
            entry[key] = entry[key].detach().to(param.device, entry[key].dtype, copy=True)
    return entry


def _unlisted(state_dict: Mapping[str, Any], slots: Collection[str]) -> dict[Any, Any]:
    """The state that belongs to no parameter, which torch lets a client keep."""
    listed = {key for group in state_dict["param_groups"] for key in group["params"]}
    found = {key: value for key, value in state_dict["state"].items() if key not in listed}
    for key, value in found.items():
        if isinstance(value, dict) and value.keys() & slots:
            raise ValueError(
                f"the state dict has a parameter's state under {key!r}, which no group lists. "
                "Give its state the keys that its groups have in 'params'."
            )
    return found


def _check_entry(key: object, entry: Entry, target: Target) -> None:
    """Also turns its numbers into those that the optimizer keeps."""
    slots, form = target.slots, target.form
    found = _state.slot_names(entry) - set(MASTERS)
    needed = {*slots.required, *filter(None, [slots.scalar])}
    if found & _ANY_RULES_SLOTS.difference(slots.optional) or (found and needed - found):
        raise ValueError(
            f"the saved state of parameter {key} has {sorted(found)}, but this optimizer keeps "
            f"{sorted(needed)}. It comes from another kind of optimizer."
        )
    for name in (*slots.optional, *MASTERS):
        what = f"saved {name} of parameter {key}"
        stored = _state.find(entry, name, what)
        if stored is not None:
            _check_stored(stored, name, what, target)
    if slots.scalar in entry:
        entry[slots.scalar] = torch.tensor(float(entry[slots.scalar]), dtype=form.exact)
    if "step" in entry:
        entry["step"] = int(entry["step"])


def _check_stored(stored: Stored, name: str, what: str, target: Target) -> None:
    for tensor in stored.items(name).values():
        if not isinstance(tensor, Tensor) or is_distributed(tensor) != is_distributed(target.param):
            raise ValueError(
                f"the {what} is a {type(tensor).__name__}, but the parameter is a "
                f"{type(target.param).__name__}. To shard or gather state, load it through "
                "torch.distributed.checkpoint."
            )
    _state.require_fit(stored, target.param, target.form, what)
    if name not in REMAINDERS.values():
        _impossible.check_slot(stored, what, name, target.rule)
    if name in REMAINDERS.values() and stored.codes.dtype not in (torch.int16, torch.int8):
        raise ValueError(
            f"the {what} is {stored.codes.dtype}, but must be int16 or int8. Something has cast "
            "the state: keep it as `state_dict()` gives it."
        )
