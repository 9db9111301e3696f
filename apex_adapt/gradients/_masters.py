"""Master weights: a full-precision copy behind each 16-bit weight, kept in step with it both ways.

A write to a master shows in its version counter, and is rounded into the weight. A write to a
weight may leave no trace, so the weight is adopted wherever it is not the rounded master.
"""

from __future__ import annotations

import warnings
import weakref
from functools import partial
from itertools import compress
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from ..dispatch._column import Column, Family
from ..dispatch._router import Router, Scale
from ..dispatch._walk import bump_versions, has_plain_storage, survey, versions
from ._master_weight import MasterWeight

_NOT_SHOWN = (-1, 0)


class Link:
    """Ties a master to its weight for as long as the weight lives."""

    __slots__ = ("__weakref__", "master", "shown_at", "version", "weight")

    def __init__(self, weight: Tensor, values: Tensor | None = None) -> None:
        values = weight if values is None else values
        self.master = MasterWeight(values.data.to(torch.promote_types(values.dtype, torch.float32)))
        self.shown_at = _NOT_SHOWN  # `_steps` and the weight's version, when the user last got it
        self.version = self.master._version  # when the weight last matched it
        keys = id(weight), id(self.master)
        self.weight = weakref.ref(weight, partial(_unlink, _links, keys))
        _links.update(dict.fromkeys(keys, self))


_links: dict[int, Link] = {}  # by the id of the weight, and by that of the master


def _unlink(links: dict[int, Link], keys: Iterable[int], _: object) -> None:
    for key in keys:
        links.pop(key, None)


def link_of(tensor: Tensor | None) -> Link | None:
    return _links.get(id(tensor))


def links_of(tensors: Iterable[Tensor | None]) -> list[Link]:
    return list(filter(None, map(_links.get, map(id, tensors))))


class Alias:
    """Flat buffers that hold masters. A write to one of them does not show in the masters."""

    def __init__(self, flats: list[Tensor], links: Sequence[Link]) -> None:
        self._flats, self._links, self._versions = flats, links, versions(flats)
        _aliases.add(self)

    def pass_on_writes(self) -> None:
        if versions(self._flats) != self._versions:
            self._versions = versions(self._flats)
            bump_versions([link.master for link in self._links])


_aliases: weakref.WeakSet[Alias] = weakref.WeakSet()


_steps = 0  # a step writes to the weights too, and must not be taken for the user

_BOTH_WRITTEN = (
    "a model's weight and its master (a state dict's entry, or one of amp.master_params) were both "
    "written to, and the master has replaced the weight. Make all such writes through one of them."
)


# A plain tensor over a master can be written through `.data`, which no version counter sees. So a
# master that was handed out as one is compared with its checksum, once, before it is next used.
_checksums: weakref.WeakKeyDictionary[Link, Tensor] = weakref.WeakKeyDictionary()


def _checksum(master: Tensor) -> Tensor:
    bits = torch.int32 if master.element_size() == 4 else torch.int64
    return master.detach().view(bits).sum(dtype=bits)


def _notice_writes_through_data(links: Sequence[Link]) -> None:
    suspects = [link for link in links if link in _checksums]
    changed = [_checksum(link.master) != _checksums.pop(link) for link in suspects]
    if changed:
        verdicts = torch.stack([flag.to(changed[0].device) for flag in changed]).tolist()
        bump_versions([link.master for link in compress(suspects, verdicts)])


def count_step() -> None:
    global _steps
    _steps += 1


def publish(links: Sequence[Link]) -> None:
    """Rounds the masters that have been written to into their weights."""
    for alias in _aliases or ():
        alias.pass_on_writes()
    if _checksums:
        _notice_writes_through_data(links)
    for link in [link for link in links if link.master._version != link.version]:
        weight = link.weight()
        if weight is not None:
            if link.shown_at[0] == _steps and link.shown_at[1] != weight._version:
                warnings.warn(_BOTH_WRITTEN, stacklevel=2)
            weight.detach().copy_(link.master.detach())
        link.shown_at = _NOT_SHOWN
        link.version = link.master._version


class Masters:
    """A fixed set of masters, with their weights.

    Our own ops write to a master through an alias, so its version counts only others' writes.
    """

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = links
        self.tensors: list[Tensor] = [link.master for link in links]
        self.weights: list[Any] = [link.weight() for link in links]
        self._family = Family()
        self._values = Column.of([])
        self._survey = self._values.survey
        self._versions: list[int] = []
        self._weights = Column.of([])
        self._apart = False
        self._adopt, self._copy = Router("adopt_weights"), Scale()

    def values(self) -> Column:
        """The aliases, after `publish`. It is the same object for as long as they hold."""
        if _aliases or _checksums or versions(self.tensors) != self._versions:
            publish(self.links)
            self._follow()
        return self._values

    def adopt_weights(self) -> None:
        """Makes the masters current, whichever side was written to."""
        weights, masters = self._read_weights(), self.values()
        if self._apart:  # as after `model.cpu()`
            weights = Column.of(w.to(m.device) for w, m in zip(self.weights, self.tensors))
        for launch in self._adopt.launches({"param": masters, "weight": weights}):
            launch.backend.adopt_weights(launch.tables)

    def show(self, as_plain_tensors: bool) -> None:
        """Comes before the masters are handed to the user."""
        self.adopt_weights()
        for link, version in zip(self.links, versions(self.weights)):
            link.shown_at = _steps, version
            if as_plain_tensors and has_plain_storage(link.master):
                _checksums[link] = _checksum(link.master)

    def follow_shapes(self) -> None:
        """A weight that was resized, as an embedding may be, starts its master afresh."""
        for link, weight in zip(self.links, self.weights):
            if link.master.shape != weight.shape:
                link.master.grad = None
                link.master.data = weight.detach().to(link.master.dtype, copy=True)
                link.version = link.master._version

    def write_weights(self) -> None:
        """Follows a write to all the masters."""
        self.mark_equal()
        self._copy(x=self._values, out=self._read_weights())

    def mark_equal(self) -> None:
        self._follow()
        for link in self.links if _checksums else ():
            _checksums.pop(link, None)
        for link, version in zip(self.links, self._versions):
            link.version, link.shown_at = version, _NOT_SHOWN

    def _follow(self) -> None:
        self._versions = versions(self.tensors)
        found = survey(self.tensors)
        if found != self._survey:
            self._survey = found
            self._values = Column.of(self._family.aliases(self.tensors), self._family)

    def _read_weights(self) -> Column:
        if len(self._weights.tensors) != len(self.weights) or self._weights.changed():
            self.follow_shapes()
            self._weights = Column.of(self.weights)
            self._apart = any(w.device != m.device for w, m in zip(self.weights, self.tensors))
        return self._weights


def unlink(weights: Iterable[Tensor]) -> None:
    for link in links_of(weights):
        _unlink(_links, (id(link.weight()), id(link.master)), None)


def unlink_all() -> None:
    _links.clear()
