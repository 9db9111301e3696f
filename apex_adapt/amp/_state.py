"""The process-wide record of the calls of `initialize`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..dispatch._runtime import Runtime
from ._options import Options
from ._scaler import LossScaler


@dataclass(eq=False)
class Setup:
    """What one call of `initialize` has set up. It keeps none of the user's objects alive."""

    options: Options
    runtime: Runtime
    device: torch.device
    scalers: list[LossScaler]
    models: WeakSet[Module] = field(default_factory=WeakSet)
    optimizers: WeakSet[Optimizer] = field(default_factory=WeakSet)


class AmpState:
    """Known to apex users as `amp._amp_state`.

    Attributes:
        setups: the newest first.
        disabled: the latest call had `enabled=False`.
        hard_override: an argument that contradicts the opt level is left out, and not refused.
        loaded: scaler states, per call and `loss_id`, that wait for calls still to come.
        replaced_runtime: the runtime from before the first `profile=`, if there has been one.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.setups: list[Setup] = []
        self.disabled = False
        self.hard_override = False
        self.verbosity = 1
        self.loaded: list[dict[int, dict[str, Any]]] = []
        self.replaced_runtime: list[Runtime | None] = []

    @property
    def loss_scalers(self) -> list[LossScaler]:
        return self._newest().scalers

    @property
    def opt_properties(self) -> Options:
        return self._newest().options

    def training_setups(self) -> list[Setup]:
        """Those whose optimizers are alive, or else the newest. A frozen model's has no scale."""
        return [setup for setup in self.setups if setup.optimizers] or self.setups[:1]

    def _newest(self) -> Setup:
        if not self.setups:  # `hasattr` is the usual test for this
            raise AttributeError("amp.initialize has not been called")
        return self.training_setups()[0]


_amp_state = AmpState()
