"""Segment tables: rows of tensors that one kernel launch can cover."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ._column import ABSENT, Column
from ._runs import Runs
from ._walk import bump_versions, has_plain_storage, require_memory
from .formats import Place, is_scales_role
from .rules import PER_ROW_ROLES


@dataclass(frozen=True)
class Selection:
    """The rows of some columns that are of one kind. It holds no tensor, so it can be kept."""

    device: torch.device
    dtypes: Mapping[str, torch.dtype]
    dense: bool
    pick: Callable[[Sequence[Any]], Sequence[Any]]  # takes these rows out of a column
    lengths: array[int]
    groups: array[int]
    runs: Runs = field(default_factory=Runs)
    widths: array[int] = field(default_factory=lambda: array("q"))
    places: Sequence[Place] = ()
    packed_places: array[int] = field(default_factory=lambda: array("I"))


class Table:
    """Rows of tensors that agree in device, and in dtype per role.

    The tensors of one row have one shape, except for those of `rules.PER_ROW_ROLES`, and scales.

    Attributes:
        dtypes: the dtype of each role that the table has.
        dense: in each row, all tensors fill `length` consecutive elements in the same order, so a
            kernel may pair them by address. Other tables hold sparse tensors, subclasses or
            unequal strides, which only torch's own ops can take.
        lengths: the number of elements in each row, which may be 0.
        groups: each row's index into the options of an update rule.
        places: each row's `formats.Place`, if its state is narrow; or else empty. Then a slot's
            dtype names its format, 8-bit slots have a `formats.scales_role`, and a 16-bit `param`
            may have a `remainder`. `packed_places` is a buffer of the same numbers.
    """

    def __init__(self, selection: Selection, columns: Mapping[str, Column]) -> None:
        self.device = selection.device
        self.dtypes = selection.dtypes
        self.dense = selection.dense
        self.lengths = selection.lengths
        self.groups = selection.groups
        self.places, self.packed_places = selection.places, selection.packed_places
        self._pick = selection.pick
        self._runs, self._widths = selection.runs, selection.widths
        self._columns = columns
        self._addresses: dict[str, Sequence[int]] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    def __contains__(self, role: str) -> bool:
        return role in self.dtypes

    def rows(self, role: str) -> Sequence[int]:
        """Where its tensors stand in that column."""
        return self._pick(range(len(self._columns[role].tensors)))

    def tensors(self, role: str) -> list[Tensor]:
        return list(self._pick(self._columns[role].local()))

    def wholes(self, role: str) -> list[Tensor]:
        """Like `tensors`, with each DTensor in place of this rank's shard of it."""
        return list(self._pick(self._columns[role].tensors))

    def addresses(self, role: str) -> Sequence[int]:
        """A buffer of 64-bit addresses."""
        return self.all_addresses()[role]

    def all_addresses(self) -> Mapping[str, Sequence[int]]:
        """Those of every role."""
        if not self._addresses:
            for role in self.dtypes:
                own = self._pick(self._columns[role].addresses)
                self._addresses[role] = own if isinstance(own, memoryview) else array("Q", own)
        return self._addresses

    def widths(self) -> Sequence[int]:
        """A buffer with the elements in one channel of each `param`; 0 below two dimensions."""
        if not self._widths:
            params = self.tensors("param")
            self._widths.extend(
                x.numel() // len(x) if x.dim() > 1 and len(x) else 0 for x in params
            )
        return self._widths

    def mark_written(self, *roles: str) -> None:
        """Tells autograd about a write through these roles' addresses."""
        written: list[Tensor] = []
        for column in map(self._columns.__getitem__, roles):
            if column.shared_version is not None:
                written += column.shared_version.heads.values()
            else:
                written += self._pick(column.tensors)
        bump_versions(written)

    def runs(
        self, keys: Sequence[object] | None = None
    ) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
        """The table as few tensors as possible, for backends that work on whole buffers.

        Rows merge where they have equal `keys`, and every role's tensors are neighbours in a flat
        buffer. Yields each run's rows, and a tensor per role: the row's own, or a 1-D view of
        the whole run with the zero padding between its rows. A write to it must keep that zero.
        """
        roles = [role for role in self.dtypes if role not in PER_ROW_ROLES]
        columns = {role: self.tensors(role) for role in roles}
        if not self.dense:
            rows = enumerate(zip(*columns.values()))
            return (([row], dict(zip(roles, tensors))) for row, tensors in rows)
        places = [self._columns[role].survey.addresses for role in roles]
        return self._runs.merge(columns, places, [None] * len(self) if keys is None else keys)


def select(
    columns: Mapping[str, Column],
    groups: Sequence[int | None] | None,
    places: Mapping[int, Place],
) -> list[Selection]:
    """Sorts rows by kind, but for those absent from the first column, or whose group is None."""
    kinds: dict[Any, list[int]] = {}
    first = next(iter(columns.values()))
    local = {role: column.local() for role, column in columns.items()}
    leads = first.local()
    for row in first.present():
        if groups and groups[row] is None:
            continue
        tensors = {role: column[row] for role, column in local.items()}
        tensors = {role: tensor for role, tensor in tensors.items() if tensor is not ABSENT}
        dtypes = tuple((role, tensor.dtype) for role, tensor in tensors.items())
        require_memory(tensors.values())
        kind = leads[row].device, dtypes, _is_dense(tensors), row in places
        kinds.setdefault(kind, []).append(row)
    return [
        Selection(
            device,
            dict(dtypes),
            dense,
            _picker(rows),
            lengths=array("q", [leads[row].numel() for row in rows]),
            groups=array("q", [(groups[row] or 0) if groups else 0 for row in rows]),
            places=[places[row] for row in rows if narrow],
            packed_places=array("I", [x for row in rows if narrow for x in places[row]]),
        )
        for (device, dtypes, dense, narrow), rows in kinds.items()
    ]


def _picker(rows: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Neighbouring rows are a slice, which does not copy a buffer."""
    are_neighbours = rows[-1] - rows[0] + 1 == len(rows)
    return itemgetter(slice(rows[0], rows[-1] + 1)) if are_neighbours else itemgetter(*rows)


def _is_dense(row: Mapping[str, Tensor]) -> bool:
    """Also refuses a row whose tensors do not belong together."""
    tensors = [tensor for role, tensor in row.items() if _is_per_element(role)]
    lead = tensors[0]
    for tensor in tensors:
        if tensor.shape != lead.shape or tensor.device != lead.device:
            raise ValueError(
                f"a parameter, its gradient and its state must be alike, but one has shape "
                f"{tuple(lead.shape)} on {lead.device} and another shape {tuple(tensor.shape)} on "
                f"{tensor.device}. After resizing or moving a parameter, clear its gradient and "
                "build a new optimizer."
            )
    if not all(map(has_plain_storage, tensors)):
        return False
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    packed = _significant_strides(torch.empty_like(lead, device="meta"))
    return all(_significant_strides(tensor) == packed for tensor in tensors)


def _is_per_element(role: str) -> bool:
    return role not in PER_ROW_ROLES and not is_scales_role(role)


def _significant_strides(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
