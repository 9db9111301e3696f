"""The loss scaler. Its numbers live on the device; reading one from Python costs a sync."""

from __future__ import annotations

from typing import Any, Mapping, MutableSet, Sequence
from weakref import WeakSet

import torch
from torch import Tensor

from ..combine._ranks import Group, has_peers
from ..dispatch._router import launch_of
from ..dispatch._runtime import Runtime, runtime
from ..gradients._overflow import Overflow, no_overflow, share_flag
from ._options import Options, checked_scale


class LossScaler:
    """The underscored properties are apex's, which training code reads and assigns."""

    def __init__(
        self, loss_id: int, options: Options, chosen: Runtime, device: torch.device
    ) -> None:
        self.loss_id = loss_id
        self.dynamic = options.dynamic
        self.policy = options.scale_policy
        self.found_inf = no_overflow(device)
        self._state = torch.zeros(
            3, dtype=torch.float32, device=runtime().scalar_device("update_scale", device)
        )
        self.scale, self.inv_scale = self._state[0].data, self._state[1].data
        self.waiting: MutableSet[Overflow] = WeakSet()  # for the next update to set their flags
        self.last_outcome: Tensor | None = None
        self.flag_groups: dict[int, Sequence[Group]] = {}  # to all-reduce `found_inf` over, by id
        self._runtime = chosen
        self._loss_scale = options.initial_scale

    def loss_scale(self) -> float:
        return self.scale.item()

    def apply(self, loss: Tensor) -> Tensor:
        if self.is_one:
            return loss
        return loss * (self.scale if self.scale.is_cpu else self.scale.to(loss.device))

    def update_scale(self) -> bool:
        """Moves the scale after a block with `delay_overflow_check`; true if it overflowed."""
        return bool(self.update(self.scale)[0])

    def update(self, loss: Tensor) -> Tensor:
        """Updates the scale by the blocks since the last update. Returns the backend's outcome."""
        if self._runtime.saturates:
            self._runtime.backend.take_overflow_status(self.found_inf)
        policy = self.policy
        if has_peers():
            groups = [group for groups in self.flag_groups.values() for group in groups]
            # On a chip that saturates, no inf travels with the gradients to tell the other ranks.
            share_flag(self.found_inf, [None] if self._runtime.saturates else groups)
            # A bad loss shows on one rank only, and all must stop at the same floor.
            policy = policy._replace(min_scale=policy.min_scale_for_bad_loss)
        self.flag_groups.clear()
        launch = launch_of("update_scale", self.found_inf.device)
        total = launch.place(loss if loss.dim() == 0 else loss.sum())
        assert total is not None
        outcome = launch.backend.update_scale(self._state, policy, self.found_inf, total)
        self.last_outcome = outcome
        while self.waiting:
            self.waiting.pop().record(self, outcome)
        return outcome

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self._loss_scale, "unskipped": self._unskipped}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._loss_scale, self._unskipped = saved["loss_scale"], saved["unskipped"]

    @property
    def _loss_scale(self) -> float:
        return self.loss_scale()

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        self.scale.fill_(checked_scale("a loss scale", value))
        torch.div(torch.ones_like(self.scale), self.scale, out=self.inv_scale)
        self.is_one = not self.dynamic and value == 1

    @property
    def _unskipped(self) -> int:
        return int(self._state[2])

    @_unskipped.setter
    def _unskipped(self, value: int) -> None:
        self._state[2].fill_(value)

    @property
    def _scale_seq_len(self) -> float:
        return self.policy.window

    @_scale_seq_len.setter
    def _scale_seq_len(self, value: int) -> None:
        self.policy = self.policy._replace(window=value)
