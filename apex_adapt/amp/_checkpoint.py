"""Saves and loads the loss scalers, under apex's keys."""

from __future__ import annotations

import gc
import math
import re
import warnings
from collections import OrderedDict
from typing import Any, Mapping

from ._options import checked_scale
from ._state import Setup, _amp_state

_KEY = re.compile(r"(?:earlier(?P<age>\d+)_)?loss_scaler(?P<loss_id>\d+)$")


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The state of the loss scalers, as plain numbers.

    Of the calls of `initialize` whose optimizers are alive, the newest comes first, as
    `loss_scaler0`, ... The others follow, as `earlier1_loss_scaler0`, ...
    """
    saved = OrderedDict() if destination is None else destination
    for age, setup in enumerate(_saved_calls()):
        prefix = f"earlier{age}_" if age else ""
        for index, scaler in enumerate(setup.scalers):
            saved[f"{prefix}loss_scaler{index}"] = scaler.state_dict()
    return saved


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restores the loss scalers, before or after `initialize`. A static scale stays as it is.

    The state also applies to calls of `initialize` that follow, up to the next `scale_loss`.

    Args:
        state_dict: what `amp.state_dict()` returned. Anything else is refused whole.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"got {type(state_dict).__name__}, not a dict. Pass what amp.state_dict() returned."
        )
    by_age: dict[int, dict[int, dict[str, Any]]] = {}
    places, unexpected = {}, []
    for key in state_dict:
        match = _KEY.search(str(key))
        place = match and (int(match["age"] or 0), int(match["loss_id"]))
        if place is None or place in places:
            unexpected.append(key)
        else:
            places[place] = key
    if unexpected:
        raise RuntimeError(
            f"Unexpected key(s) in state_dict: {', '.join(map(repr, unexpected[:5]))}. "
            "Pass what amp.state_dict() returned."
        )
    for (age, loss_id), key in places.items():
        by_age.setdefault(age, {})[loss_id] = _checked(key, state_dict[key])
    _amp_state.loaded = [by_age[age] for age in sorted(by_age)]
    apply_loaded()


def apply_loaded() -> None:
    """Pairs the saved calls with the present ones, newest with newest, and scalers by `loss_id`."""
    if not _amp_state.loaded:
        return
    setups = _saved_calls()
    is_final = len(setups) >= len(_amp_state.loaded)  # otherwise a later call will shift the pairs
    for setup, entries in zip(setups, _amp_state.loaded):
        if is_final and set(entries) != set(range(len(setup.scalers))):
            warnings.warn(
                f"the amp state has {len(entries)} loss scalers, but num_losses is "
                f"{len(setup.scalers)}; only those that both have were loaded",
                stacklevel=3,
            )
        for loss_id, scaler in enumerate(setup.scalers):
            entry = entries.get(loss_id)
            if entry is None:
                continue
            if scaler.dynamic or entry["loss_scale"] == scaler.loss_scale():
                scaler.load_state_dict(entry)
            elif is_final:
                warnings.warn(
                    f"the amp state has a loss scale of {entry['loss_scale']:g}, but this run "
                    f"keeps its static scale of {scaler.loss_scale():g}. To carry on from the "
                    "saved one, pass loss_scale='dynamic' to amp.initialize.",
                    stacklevel=3,
                )


def _saved_calls() -> list[Setup]:
    if len(_amp_state.setups) > 1:
        gc.collect()  # so that which optimizers count as alive does not depend on its timing
    return _amp_state.training_setups()


def _checked(key: str, entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Mapping) or not {"loss_scale", "unskipped"} <= set(entry):
        raise ValueError(f"{key} must hold 'loss_scale' and 'unskipped'; got {entry!r}")
    scale = checked_scale(f"the loss_scale of {key}", entry["loss_scale"])
    try:
        unskipped = float(entry["unskipped"])
    except (TypeError, ValueError, OverflowError, RuntimeError):
        unskipped = math.nan
    if not (unskipped.is_integer() and 0 <= unskipped < 2**63):
        raise ValueError(
            f"'unskipped' of {key} must be a count of steps; got {entry['unskipped']!r}"
        )
    return {"loss_scale": scale, "unskipped": int(unskipped)}
