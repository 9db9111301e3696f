"""Cuts whole tensors' optimizer state into this rank's pieces, and joins the pieces again.

Shards end where groups of 8-bit codes do, so neither direction changes a bit.
"""

from __future__ import annotations

from typing import Any, Collection, Mapping, Sequence

import torch
from torch import Tensor

from ..dispatch.rules import Rule
from ..optimizers import _state
from ..optimizers._state import MASTERS, SCALES, Entry, Stored
from ..optimizers._storage import Form, Storage, form_of
from ..reduce._shards import Shards


def unit_of(storage: Storage | None, weight: Tensor) -> int:
    """A weight may be cut only at multiples of this many elements."""
    form = form_of(storage, weight)
    return form.width if form.has_scales else 1


def form_of_piece(storage: Storage | None, shards: Shards, row: int) -> Form:
    form, groups = form_of(storage, shards.weights[row], row), shards.groups_of(row)
    place = form.place and form.place._replace(first=shards.range_of(row).start % 2**32)
    return form._replace(place=place, scales_shape=(groups.stop - groups.start,))


def cut(
    storage: Storage | None, rule: Rule, shards: Shards, row: int, whole: Mapping[str, Any]
) -> Entry:
    """A slot whose format changes is converted first, while its groups are whole."""
    entry, weight = dict(whole), shards.weights[row]
    form = form_of(storage, weight)
    for name in (*rule.slots, *MASTERS):
        stored = _state.find(entry, name, f"saved {name} of parameter {row}")
        if stored is None:
            continue
        _state.require_fit(stored, weight, form, f"saved {name} of parameter {row}")
        format = form.format_of(rule, name)
        if name not in MASTERS and (format.has_scales or stored.scales is not None):
            like = torch.empty(weight.shape, dtype=torch.uint8, device=stored.codes.device)
            stored = _state.in_form(stored, like, form, format)
        scales = stored.scales
        if scales is not None:
            scales = scales.reshape(-1)[shards.groups_of(row)].to(weight.device, copy=True)
        _state.put(entry, name, Stored(shards.cut(row, stored.codes), scales))
    return entry


def join(
    shards: Shards, entries: Sequence[Entry], keep: bool, only: Collection[str] | None = None
) -> dict[int, Entry]:
    """Whole entries on the host, from one for each piece. Without `keep` it only sends."""
    names = {name for entry in entries for name in entry if only is None or name in only}
    whole = {row: dict(entry) for row, entry in enumerate(entries) if names & entry.keys()}
    for name in sorted(names - {"step"}):
        parts = [entry.get(name) for entry in entries]
        if name.endswith(SCALES):
            for row, scales in shards.join_scales(parts).items():
                whole[row][name] = scales.view(form_of(None, shards.weights[row]).scales_shape)
        else:
            for row, value in shards.join(parts, keep).items():
                whole[row][name] = value
    return whole
