"""The state dict of a fused optimizer: torch's layout, with NVIDIA's `group["step"]` beside it."""

from __future__ import annotations

from typing import Any, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from ..dispatch._walk import has_plain_storage
from ..dispatch.rules import RULES
from ._plan import MASTER, state_dtype
from ._steps import STEP_AS_SAVED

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
    ("amsgrad", "bias_correction"),
)
_ANY_RULES_SLOTS = {slot for rule in RULES.values() for slot in rule.slots}


class Slots(NamedTuple):
    """What the saved state of a parameter holds, if it has any."""

    required: Collection[str]
    optional: Collection[str]
    scalar: str | None


def export(state_dict: dict[str, Any], assigned: Mapping[int, int]) -> None:
    """Turns the device's counters into what torch and apex store, in place."""
    state = state_dict["state"]
    for index, group in enumerate(state_dict["param_groups"]):
        keys = [key for key in group["params"] if key in state]
        for name in ("lr", "initial_lr"):
            if isinstance(group.get(name), Tensor):
                group[name] = float(group[name])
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
    is_plain = isinstance(value, Tensor) and has_plain_storage(value)
    if is_plain and value.untyped_storage().nbytes() > value.numel() * value.element_size():
        return value.to("cpu", copy=True)
    return value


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


def restore(
    state_dict: Mapping[str, Any], groups: Sequence[dict[str, Any]], kept: Sequence[Slots]
) -> dict[Any, Any]:
    """Checks the saved state against `groups`, and copies it without rounding it.

    `kept` has an entry for each group. `state_dict["param_groups"]` must be a private copy: the
    marks of `export` are taken out of it.
    """
    state = _unlisted(state_dict, {name for slots in kept for name in slots.required})
    for saved, group, slots in zip(state_dict["param_groups"], groups, kept):
        edited = _was_edited(saved)
        saved.pop(STEP_AS_SAVED, None)
        for key, param in zip(saved["params"], group["params"]):
            entry = {k: v for k, v in state_dict["state"].get(key, {}).items() if v is not None}
            if MASTER not in slots.optional:
                entry.pop(MASTER, None)
            if entry:
                state[param] = _restore_entry(key, entry, param, slots)
                if edited:
                    state[param]["step"] = int(saved["step"])
        if not edited and "step" in saved:  # a torch optimizer may have taken steps since
            counts = (state.get(param, {}).get("step", 0) for param in group["params"])
            saved["step"] = max([saved["step"], *counts])
    return state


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


def _restore_entry(
    key: object, entry: dict[str, Any], param: Tensor, slots: Slots
) -> dict[str, Any]:
    found, needed = set(entry) - {MASTER}, {*slots.required, *filter(None, [slots.scalar])}
    if found & _ANY_RULES_SLOTS.difference(slots.optional) or (found and needed - found):
        raise ValueError(
            f"the saved state of parameter {key} has {sorted(found)}, but this optimizer keeps "
            f"{sorted(needed)}. It comes from another kind of optimizer."
        )
    if slots.scalar in entry:
        entry[slots.scalar] = torch.tensor(
            float(entry[slots.scalar]), dtype=state_dtype(param.dtype)
        )
    for name in filter(entry.__contains__, slots.optional):
        if entry[name].shape != param.shape:
            raise ValueError(
                f"the saved {name} of parameter {key} has shape {tuple(entry[name].shape)}, but "
                f"the parameter has {tuple(param.shape)}. It comes from another model."
            )
        entry[name] = entry[name].detach().to(param.device, state_dtype(param.dtype), copy=True)
    if "step" in entry:
        entry["step"] = int(entry["step"])
    return entry
