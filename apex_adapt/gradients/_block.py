"""One `scale_loss` block, over every parameter that its loss reaches."""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from ..combine._ranks import has_peers
from ..dispatch._walk import leaves_of
from . import _arrivals, _inputs
from ._gradients import Gradients, live_gradients
from ._overflow import Scaler, no_overflow
from ._reducer import Opening
from ._store import GradStore


class Block:
    """`members` are the gradients of the optimizers that it was given.

    Another optimizer joins as a *guest*, when the first gradient for it arrives. A parameter in no
    optimizer under amp is a *stray*: it is unscaled too, and gets a zero in place of an overflow.
    """

    def __init__(
        self, members: list[Gradients], scaler: Scaler, checks: bool, delay_unscale: bool
    ) -> None:
        self.thread = threading.get_ident()
        self._members, self._scaler = members, scaler
        self._checks, self._sends = checks, not delay_unscale
        self._opened: list[Gradients] = []
        self._strays: list[GradStore] = []
        self._stray_ids: set[int] = set()
        self._inputs: list[Tensor] = []
        self._graphs: list[bool] = []  # `create_graph` of each backward pass

    def open(self, loss: Tensor) -> Tensor:
        """Returns the scaled loss. A refusal comes before anything has changed."""
        for gradients in self._members:
            gradients.prepare_block()
            gradients.reducer.refuse_block(self._sends)
        self._loss = loss
        # Without a graph it yields only the scale, for a loop of micro-batches to multiply by.
        self._has_more_passes = not loss.requires_grad
        known, leaves = self._members[0].store.ledger.rows, leaves_of(loss)
        _arrivals.open_blocks.append(weakref.ref(self))
        for gradients in self._members:
            # Two optimizers' early collectives could come in another order on another rank.
            self._open(gradients, overlap=len(self._members) == 1)
        if not known.keys() >= set(map(id, leaves)):
            self._open_strays([leaf for leaf in leaves if id(leaf) not in known])
        scaled = self._scaler.apply(loss)
        if scaled.grad_fn is not None:
            scaled.grad_fn.register_prehook(partial(_note_pass, self._graphs, weakref.ref(self)))
        return scaled

    def cover(self, listener: _arrivals.Listener) -> None:
        """A gradient is about to arrive, perhaps for a parameter that no open optimizer has."""
        weight = listener.weight()
        if weight is not None:
            self._open_strays([weight])
        owners = listener.owners()
        if owners and not any(owner.is_in_block for owner in owners):
            owners[-1].prepare_block()
            self._open(owners[-1], overlap=False)

    def close(self, delay_overflow_check: bool) -> None:
        scaler, inv_scale = self._scaler, None
        self._close(scaler.found_inf if self._checks else None, complete=True)
        if self._checks:
            # An enclosing block has yet to unscale by the present scale.
            is_nested = bool(_arrivals.open_blocks and self._others_of_its_scaler())
            waits = delay_overflow_check or not self._sends or is_nested
            loss = self._loss.detach()
            if has_peers():
                self._name_flag_groups()
            for gradients in self._opened:
                is_member = gradients in self._members
                held_back = gradients.wait_for(scaler, loss, reports=is_member)
                # The ranks must agree, and only the block that reduces shows each the others' infs.
                waits |= held_back and is_member
            if not waits:
                inv_scale = scaler.update(loss)[1]
        for gradients in self._opened:
            gradients.pin_inv_scale(inv_scale)
        self._opened = []

    def abandon(self) -> None:
        """After an exception the gradients are unscaled as ever, but the scale does not move."""
        found_inf = no_overflow(self._scaler.found_inf.device) if self._checks else None
        self._close(found_inf, complete=False)
        for gradients in self._opened:
            gradients.pin_inv_scale()
            if found_inf is not None:
                gradients.overflow.set_skip(found_inf)
        self._opened = []

    def give_up(self) -> None:
        """After an exception in `open`, `close` or `abandon`, only clearing can mend the rest."""
        self._unlist()
        for gradients in self._opened:
            gradients.give_up_block()
        for store in self._strays:
            store.ledger.in_block = False

    def _open(self, gradients: Gradients, overlap: bool) -> None:
        self._opened.append(gradients)
        is_named = gradients in self._members
        opening = Opening(self._scaler, self._loss, is_named, self._sends, overlap)
        gradients.open_block(opening, self._has_more_passes)

    @_torch.disable_dynamo
    def _expect_more_passes(self) -> None:
        self._has_more_passes = True
        for gradients in self._opened:
            gradients.expect_more_passes()

    def _open_strays(self, leaves: list[Tensor]) -> None:
        """Opens those of `leaves` that are parameters in no optimizer."""
        if not all(map(_is_parameter, leaves)):
            _inputs.find_trained()
        self._inputs += [leaf for leaf in leaves if not _is_parameter(leaf)]
        weights = [leaf for leaf in leaves if _is_parameter(leaf) and self._lacks(leaf)]
        if weights:
            for _, gradients in live_gradients():  # A script may have just added them to a group.
                if gradients.policy.device is not None:
                    gradients.refresh()
        weights = list(filter(_is_stray, weights))
        if not weights:
            return
        store, scale = GradStore(weights), None if self._scaler.is_one else self._scaler.scale
        self._strays.append(store)
        self._stray_ids.update(map(id, weights))
        store.enlist()
        if store.any():
            store.rescale(scale, None)
            if has_peers():  # A wrapper may average them.
                store.carry(scale, None)
        store.begin_block(scale, is_sent=True)

    def _lacks(self, param: Tensor) -> bool:
        blocks = (self, *self._others_of_its_scaler())
        return _is_stray(param) and not any(id(param) in block._stray_ids for block in blocks)

    def _others_of_its_scaler(self) -> list[Block]:
        blocks: list[Any] = [reference() for reference in _arrivals.open_blocks]
        return [x for x in blocks if x and x is not self and x._scaler is self._scaler]

    def _close(self, found_inf: Tensor | None, complete: bool) -> None:
        self._unlist()
        opened, count = self._opened, len(self._members)
        if len(opened) > count + 1:  # Guests arrive in another order on another rank.
            opened[count:] = [each for _, each in live_gradients() if each in opened[count:]]
        for gradients in opened:
            gradients.end_backward(complete)
        for gradients in opened:
            gradients.close_block(found_inf, any(self._graphs))
        if self._strays:
            self._close_strays(found_inf)
        if self._inputs and not self._scaler.is_one:
            _inputs.note_scaled(self._inputs, self._scaler.inv_scale, found_inf)

    def _close_strays(self, found_inf: Tensor | None) -> None:
        inv_scale: Any = None if self._scaler.is_one else self._scaler.inv_scale
        if found_inf is not None and has_peers():
            # The other ranks may know nothing of these gradients, and all must take the same steps.
            found_inf = found_inf.clone()
        for store in self._strays:
            store.end_backward()
            store.close(inv_scale, found_inf, defers=False, hides=False)
        if found_inf is not None and inv_scale is not None:
            for store in self._strays:
                store.wipe(found_inf)

    def _name_flag_groups(self) -> None:
        """A guest's inf may be on one rank only. Whether there could be one, every rank knows."""
        unlisted = (each for _, each in live_gradients() if each not in self._members)
        for_guests = []
        if any(each.policy.device is not None for each in unlisted):
            for_guests = [group for each in self._members for group in each.reducer.replicas()]
        for gradients in self._members:
            self._scaler.flag_groups[id(gradients)] = [*gradients.flag_groups(), *for_guests]

    def _unlist(self) -> None:
        with suppress(ValueError):
            _arrivals.open_blocks.remove(weakref.ref(self))


def _note_pass(graphs: list[bool], reference: weakref.ref[Block], _: object) -> None:
    graphs.append(torch.is_grad_enabled())
    if len(graphs) == 2 and (block := reference()):
        block._expect_more_passes()


def _is_parameter(leaf: Tensor) -> bool:
    return isinstance(leaf, nn.Parameter) or _arrivals.is_watched(leaf)


def _is_stray(param: Tensor) -> bool:
    """It also hooks a lazy parameter, which could not be hooked before its first forward pass."""
    return not _arrivals.listener_of(param).owners()
