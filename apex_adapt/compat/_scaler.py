"""`apex.amp.scaler`: a view of amp's loss scaler, with apex's private names and constructor."""

from __future__ import annotations

from typing import Any, List, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..amp import _scaler
from ..amp._options import resolve
from ..dispatch._column import Column
from ..dispatch._router import Scale
from ..dispatch._runtime import runtime
from ._view import View


def scaling_arguments(
    init_scale: float | None = None,
    scale_factor: float | None = None,
    scale_window: int | None = None,
    min_loss_scale: float | None = None,
    max_loss_scale: float | None = None,
    *,
    scale_growth_factor: float | None = None,
    scale_backoff_factor: float | None = None,
) -> dict[str, Any]:
    """The options of either apex's `LossScaler`, as arguments of `amp.initialize`."""
    arguments = {
        "dynamic_init_scale": init_scale,
        "scale_growth_factor": scale_growth_factor or scale_factor,
        "scale_backoff_factor": scale_backoff_factor or (scale_factor and 1 / scale_factor),
        "scale_window": scale_window,
        "min_loss_scale": min_loss_scale,
        "max_loss_scale": max_loss_scale,
    }
    return {name: value for name, value in arguments.items() if value is not None}


_USER_FLAGS: WeakKeyDictionary[_scaler.LossScaler, Tensor] = WeakKeyDictionary()
"""Each scaler's `_overflow_buf`, which all views of that scaler share."""


class LossScaler(View[_scaler.LossScaler]):
    """A scaler of the user's own. After `loss_scale` come the options of `scaling_arguments`.

    `LossScaler.of(scaler)` is the view of a scaler that `amp.initialize` has made.
    """

    def __init__(self, loss_scale: float | str, *args: Any, **kwargs: Any) -> None:
        given = {"opt_level": "O1", "loss_scale": loss_scale, **scaling_arguments(*args, **kwargs)}
        active = runtime()
        options = resolve(given, active.profile)
        super().__init__(_scaler.LossScaler(0, options, active, active.backend.device()))

    @property
    def _overflow_buf(self) -> Tensor:
        """A flag for the user's own checks, which the next `update_scale` reads and clears."""
        if self._viewed not in _USER_FLAGS:
            self._overflow_buf = self._viewed.found_inf.new_zeros(1, dtype=torch.int32)
        return _USER_FLAGS[self._viewed]

    @_overflow_buf.setter
    def _overflow_buf(self, flag: Tensor) -> None:
        _USER_FLAGS[self._viewed] = flag

    @property
    def _has_overflow(self) -> bool:
        """Whether the latest block overflowed."""
        scaler = self._viewed
        outcome = None if scaler.waiting else scaler.last_outcome
        return bool((outcome is not None and outcome[0]) or scaler.found_inf)

    @_has_overflow.setter
    def _has_overflow(self, value: bool) -> None:
        self._viewed.last_outcome = None
        self._viewed.found_inf.fill_(bool(value))

    @property
    def dynamic(self) -> bool:
        return self._viewed.dynamic

    @dynamic.setter
    def dynamic(self, value: bool) -> None:
        scaler = self._viewed
        if scaler.dynamic != value:
            given = {"opt_level": "O1", "loss_scale": "dynamic" if value else 1}
            scaler.dynamic = value
            scaler.policy = resolve(given, runtime().profile).scale_policy
            scaler._loss_scale = scaler._loss_scale  # The setter notes a static scale of 1.

    @property
    def _min_loss_scale(self) -> float:
        return self._viewed.policy.min_scale

    @_min_loss_scale.setter
    def _min_loss_scale(self, value: float) -> None:
        scaler = self._viewed
        scaler.policy = scaler.policy._replace(min_scale=value, min_scale_for_bad_loss=value)

    @property
    def _max_loss_scale(self) -> float:
        return self._viewed.policy.max_scale

    @_max_loss_scale.setter
    def _max_loss_scale(self, value: float) -> None:
        self._viewed.policy = self._viewed.policy._replace(max_scale=value)

    def update_scale(self) -> bool:
        found_inf, flag = self._viewed.found_inf, _USER_FLAGS.get(self._viewed)
        if flag is not None:
            found_inf.masked_fill_(flag.any().to(found_inf.device), 1)
            flag.zero_()
        return self._viewed.update_scale()

    def clear_overflow_state(self) -> None:
        self._has_overflow = False
        self._overflow_buf.zero_()

    def unscale(
        self,
        model_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        unused_scale: object,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """master = model / scale. The two lists may be the same, whatever the flag says."""
        scaler = self._viewed
        factor = scaler.inv_scale if scale_override is None else torch.tensor(1 / scale_override)
        Scale()(factor, scaler.found_inf, x=Column.of(model_grads), out=Column.of(master_grads))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """apex's `FP16_Optimizer` pickles its scaler into each checkpoint."""
        LossScaler.__init__(self, "dynamic" if state["dynamic"] else 1)
        for name in _PICKLED:
            if state.get(name) is not None:
                setattr(self, name, state[name])


class LossScalers(List[LossScaler]):
    """Views of one `initialize`'s scalers. A scaler assigned to an index replaces amp's there."""

    def __init__(self, scalers: list[_scaler.LossScaler]) -> None:
        super().__init__(map(LossScaler.of, scalers))
        self._scalers = scalers

    def __setitem__(self, index: Any, scaler: Any) -> None:
        super().__setitem__(index, scaler)
        self._scalers[:] = [view._viewed for view in self]


_PICKLED = (
    "dynamic",
    "_loss_scale",
    "_unskipped",
    "_scale_seq_len",
    "_min_loss_scale",
    "_max_loss_scale",
)
