"""Tells the user about skipped steps."""

from __future__ import annotations

import warnings

from ..gradients._overflow import Outcome
from ._state import _amp_state

_PATIENCE = 10  # skipped steps in a row before a static scale is called stuck

_FIND_IT = (
    "Steps are skipped without further messages until the gradients are finite again. To find the "
    "module and the op where it begins, run `apex-adapt trace --numerics SCRIPT`, or wrap the loop "
    "in apex_adapt.profiler.numerics(model)."
)


class OverflowLog:
    """One optimizer's. It is called with the outcomes of each step's checks."""

    def __init__(self) -> None:
        self._skipped_in_a_row = 0
        self._warned = False

    def __call__(self, outcomes: list[Outcome]) -> None:
        for first in outcomes:
            if first.overflowed:
                self._skipped([x for x in outcomes if x.scaler is first.scaler][-1])
                return
        self._skipped_in_a_row, self._warned = 0, False

    def _skipped(self, latest: Outcome) -> None:
        self._skipped_in_a_row += 1
        if self._warned:
            return
        scaler = latest.scaler
        if _amp_state.verbosity:
            line = "Gradient overflow.  Skipping step"
            if scaler is not None:
                line += f", loss scaler {scaler.loss_id} reducing loss scale to {latest.scale}"
            print(line)
        if scaler is not None and scaler.dynamic:
            is_stuck = bool(latest.overflowed) and not latest.scale_fell()
        else:
            is_stuck = self._skipped_in_a_row >= _PATIENCE
        if is_stuck:
            self._warned = True
            warnings.warn(f"{_why_stuck(latest)} {_FIND_IT}", RuntimeWarning, stacklevel=2)


def _why_stuck(outcome: Outcome) -> str:
    if outcome.scaler is None:
        return "gradients are still inf or NaN, and they come from no amp.scale_loss block."
    limit, remedy = "its floor", "a lower min_loss_scale"
    if not outcome.scaler.dynamic:
        limit, remedy = "static", "loss_scale='dynamic'"
    return (
        f"gradients are still inf or NaN, and the loss scale ({outcome.scale}) is {limit}. If the "
        "loss itself is inf or NaN, loss scaling cannot cure that: check the data and the learning "
        f"rate, or try half_dtype=torch.bfloat16. Otherwise try {remedy}."
    )
