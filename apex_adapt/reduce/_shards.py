"""Cuts parameters into one piece per rank, and moves gradients to the pieces and weights back.

The parameters of a bucket are laid end to end, and each rank owns an equal shard of them. So
every rank has one 1-D piece of every parameter, and most pieces are whole or empty. A piece is a
view of the model's own weight: only its gradient and its optimizer state take memory.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Callable, Collection, Iterator, Mapping, NamedTuple, Sequence, Tuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..combine._flat import can_combine, packed_strides, zero
from ..combine._overlap import Schedule
from ..combine._own_group import Turn
from ..combine._ranks import (
    Group,
    UsedParameters,
    into_buckets,
    require_dense,
    require_same,
    share_of,
    talking,
)
from ..dispatch._column import ABSENT, Column
from ..dispatch._router import Scale
from ..dispatch._runtime import home_device
from ..dispatch.formats import count_groups
from ..gradients._reader import any_slot, drop_slots, slots_of
from . import _rounding
from ._grad_buffer import GradBuffer

_ALIGNMENT = 16  # elements
_MOST_ALIGNMENT = 1 << 16  # a bucket ends rather than pad its shards to a multiple of more
_SMALL_BUCKET, _BUCKETS = 16 << 20, 8  # above those bytes, aim for this many, so as to overlap

_Transfer = Tuple[Any, Callable[[], None]]  # the work in flight, and what follows it


class Route(NamedTuple):
    """How a weight and its gradient travel. Only weights with equal routes share a bucket."""

    grad_dtype: torch.dtype | None = None
    weight_dtype: torch.dtype | None = None  # It counts only if it is narrower than the weight.
    bucket: int | None = None  # the name of a bucket that no size closes


@dataclass
class Sharding:
    """How an optimizer is spread. `everyone` is `shards` times `copies`."""

    everyone: Group = None
    shards: Group = None
    copies: Group = None  # the ranks that own the same pieces, if there are others
    averages: bool = True
    overlaps: bool = True
    route: Route = field(default_factory=Route)
    bucket_bytes: float = 100 * 2**20
    in_flight: int = 2
    routes: dict[Tensor, Route] = field(default_factory=dict)  # where a weight has its own
    buffer: GradBuffer = field(default_factory=GradBuffer)

    def __post_init__(self) -> None:
        self.turn = Turn(self.everyone)

    def route_of(self, weight: Tensor) -> Route:
        return self.routes.get(weight, self.route)

    def grad_dtype_of(self, weight: Tensor) -> torch.dtype:
        return self.route_of(weight).grad_dtype or _sum_dtype(weight.dtype)


class Piece(nn.Parameter):
    """Its gradient is fp32 whatever its own dtype, so `grad` is a plain attribute."""

    __slots__ = ("_grad",)

    def __init__(self, *args: Any) -> None:
        self._grad = None


Piece.grad = Piece._grad


class _Form(NamedTuple):
    """A parameter's shape, and the order of its elements in memory."""

    shape: torch.Size
    strides: tuple[int, ...]

    def view(self, flat: Tensor, offset: int = 0) -> Tensor:
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + offset)


class _Bucket:
    """Some rows of one dtype and device. Each rank owns `shard_length` elements.

    A shard's edge falls only where a multiple of a parameter's unit ends.
    """

    def __init__(
        self,
        rows: list[int],
        weights: Sequence[Tensor],
        units: Mapping[int, int],
        rank: int,
        ranks: int,
        sharding: Sharding,
    ) -> None:
        self.rows, self.weights = rows, [weights[row] for row in rows]
        self.dtype, self.device = self.weights[0].dtype, self.weights[0].device
        self.grad_dtype = sharding.grad_dtype_of(self.weights[0])
        sent = sharding.route_of(self.weights[0]).weight_dtype
        self.rounded_to = sent if sent and sent.itemsize < self.dtype.itemsize else None
        self.forms = [_Form(weight.shape, packed_strides(weight)) for weight in self.weights]
        sizes = [weight.numel() for weight in self.weights]
        self.offsets, total, alignment = [], 0, _ALIGNMENT
        for row, size in zip(rows, sizes):
            self.offsets.append(_round_up(total, _common_multiple(_ALIGNMENT, units[row])))
            total, alignment = self.offsets[-1] + size, _common_multiple(alignment, units[row])
        self.shard_length = _round_up(max(total, 1), alignment * ranks) // ranks
        self.start, self.length = rank * self.shard_length, ranks * self.shard_length

        # Which elements of each parameter this rank owns.
        first, stop = self.start, self.start + self.shard_length
        self.ranges = [
            slice(min(max(first - at, 0), size), min(max(stop - at, 0), size))
            for at, size in zip(self.offsets, sizes)
        ]
        self.total = torch.zeros(
            self.shard_length, dtype=_sum_dtype(self.dtype), device=self.device
        )
        self.grads = self.own_parts(self.total)
        self.to_flat, self.to_shard, self.from_flat = Scale(), Scale(), Scale()
        self.begin_total, self.add_to_total = Scale(), Scale()

    def wholes(self, flat: Tensor) -> list[Tensor]:
        return [form.view(flat, offset) for form, offset in zip(self.forms, self.offsets)]

    def own_parts(self, shard: Tensor) -> list[Tensor]:
        """Where this rank's pieces lie in its shard."""
        shifts = (offset - self.start for offset in self.offsets)
        return [
            shard[span.start + shift : span.stop + shift] if span.stop > span.start else shard[:0]
            for span, shift in zip(self.ranges, shifts)
        ]

    def own(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.shard_length]


class _Stage(NamedTuple):
    """A bucket's place in a staging buffer, in one dtype."""

    flat: Tensor
    wholes: Column
    own_parts: Column


class Shards:
    """One layout of `weights`. Only the rows in `live` are sent; the others have empty pieces.

    A weight is cut only at multiples of its entry in `units`. Making one is a collective, as is
    every method that sends or joins.
    """

    def __init__(
        self,
        weights: list[Tensor],
        live: Collection[int],
        sharding: Sharding,
        units: Mapping[int, int],
    ) -> None:
        for index, weight in enumerate(weights):
            _require_sliceable(weight, index)
        if len(set(map(id, weights))) < len(weights):
            raise ValueError("a parameter is listed twice. Give a sharded optimizer each one once.")
        require_same(weights, "the optimizer's parameters", sharding.everyone)
        self.weights, self.live, self.sharding = weights, live, sharding
        rank, ranks = dist.get_rank(sharding.shards), dist.get_world_size(sharding.shards)

        widths = {row: sharding.grad_dtype_of(weights[row]).itemsize for row in live}
        total = sum(weights[row].numel() * width for row, width in widths.items())
        limit = min(sharding.bucket_bytes, max(_SMALL_BUCKET, total / _BUCKETS))

        routes: dict[Route, list[int]] = {}
        for row in sorted(live, reverse=True):  # backward's order
            routes.setdefault(sharding.route_of(weights[row]), []).append(row)

        def is_full(size: int, row: int) -> bool:
            return size * widths[row] >= limit and sharding.route_of(weights[row]).bucket is None

        lists = [part for rows in routes.values() for part in into_buckets(weights, rows, is_full)]
        lists.sort(key=lambda rows: -rows[-1])
        lists = [part for rows in lists for part in _alike_in_unit(rows, units)]
        self._units = units
        self._buckets = [_Bucket(rows, weights, units, rank, ranks, sharding) for rows in lists]
        self._places = {row: (b, i) for b in self._buckets for i, row in enumerate(b.rows)}
        self.pieces: list[Tensor] = [Piece(self._own_view(row)) for row in range(len(weights))]
        self._column = Column.of(weights)
        self.unrounded: dict[int, Tensor] = {}  # the exact values of the pieces that were rounded

        self.schedule = Schedule(weights, lists, "overlap_grad_sync=False", sharding.turn)
        self._used_anywhere = UsedParameters(len(self._places), home_device(weights))
        self._used: set[int] = set()
        self._in_flight: deque[_Transfer] = deque()
        self._buffers: dict[object, Tensor] = {}
        self._stages: dict[tuple[int, torch.dtype], _Stage] = {}
        averaged = dist.get_world_size(sharding.everyone) if sharding.averages else 1
        self._share = share_of(averaged, weights)

    def follow(self) -> bool:
        """Re-points the pieces at weights that have moved. False if they need another layout."""
        if self._column.changed():
            column = Column.of(self.weights)
            if column.layout != self._column.layout:
                return False
            self._column = column
            for row, piece in enumerate(self.pieces):
                piece.data = self._own_view(row)
        return True

    def send(self, indices: range) -> None:
        """Starts to add these buckets' gradients to the pieces', and takes them off the model."""
        for index in indices:
            self._make_room()
            self._send(index, self._buckets[index])

    def finish_sending(self) -> None:
        self.send(self.schedule.finish())
        present = [row in self._used for row in self._places]
        used = self._used_anywhere(present, self.sharding.turn.group())
        self.wait()
        self.show_grads({id(self.weights[row]) for row in compress(self._places, used)})
        self._used.clear()

    def show_grads(self, weight_ids: Collection[int]) -> None:
        """Gives these weights' pieces their places in the buckets' totals as gradients."""
        for row, (bucket, index) in self._places.items():
            if id(self.weights[row]) in weight_ids:
                self.pieces[row].grad = bucket.grads[index]

    def wait(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def abandon(self) -> None:
        self.schedule.restart()
        self._used.clear()
        self.wait()

    def share_weights(self) -> None:
        """Brings every rank's pieces to the whole weights."""
        for index, bucket in enumerate(self._buckets):
            self._make_room()
            with talking("weights"):
                self._in_flight.append(self._share_bucket(index, bucket))
        self.wait()

    @torch.no_grad()
    def unround(self) -> None:
        """Gives the pieces their exact values back, except where the script has written since."""
        while self.unrounded:
            row, exact = self.unrounded.popitem()
            piece, sent = self.pieces[row], self._places[row][0].rounded_to
            if sent and piece.numel():
                rounded = _rounding.unpack(_rounding.pack(exact, sent), sent, piece.dtype)
                piece.copy_(exact.where(piece == rounded, piece))

    def join_unrounded(self) -> dict[int, Tensor]:
        return self.join([self.unrounded.get(row) for row in range(len(self.weights))])

    def give_unrounded(self, wholes: Mapping[int, Tensor]) -> None:
        """Keeps those that fit a weight which this layout rounds."""
        self.unrounded = {
            row: self.cut(row, whole)
            for row, whole in wholes.items()
            if row in self._places and self._places[row][0].rounded_to
            if (whole.shape, whole.dtype) == (self.weights[row].shape, self.weights[row].dtype)
        }

    def join(self, parts: Sequence[Tensor | None], keep: bool = True) -> dict[int, Tensor]:
        """Whole tensors on the host, from a piece or None per row. Without `keep` it only sends."""
        joined = {}
        for bucket in self._buckets:
            if all(parts[row] is None for row in bucket.rows):
                continue
            flat = bucket.total.new_zeros(bucket.length)
            for row, place in zip(bucket.rows, bucket.own_parts(bucket.own(flat))):
                if (part := parts[row]) is not None:
                    place.copy_(part.detach())
            with talking("the optimizer's state (all ranks must call state_dict)"):
                _all_gather(flat, bucket.own(flat), self.sharding.shards).wait()
            for row, whole in zip(bucket.rows, bucket.wholes(flat)):
                if keep and (part := parts[row]) is not None:  # fp32 holds any narrower dtype
                    joined[row] = whole.to("cpu", copy=True).to(part.dtype)
        return joined

    def join_scales(self, parts: Sequence[Tensor | None]) -> dict[int, Tensor]:
        """Like `join`, for a number per group of elements. The results are 1-D."""
        rows = [row for row, part in enumerate(parts) if part is not None]
        sizes = [count_groups(self.weights[row].numel(), self._units[row]) for row in rows]
        flat = torch.zeros(sum(sizes), dtype=torch.float32, device=home_device(self.weights))
        for row, whole in zip(rows, flat.split(sizes)):
            whole[self.groups_of(row)] = parts[row]
        with talking("the optimizer's state (all ranks must call state_dict)"):
            dist.all_reduce(flat, group=self.sharding.shards)
        return {row: whole.to("cpu", copy=True) for row, whole in zip(rows, flat.split(sizes))}

    def range_of(self, row: int) -> slice:
        """Which elements of a weight are this rank's piece."""
        if row not in self._places:
            return slice(0, 0)
        bucket, index = self._places[row]
        return bucket.ranges[index]

    def groups_of(self, row: int) -> slice:
        """The same in groups of elements, for a weight whose unit is the width of its groups."""
        own, width = self.range_of(row), self._units.get(row, 1)
        return slice(count_groups(own.start, width), count_groups(own.stop, width))

    def cut(self, row: int, whole: Tensor) -> Tensor:
        """This rank's piece of a tensor that is shaped like `weights[row]`."""
        bucket, index = self._places[row]
        flat = whole.new_empty(whole.numel())
        bucket.forms[index].view(flat).copy_(whole.detach())
        return flat[bucket.ranges[index]].to(bucket.device, flat.dtype, copy=True)

    def give_grad(self, row: int, whole: Tensor) -> None:
        bucket, index = self._places[row]
        self.pieces[row].grad = bucket.grads[index].copy_(self.cut(row, whole))

    def _own_view(self, row: int) -> Tensor:
        if row not in self._places:
            return self.weights[row].data.new_empty(0)
        bucket, index = self._places[row]
        return _as_flat(self.weights[row])[bucket.ranges[index]]

    def _send(self, index: int, bucket: _Bucket) -> None:
        grads = slots_of(bucket.weights)
        require_dense(grads)
        stage = self._stage(index, bucket.grad_dtype)
        zero([view for view, grad in zip(stage.wholes.tensors, grads) if grad is ABSENT])
        bucket.to_flat(self._share, x=Column.of(grads), out=stage.wholes)
        self._used.update(row for row, grad in zip(bucket.rows, grads) if grad is not ABSENT)
        drop_slots(bucket.weights)
        if buffer := self.sharding.buffer:
            for row, whole in zip(bucket.rows, stage.wholes.tensors):
                if buffer.drain(self.weights[row], whole, self._share):
                    self._used.add(row)

        own, group = bucket.own(stage.flat), self.sharding.turn.group(self.sharding.shards)
        with talking("gradients"):
            work = _reduce_scatter(own, stage.flat, group)
        self._in_flight.append((work, lambda: self._add_up(bucket, own)))

    def _share_bucket(self, index: int, bucket: _Bucket) -> _Transfer:
        stage = self._stage(index, bucket.dtype)
        bucket.to_shard(x=Column.of(self.pieces[row] for row in bucket.rows), out=stage.own_parts)
        sent, own, flat = bucket.rounded_to, bucket.own(stage.flat), stage.flat
        if sent:
            self.unrounded.update((row, self.pieces[row].detach().clone()) for row in bucket.rows)
            own = _rounding.pack(own, sent)
            flat = own.new_empty(bucket.length * sent.itemsize)

        def write() -> None:
            if sent:
                stage.flat.copy_(_rounding.unpack(flat, sent, bucket.dtype))
            bucket.from_flat(x=stage.wholes, out=Column.of(bucket.weights))

        return _all_gather(flat, own, self.sharding.shards), write

    def _add_up(self, bucket: _Bucket, received: Tensor) -> None:
        copies = self.sharding.copies
        adds = any_slot([self.pieces[row] for row in bucket.rows])
        if adds:  # A piece without a gradient may have an old one in its place.
            zero([x for row, x in zip(bucket.rows, bucket.grads) if self.pieces[row].grad is None])
        apart = adds and copies is not None
        total = Column.of([torch.empty_like(bucket.total) if apart else bucket.total])
        if adds and not apart:
            bucket.add_to_total(x=Column.of([received]), out=total, addend=total)
        else:
            bucket.begin_total(x=Column.of([received]), out=total)
        if copies is not None:
            group = self.sharding.turn.group(copies)
            with talking("gradients"):
                dist.all_reduce(total.tensors[0], group=group)
        if apart:
            bucket.total += total.tensors[0]

    def _make_room(self) -> None:
        while len(self._in_flight) >= self.sharding.in_flight:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        work, then = self._in_flight.popleft()
        with talking("gradients and weights"):
            work.wait()
        then()

    def _stage(self, index: int, dtype: torch.dtype) -> _Stage:
        if (index, dtype) not in self._stages:
            bucket, flat = self._buckets[index], self._buffer(index, dtype)
            own_parts = Column.of(bucket.own_parts(bucket.own(flat)))
            self._stages[index, dtype] = _Stage(flat, Column.of(bucket.wholes(flat)), own_parts)
        return self._stages[index, dtype]

    def _buffer(self, index: int, dtype: torch.dtype) -> Tensor:
        """The buckets take turns on as many buffers as may be in flight."""
        bucket, turns = self._buckets[index], self.sharding.in_flight
        key = index % turns, bucket.device
        if key not in self._buffers:
            size = max(
                other.length * max(other.dtype.itemsize, other.grad_dtype.itemsize)
                for other in self._buckets[index % turns :: turns]
            )
            self._buffers[key] = torch.zeros(size, dtype=torch.uint8, device=bucket.device)
        return self._buffers[key][: bucket.length * dtype.itemsize].view(dtype)


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Gradients are summed in fp32 at least, however the optimizer stores its state."""
    return torch.promote_types(dtype, torch.float32)


def _alike_in_unit(rows: list[int], units: Mapping[int, int]) -> Iterator[list[int]]:
    """Splits a bucket's rows where their units have no small common multiple."""
    part: list[int] = []
    common = 1
    for row in rows:
        wanted = _common_multiple(common, units[row])
        if part and wanted > max(_MOST_ALIGNMENT, common, units[row]):
            yield part
            part, wanted = [], units[row]
        part.append(row)
        common = wanted
    yield part


def _common_multiple(first: int, second: int) -> int:
    return first * second // math.gcd(first, second)


def _reduce_scatter(shard: Tensor, flat: Tensor, group: Group) -> Any:
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return collective(shard, flat, group=group, async_op=True)


def _all_gather(flat: Tensor, shard: Tensor, group: Group) -> Any:
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return collective(flat, shard, group=group, async_op=True)


def _as_flat(weight: Tensor) -> Tensor:
    return weight.data.as_strided((weight.numel(),), (1,))


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _require_sliceable(weight: Tensor, index: int) -> None:
    packed = can_combine(weight) and weight.stride() == packed_strides(weight)
    if not (packed and weight.is_floating_point()):
        raise ValueError(
            f"parameter {index} is not plain, dense, floating-point memory, so it cannot be cut "
            "into shards. Under FSDP2, which shards by itself, use FusedAdam or FusedLAMB."
        )
