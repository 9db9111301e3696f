"""The passes of a rule over narrow state, in torch.

Parts of many rows are laid end to end, and decoded and encoded as one tensor of bounded size. So
temporaries stay small, and the launches go by the bytes rather than by the tensors.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from apex_adapt.dispatch import Table, formats, noise
from apex_adapt.dispatch.rules import PER_ROW_ROLES, Rule

from . import _passes, _whole
from ._batches import store

_CPU_PIECE, _ACCELERATOR_PIECE = 1 << 17, 20 << 20  # elements

IsPlain = Callable[[Tensor], bool]  # whether a tensor's memory may be viewed as a line


class _Part(NamedTuple):
    """Some of a row, as a tensor for each role."""

    row: int
    start: int
    tensors: dict[str, Tensor]
    scales: Tensor | None = None  # of a row that comes whole, since they give its elements' order

    def in_order(self, role: str) -> Tensor:
        tensor = self.tensors[role]
        return (
            tensor if formats.is_scales_role(role) else formats.in_group_order(tensor, self.scales)
        )


class _Piece:
    """Parts with one key, made of whole lines of one width, decoded."""

    def __init__(self, rule: Rule, table: Table, parts: list[_Part], width: int) -> None:
        self._rule, self._table, self._parts, self._width = rule, table, parts, width
        self.rows = [part.row for part in parts]
        self._sizes = [part.tensors["param"].numel() for part in parts]

    def decode(self, options: Any, factor: Tensor | None) -> None:
        self.param = formats.join_weight(self._gather("param"), self._optional("remainder"))
        if "weight" in self._table:
            self.param = _passes.adopted(self.param, self._gather("weight"))
        self.grad = self._gather("grad").float()
        if factor is not None:
            self.grad *= factor.item() if factor.is_cpu else factor
        self.state = {
            slot: format.decode(
                self._gather(slot), self._optional(formats.scales_role(slot)), self._width
            )
            for _, slot, format in self._slots()
        }
        floor = self._rule.floor(options)
        if floor and self._table.dtypes[self._rule.slots[1]] is not torch.float32:
            first, second = (self.state[slot] for slot in self._rule.slots[:2])
            least = (first * floor).mul_(first)
            self.state[self._rule.slots[1]] = torch.maximum(least, second)

    def encode(self, step: int) -> None:
        dtypes, places = self._table.dtypes, self._table.places
        if not self._rule.writes_params and set(self.state) <= set(self._rule.wide):
            for slot, values in self.state.items():  # nothing is rounded
                self._scatter(slot, values)
            return
        parts = [(places[x.row], x.start, size) for x, size in zip(self._parts, self._sizes)]
        drawn = noise.draw(parts, step, self._table.device)
        stored: dict[str, Tensor | None] = {"param": self.param, "weight": self.param}
        if dtypes["param"] is not torch.float32:
            stored["param"], stored["remainder"] = formats.split_weight(
                self.param, dtypes["param"], dtypes.get("remainder"), drawn
            )
        for index, slot, format in self._slots():
            stored[slot], stored[formats.scales_role(slot)] = format.encode(
                self.state[slot], self._width, noise.for_slot(drawn, index)
            )
        for role, line in stored.items():
            if role in dtypes and line is not None:
                self._scatter(role, line)

    def arguments(self, by_row: bool) -> tuple[list[Tensor], list[Tensor], dict[str, list[Tensor]]]:
        """The parameters, gradients and state as a rule takes them: in lists of one, or by row."""

        def listed(line: Tensor) -> list[Tensor]:
            if not by_row:
                return [line]
            rows = zip(self._shaped("param", line), self._parts)
            return [formats.in_own_order(row, part.scales) for row, part in rows]

        state = {slot: listed(line) for slot, line in self.state.items()}
        return listed(self.param), listed(self.grad), state

    def _slots(self) -> Iterator[tuple[int, str, formats.StateFormat]]:
        for index, slot in enumerate(self._rule.slots):
            if slot in self._table:
                yield index, slot, formats.of_codes(self._table.dtypes[slot])

    def _optional(self, role: str) -> Tensor | None:
        return self._gather(role) if role in self._table else None

    def _gather(self, role: str) -> Tensor:
        return torch.cat([part.in_order(role).reshape(-1) for part in self._parts])

    def _scatter(self, role: str, line: Tensor) -> None:
        store([part.in_order(role) for part in self._parts], self._shaped(role, line))

    def _shaped(self, role: str, line: Tensor) -> list[Tensor]:
        shapes = [part.in_order(role).shape for part in self._parts]
        lines = line.split([shape.numel() for shape in shapes])
        return [x.view(shape) for x, shape in zip(lines, shapes)]


def measure(
    rule: Rule,
    table: Table,
    groups: Sequence[Any],
    factor: Tensor | None,
    is_plain: IsPlain = lambda tensor: True,
) -> None:
    sums = table.tensors("sums")
    torch._foreach_zero_(sums)
    for (group, step), piece in _pieces(rule, table, _passes.keys_of(table), is_plain):
        piece.decode(groups[group], factor)
        order, terms = rule.terms(*piece.arguments(by_row=True), step, groups[group])
        _passes.add_to_sums([sums[row] for row in piece.rows], order, terms)


def update(
    rule: Rule,
    table: Table,
    groups: Sequence[Any],
    factor: Tensor | None,
    apply: Callable[..., None],
    is_plain: IsPlain = lambda tensor: True,
) -> None:
    """`apply` takes the arguments of `rule.update`."""
    module = getattr(torch, table.device.type, None)
    if rule.writes_params and getattr(module, "is_current_stream_capturing", lambda: False)():
        raise RuntimeError(
            f"a graph cannot capture {rule.name!r} on narrow state: its torch form counts the "
            "steps on the host, so each replay would round by the same random bits. Step outside "
            "the graph, or leave storage= out."
        )
    keys = _passes.keys_of(table)
    scales = _passes.scales(rule, table, keys, groups) if rule.sums else []
    wholes = table.wholes("param")
    for (group, step), piece in _pieces(rule, table, keys, is_plain):
        piece.decode(groups[group], factor)
        params, grads, state = piece.arguments(by_row=bool(rule.sums or rule.whole_tensor))
        if rule.sums:
            state["scale"] = [scales[row] for row in piece.rows]
        if rule.whole_tensor:
            state["like"] = [wholes[row] for row in piece.rows]
        apply(params, grads, state, step, groups[group])
        piece.encode(step)


def _pieces(
    rule: Rule, table: Table, keys: Sequence[_passes.Key], is_plain: IsPlain
) -> Iterator[tuple[_passes.Key, _Piece]]:
    roles = [role for role in table.dtypes if role not in PER_ROW_ROLES]
    rows = [dict(zip(roles, map(Tensor.detach, row))) for row in zip(*map(table.tensors, roles))]
    scales_role = next(filter(formats.is_scales_role, roles), "")

    def whole_rows(members: list[int]) -> _Piece:
        length, width = table.lengths[members[0]], table.places[members[0]].width
        parts = [_Part(row, 0, rows[row], rows[row].get(scales_role)) for row in members]
        return _Piece(rule, table, parts, length if length % width else width)

    if rule.whole_tensor:
        for key, members in _whole.rows_by_shape(table, keys):
            yield key, whole_rows(members)
        return

    limit = _CPU_PIECE if table.device.type == "cpu" else _ACCELERATOR_PIECE
    filling: dict[tuple[_passes.Key, int], tuple[int, list[_Part]]] = {}
    for row, (key, length) in enumerate(zip(keys, table.lengths)):
        if length and not (table.dense and all(map(is_plain, rows[row].values()))):
            yield key, whole_rows([row])
            continue
        lines = {role: x.as_strided((x.numel(),), (1,)) for role, x in rows[row].items()}
        for span in formats.spans(length, table.places[row].width if scales_role else 1, limit):
            size, parts = filling.get((key, span.width), (0, []))
            more = span.elements.stop - span.elements.start
            # `_foreach` ops add to a row's sums, so two parts of one row cannot share a piece.
            if parts and (size + more > limit or parts[-1].row == row):
                yield key, _Piece(rule, table, parts, span.width)
                size, parts = 0, []
            tensors = {
                role: line[span.groups if formats.is_scales_role(role) else span.elements]
                for role, line in lines.items()
            }
            parts.append(_Part(row, span.elements.start, tensors))
            filling[key, span.width] = size + more, parts
    for (key, width), (_, parts) in filling.items():
        yield key, _Piece(rule, table, parts, width)
