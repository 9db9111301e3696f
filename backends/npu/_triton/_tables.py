"""Lays tables out on the device, as `csrc_npu/kernels/tiles.py` walks them.

A kernel takes no list of tensors, so it is given their addresses in a tensor. Each upload is kept
under its own bytes: a step whose tensors lie where they did before uploads nothing.
"""

from __future__ import annotations

from array import array
from functools import lru_cache
from typing import NamedTuple, Sequence

import torch
from apex_adapt_npu_kernels.tiles import JOB
from torch import Tensor
from triton.runtime import driver

from apex_adapt.dispatch import Table
from apex_adapt.dispatch.formats import GROUP, Place, is_scales_role
from apex_adapt.dispatch.rules import PER_ROW_ROLES

from .. import _chip

_KEPT = 1024  # uploads, and verdicts on formats
_in_base_format: set[bytes] = set()


class Jobs(NamedTuple):
    programs: int
    words: Tensor


def is_plain(table: Table) -> bool:
    """Whether a kernel can go by the table's addresses, which a private format rules out."""
    if "step" in table and table.tensors("step")[0].is_cpu:
        return False
    key = b"".join([bytes(table.lengths), *(_bytes(table, role) for role in table.dtypes)])
    if key not in _in_base_format:
        roles = [role for role in table.dtypes if role not in PER_ROW_ROLES]
        if not all(_chip.has_base_format(x) for role in roles for x in table.tensors(role)):
            return False
        if len(_in_base_format) >= _KEPT:
            _in_base_format.clear()
        _in_base_format.add(key)
    return True


def addresses(table: Table, roles: Sequence[str]) -> Tensor:
    """A column for each role, of zeros if the table lacks it."""
    columns = (_bytes(table, role) if role in table else bytes(8 * len(table)) for role in roles)
    return upload(b"".join(columns), torch.int64, table.device)


def jobs(table: Table, tile: int) -> Jobs:
    """Shares the table's tiles evenly among the cores."""
    grouped = any(map(is_scales_role, table.dtypes))
    rows = map(bytes, (table.lengths, table.groups, table.packed_places))
    programs, words = _jobs(*rows, grouped, tile, cores(table.device))
    return Jobs(programs, upload(words, torch.int64, table.device))


@lru_cache(maxsize=None)
def cores(device: torch.device) -> int:
    return driver.active.utils.get_device_properties(device.index)["num_vectorcore"]


def upload(data: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Read-only. Each stream gets its own, so that none reads another's unfinished copy."""
    return _upload(data, dtype, device, _chip.npu().current_stream(device).stream_id)


@lru_cache(maxsize=_KEPT)
def _upload(data: bytes, dtype: torch.dtype, device: torch.device, stream: int) -> Tensor:
    pinned = torch.frombuffer(bytearray(data), dtype=dtype).pin_memory()
    return pinned.to(device, non_blocking=True)  # From any other memory it would be a sync.


@lru_cache(maxsize=_KEPT)
def _jobs(
    lengths: bytes, groups: bytes, places: bytes, grouped: bool, tile: int, most: int
) -> tuple[int, bytes]:
    fields = array("I", places)
    rows = []  # each with its number of tiles, and the words that its jobs share
    for row, (length, group) in enumerate(zip(array("q", lengths), array("q", groups))):
        place = Place(*fields[3 * row : 3 * row + 3]) if fields else Place(GROUP, 0, 0)
        width = place.width if grouped and place.width != GROUP else tile
        count = length // width * -(-width // tile) + -(-(length % width) // tile) if length else 0
        rows.append((count, (length, width, group, place.stream, place.first)))

    total = sum(count for count, _ in rows)
    share = max(-(-total // most), 1)
    programs = max(-(-total // share), 1)
    records: list[tuple[int, ...]] = []
    starts, room = [programs + 1], share
    for row, (count, shared) in enumerate(rows):
        done = 0
        while done < count:
            if not room:
                starts.append(starts[0] + len(records) * JOB.value)
                room = share
            taken = min(count - done, room)
            records.append((row, done, done + taken, *shared))
            done, room = done + taken, room - taken
    starts.append(starts[0] + len(records) * JOB.value)
    return programs, bytes(array("q", [*starts, *(word for job in records for word in job)]))


def _bytes(table: Table, role: str) -> bytes:
    return bytes(memoryview(table.addresses(role)))  # type: ignore[arg-type]
