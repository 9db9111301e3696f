"""Many separate masters at once, as a step and a forward pass need them."""

from __future__ import annotations

import weakref
from contextlib import contextmanager, nullcontext
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from .. import _torch
from ..dispatch import _walk
from ..dispatch._column import Column, SharedVersion
from ..dispatch._router import Router, Scale
from ._master import Separate, separates, unsettled
from ._master_weight import as_plain_parameters
from ._watched import unwatched

_flat_masters: weakref.WeakSet[FlatMasters] = weakref.WeakSet()


class FlatMasters:
    """Flat buffers that hold masters. A write to one of them does not show in the masters."""

    def __init__(self, flats: list[Tensor], masters: Sequence[Separate]) -> None:
        self._flats, self._masters, self._versions = flats, masters, _walk.versions(flats)
        _flat_masters.add(self)

    def pass_on_writes(self) -> None:
        current = _walk.versions(self._flats)
        if current != self._versions:
            _walk.bump_versions([master.counter for master in self._masters])
            self._versions = current


def publish(masters: Iterable[Separate], keeps_watching: bool = False) -> None:
    """Rounds the masters that may have been written to, or whose weights were converted."""
    for flat in _flat_masters or ():
        flat.pass_on_writes()
    pending = set(unsettled) if unsettled else ()
    for master in masters:
        weight = master.weight()
        if weight is not None and (
            master.counter._version != master.version
            or weight.dtype is not master.dtype
            or master in pending
        ):
            master.publish(keeps_watching)


def publish_all() -> None:
    publish(separates())


def before_forward(masters: Sequence[Separate]) -> None:
    """Brings their weights up to date, and frees what state dicts no longer need."""
    publish(masters)
    for master in filter(unsettled.__contains__, masters) if unsettled else ():
        master.retire_if_unused()


def before_tracing() -> None:
    """A compiled forward pass publishes nothing."""
    _publish_once()  # torch 2.4 overwrites the caller's global of that name.


@_torch.assume_constant_result
def _publish_once() -> None:
    with _torch.disable_dispatch_modes():
        publish(list(unsettled))


class _Values(NamedTuple):
    """Aliases of the masters, with what the masters were like when these were last checked."""

    versions: list[int]
    survey: object
    column: Column


class _Weights(NamedTuple):
    column: Column
    on_other_device: bool  # as after `model.cpu()`


class Masters:
    """A fixed set of separate masters, with their weights."""

    def __init__(self, records: Sequence[Separate]) -> None:
        self.records = list(records)
        self.tensors: list[Tensor] = [record.param for record in records]
        self._counters = [record.counter for record in records]
        self.weights: list[Any] = [record.weight() for record in records]
        self._shared_version = SharedVersion()
        empty = Column.of([])
        self._values = _Values([], empty.survey, empty)
        self._weights = _Weights(empty, False)
        self._adopt, self._copy = Router("adopt_weights"), Scale()

    def values(self, keeps_watching: bool = False) -> Column:
        """The aliases, after `publish`. It is the same object for as long as they hold."""
        known = self._values  # A storage moves, with no write, when it is sent to another process.
        is_stale = _walk.versions(self._counters) != known.versions or known.column.moved()
        if _flat_masters or unsettled or is_stale:
            publish(self.records, keeps_watching)
            self._values = self._current_values()
        return self._values.column

    def adopt_weights(self, keeps_watching: bool = False) -> None:
        """Makes the masters current, whichever side was written to."""
        (weights, on_other_device), masters = self._current_weights(), self.values(keeps_watching)
        if on_other_device:
            weights = Column.of(w.to(m.device) for w, m in zip(self.weights, self.tensors))
        for launch in self._adopt.launches({"param": masters, "weight": weights}):
            launch.backend.adopt_weights(launch.tables)

    def watch(self) -> None:
        """Comes before the masters are handed to a script, which may write to both sides."""
        self.adopt_weights(keeps_watching=True)
        for record in self.records:
            record.watch()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Inside it a write to a master is left for `write_weights` to publish."""
        try:
            _walk.set_attributes(self.records, "is_stepping", [True] * len(self.records))
            with as_plain_parameters() if self.records else nullcontext():
                yield
        finally:
            _walk.set_attributes(self.records, "is_stepping", [False] * len(self.records))

    def follow_shapes(self) -> None:
        """Follows the weights that were resized, as an embedding may be, or converted."""
        for record, weight in zip(self.records, self.weights):
            if record.param.shape != weight.shape or record.dtype is not weight.dtype:
                record.publish()

    def write_weights(self) -> None:
        """Follows a write to all the masters."""
        weights, values = self._current_weights(), self._current_values()
        with unwatched(self.weights):
            self._copy(x=values.column, out=weights.column)
        self._mark_equal(values)

    def mark_equal(self) -> None:
        self._mark_equal(self._current_values())

    def _mark_equal(self, values: _Values) -> None:
        for record in filter(unsettled.__contains__, self.records) if unsettled else ():
            record.mark_equal()
        _walk.set_attributes(self.records, "version", values.versions)
        self._values = values

    def _current_values(self) -> _Values:
        with _torch.DisableTorchFunctionSubclass():
            found, column = _walk.survey(self.tensors), self._values.column
        if found != self._values.survey:
            with torch.inference_mode(False):
                aliases = self._shared_version.aliases([x.values for x in self.records])
                column = Column.of(aliases, self._shared_version)
        return _Values(_walk.versions(self._counters), found, column)

    def _current_weights(self) -> _Weights:
        column = self._weights.column
        if len(column.tensors) != len(self.weights) or column.changed():
            self.follow_shapes()
            apart = any(w.device != m.device for w, m in zip(self.weights, self.tensors))
            self._weights = _Weights(Column.of(self.weights), apart)
        return self._weights
