"""Master weights: a full-precision copy behind each 16-bit weight, kept in step with it both ways.

A write to a master shows in its version counter, and is *published*: rounded into the weight. A
write to a weight may leave no trace, so the weight is *adopted* wherever it is not the rounded
master.
"""

from __future__ import annotations

import warnings
import weakref
from functools import partial
from itertools import compress
from typing import Any, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..dispatch._column import Column, SharedVersion
from ..dispatch._router import Router, Scale
from ..dispatch._walk import bump_versions, has_plain_storage, survey, versions
from ._master_weight import MasterWeight

_NOT_SHOWN = (-1, 0)

_BOTH_WRITTEN = (
    "a model's weight and its master (a state dict's entry, or one of amp.master_params) were both "
    "written to, and the master has replaced the weight. Make all such writes through one of them."
)

_links: dict[int, Link] = {}  # by the id of the weight, and by that of the master
_aliases: weakref.WeakSet[Alias] = weakref.WeakSet()

# A state dict's entries are plain tensors over the masters, so a write to one cannot be foreseen.
_entries: weakref.WeakKeyDictionary[Link, list[weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()

# A plain tensor over a master can be written through `.data`, which no version counter sees. So a
# master that was handed out as one is compared with its checksum, once, before it is next used.
_checksums: weakref.WeakKeyDictionary[Link, Tensor] = weakref.WeakKeyDictionary()


class Counts:
    """How often each has happened in this process, for telling whether it has happened since."""

    steps = 0
    forwards = 0
    relinks = 0


class Link:
    """Ties a master to its weight for as long as the weight lives.

    Attributes:
        version: the master's, when the weight last matched it.
        dtype: the weight's, at that time.
        weight_version: the weight's, when the master was last published.
        shown_at: the step count and the weight's version, when the user was last given the master.
        adopted_at: the count of steps and forwards, and the weight's version, at its last adoption.
    """

    __slots__ = (
        "__weakref__",
        "adopted_at",
        "dtype",
        "master",
        "shown_at",
        "version",
        "weight",
        "weight_version",
    )

    def __init__(self, weight: Tensor, values: Tensor | None = None, listed: bool = True) -> None:
        """The master starts from `values`, or from the weight. `link_of` finds a `listed` link."""
        values = (weight if values is None else values).data
        with torch.inference_mode(False):  # an inference tensor has no version counter
            self.master = MasterWeight(values.to(torch.promote_types(values.dtype, torch.float32)))
        self.version, self.dtype = self.master._version, weight.dtype
        self.weight_version, self.shown_at, self.adopted_at = (
            weight._version,
            _NOT_SHOWN,
            _NOT_SHOWN,
        )
        keys = id(weight), id(self.master)
        self.weight = weakref.ref(weight, partial(_forget, _links, keys))
        self.master.attach(self)
        if listed:
            self.enlist()

    def enlist(self) -> None:
        _links.update(dict.fromkeys((id(self.weight()), id(self.master)), self))
        Counts.relinks += 1

    @property
    def values(self) -> Tensor:
        """The master as a plain tensor, with no catching up."""
        return Tensor.detach(self.master)

    def catch_up(self) -> None:
        """Adopts the weight, unless that has been done since the last step, forward or write."""
        weight, now = self.weight(), Counts.steps + Counts.forwards
        if weight is not None and self.adopted_at != (now, weight._version):
            Masters([self]).adopt_weights()

    def write_weight(self, weight: Tensor) -> None:
        """Rounds the master into the weight, which may have been given another dtype or shape.

        Each element that such a conversion has not otherwise changed keeps its low bits.
        """
        old, is_resized = self.values, self.master.shape != weight.shape
        if is_resized or self.master._version == self.version:
            new = weight.detach().to(old, copy=True)
            if old.dim() == new.dim():
                common = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape))
                rounded = old[common].to(self.dtype).to(weight.dtype)
                new[common] = old[common].where(rounded == new[common], new[common])
            if is_resized:
                self.master.grad, self.master.data = None, new
            else:
                old.copy_(new)
        weight.detach().copy_(self.values)
        self.version, self.dtype, self.shown_at = self.master._version, weight.dtype, _NOT_SHOWN
        self.weight_version = weight._version
        _checksums.pop(self, None)

    def watch_entry(self, entry: Tensor) -> None:
        """For as long as `entry` lives, a forward pass adopts any visible write to the weight."""
        _entries[self] = [*self._live_entries(), weakref.ref(entry)]

    def has_entries(self) -> bool:
        return bool(self._live_entries())

    def _live_entries(self) -> list[weakref.ref[Tensor]]:
        return [entry for entry in _entries.get(self, ()) if entry() is not None]


def _forget(links: dict[int, Link], keys: Iterable[int], _: object) -> None:
    for key in keys:
        links.pop(key, None)


def link_of(tensor: Tensor | None) -> Link | None:
    return _links.get(id(tensor))


def links_of(tensors: Iterable[Tensor | None]) -> list[Link]:
    return list(filter(None, map(_links.get, map(id, tensors))))


def unlink(weights: Iterable[Tensor]) -> None:
    for link in links_of(weights):
        _forget(_links, (id(link.weight()), id(link.master)), None)
        link.master.release()
    Counts.relinks += 1


def unlink_all() -> None:
    unlink([link.master for link in list(_links.values())])
    _entries.clear()
    _checksums.clear()


class Alias:
    """Flat buffers that hold masters. A write to one of them does not show in the masters."""

    def __init__(self, flats: list[Tensor], links: Sequence[Link]) -> None:
        self._flats, self._links, self._versions = flats, links, versions(flats)
        _aliases.add(self)

    def pass_on_writes(self) -> None:
        current = versions(self._flats)
        if current != self._versions:
            bump_versions([link.master for link in self._links])
            self._versions = current


def count_step() -> None:
    """Follows a step, whose writes to the weights must not be taken for the user's."""
    Counts.steps += 1
    for link in _entries:
        weight = link.weight()
        if weight is not None:
            link.shown_at = Counts.steps, weight._version


def before_forward(links: Sequence[Link]) -> None:
    """Brings the weights up to date, and also those masters that a state dict still shows."""
    Counts.forwards += 1
    stale = _behind_entries(links) if _entries else []
    publish(links)
    if stale:
        Masters(stale).show(as_plain_tensors=False)


def _behind_entries(links: Sequence[Link]) -> list[Link]:
    """The links whose entries may be written to next, and whose weights may have been."""
    stale = []
    for link in filter(_entries.__contains__, links):
        weight = link.weight()
        if weight is None or not link.has_entries():
            del _entries[link]
        elif link in _checksums or link.shown_at != (Counts.steps, weight._version):
            stale.append(link)
    return stale


def publish(links: Sequence[Link]) -> None:
    """Rounds the masters that have been written to, or whose weights were converted, into them."""
    for alias in _aliases or ():
        alias.pass_on_writes()
    if _checksums:
        _notice_writes_through_data(links)
    for link in links:
        weight = link.weight()
        if weight is None:
            continue
        if weight.dtype is not link.dtype:
            link.write_weight(weight)
        elif link.master._version != link.version:
            if link.shown_at[0] == Counts.steps and link.shown_at[1] != weight._version:
                warnings.warn(_BOTH_WRITTEN, stacklevel=2)
            link.write_weight(weight)


def checksum(tensor: Tensor) -> Tensor:
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return Tensor.detach(tensor).view(bits).sum(dtype=torch.promote_types(bits, torch.int32))


def _notice_writes_through_data(links: Sequence[Link]) -> None:
    suspects = [link for link in links if link in _checksums]
    changed = [checksum(link.master) != _checksums[link] for link in suspects]
    if changed:
        flags = torch.stack([flag.to(changed[0].device) for flag in changed]).tolist()
        bump_versions([link.master for link in compress(suspects, flags)])
    for link in suspects:
        _checksums.pop(link, None)


class _Values(NamedTuple):
    """Aliases of the masters, with what the masters were like when these were last checked."""

    versions: list[int]
    survey: object
    column: Column


class _Weights(NamedTuple):
    column: Column
    on_other_device: bool  # as after `model.cpu()`


class Masters:
    """A fixed set of masters, with their weights.

    Our own ops write to a master through an alias, so its version counts only others' writes.
    """

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self.tensors: list[Tensor] = [link.master for link in links]
        self.weights: list[Any] = [link.weight() for link in links]
        self._shared_version = SharedVersion()
        empty = Column.of([])
        self._values = _Values([], empty.survey, empty)
        self._weights = _Weights(empty, False)
        self._adopt, self._copy = Router("adopt_weights"), Scale()

    def values(self) -> Column:
        """The aliases, after `publish`. It is the same object for as long as they hold."""
        if _aliases or _checksums or versions(self.tensors) != self._values.versions:
            publish(self.links)
            self._values = self._current_values()
        return self._values.column

    def adopt_weights(self) -> None:
        """Makes the masters current, whichever side was written to."""
        (weights, on_other_device), masters = self._current_weights(), self.values()
        if on_other_device:
            weights = Column.of(w.to(m.device) for w, m in zip(self.weights, self.tensors))
        # This comes first, since a backend in plain torch writes as a user would.
        for link, version in zip(self.links, versions(self.weights)):
            link.adopted_at = Counts.steps + Counts.forwards, version
            link.shown_at = link.shown_at[0], version
        for launch in self._adopt.launches({"param": masters, "weight": weights}):
            launch.backend.adopt_weights(launch.tables)

    def show(self, as_plain_tensors: bool) -> None:
        """Comes before the masters are handed to the user."""
        self.adopt_weights()
        for link, version in zip(self.links, versions(self.weights)):
            link.shown_at = Counts.steps, version
            if as_plain_tensors and has_plain_storage(link.master):
                _checksums[link] = checksum(link.master)

    def follow_shapes(self) -> None:
        """Follows the weights that were resized, as an embedding may be, or converted."""
        for link, weight in zip(self.links, self.weights):
            if link.master.shape != weight.shape or link.dtype is not weight.dtype:
                link.write_weight(weight)

    def write_weights(self) -> None:
        """Follows a write to all the masters."""
        weights, values = self._current_weights(), self._current_values()
        self._copy(x=values.column, out=weights.column)
        self._mark_equal(values)

    def mark_equal(self) -> None:
        self._mark_equal(self._current_values())

    def _mark_equal(self, values: _Values) -> None:
        if _checksums:
            for link in self.links:
                _checksums.pop(link, None)
        for link, version in zip(self.links, values.versions):
            link.version, link.shown_at = version, _NOT_SHOWN
        self._values = values

    def _current_values(self) -> _Values:
        found, column = survey(self.tensors), self._values.column
        if found != self._values.survey:
            with torch.inference_mode(False):
                column = Column.of(self._shared_version.aliases(self.tensors), self._shared_version)
        return _Values(versions(self.tensors), found, column)

    def _current_weights(self) -> _Weights:
        column = self._weights.column
        if len(column.tensors) != len(self.weights) or column.changed():
            self.follow_shapes()
            apart = any(w.device != m.device for w, m in zip(self.weights, self.tensors))
            self._weights = _Weights(Column.of(self.weights), apart)
        return self._weights
