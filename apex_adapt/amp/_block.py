"""One `scale_loss` block, over the gradients of all its optimizers."""

from __future__ import annotations

from typing import Collection

from torch import Tensor

from ..gradients._gradients import Gradients, Phase
from ..gradients._overflow import no_overflow
from ._scaler import LossScaler


class Block:
    def __init__(
        self, members: list[Gradients], scaler: LossScaler, checks: bool, delay_unscale: bool
    ) -> None:
        self._members, self._scaler = members, scaler
        self._checks, self._delays = checks, delay_unscale
        self._opened: list[tuple[Gradients, Collection[int]]] = []

    def open(self, loss: Tensor) -> Tensor:
        """Returns the scaled loss. A refusal comes before anything has changed."""
        served: set[int] = set()  # the ids of the shared weights of the optimizers so far
        members: list[tuple[Gradients, Collection[int]]] = []
        for gradients in self._members:
            gradients.prepare_block()
        for gradients in self._members:
            members.append((gradients, served & gradients.shared))
            if members[-1][1] and gradients.policy.defers:
                raise ValueError(
                    "two optimizers of this scale_loss share a parameter, which defer_unscale "
                    "cannot serve. Give the parameter to one of them, or leave defer_unscale off."
                )
            served |= gradients.shared
        self._opened = members
        for gradients, theirs in members:
            gradients.open_block(self._scaler, theirs)
        for gradients in self._members:
            # Two optimizers' early collectives could come in another order on another rank.
            gradients.before_backward(self._scaler, not self._delays, overlap=len(members) == 1)
        return self._scaler.apply(loss)

    def close(self, loss: Tensor, delay_overflow_check: bool) -> None:
        scaler, loss = self._scaler, loss.detach()
        for gradients in self._members:
            gradients.after_backward(scaler, not self._delays, complete=True)
        found_inf = scaler.found_inf if self._checks else None
        for gradients, served in self._opened:
            gradients.close_block(scaler, found_inf, self._delays, served)
        if found_inf is not None and not self._delays:
            waits = delay_overflow_check
            for gradients in self._members:
                groups, held_back = gradients.reducer.reduction(gradients.buffers)
                gradients.overflow.wait_for(scaler, loss, [*groups, *gradients.policy.flag_groups])
                # The ranks must agree, and only the block that reduces shows each the others' infs.
                waits |= held_back
            if not waits:
                scaler.update(loss)
        self._opened = []

    def abandon(self) -> None:
        """After an exception the gradients are unscaled as ever, but the scale does not move."""
        for gradients in self._members:
            gradients.after_backward(self._scaler, not self._delays, complete=False)
        found_inf = no_overflow(self._scaler.found_inf.device) if self._checks else None
        for gradients, served in self._opened:
            gradients.close_block(self._scaler, found_inf, False, served)
        if found_inf is not None:
            for gradients in self._members:
                gradients.overflow.set_skip(found_inf)
        self._opened = []

    def give_up(self) -> None:
        """After an exception in `open`, `close` or `abandon`, only clearing can mend the rest."""
        for gradients, _ in self._opened:
            gradients.phase = Phase.UNKNOWN_SCALE
