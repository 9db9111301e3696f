"""The flag that skips an optimizer's step, and the one place that shares it between ranks."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Callable, Iterable, MutableSet, NamedTuple, Protocol, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ..combine._ranks import Group, has_peers, talking
from ..dispatch import Backend


class Scaler(Protocol):
    """What the gradients need of amp's `LossScaler`."""

    loss_id: int
    dynamic: bool
    is_one: bool  # The scale is a static 1.
    scale: Tensor
    inv_scale: Tensor
    found_inf: Tensor
    waiting: MutableSet[Overflow]
    flag_groups: dict[int, Sequence[Group]]

    def apply(self, loss: Tensor) -> Tensor: ...

    def update(self, loss: Tensor) -> Tensor: ...


class Outcome(NamedTuple):
    """One check for overflow, on the host. Gradients that no block made have no scaler."""

    scaler: Scaler | None
    overflowed: float
    inv_scale_before: float = 1.0
    scale: float = 1.0

    def scale_fell(self) -> bool:
        return not math.isclose(self.scale * self.inv_scale_before, 1, rel_tol=1e-6)


class _Check(NamedTuple):
    scaler: Scaler | None
    read: Callable[[bool], list[float] | None]  # as `Backend.read_later` returns it


class Repeated(NamedTuple):
    """The flag of a step, for another on the same gradients, whose inf may have been wiped."""

    skip: Tensor
    first: weakref.ref[Tensor]
    version: int

    def is_about(self, first: Tensor | None) -> bool:
        # References are compared, never followed: torch does not allow that of a gradient's.
        is_same = first is not None and self.first is weakref.ref(first)
        return is_same and first is not None and self.version == first._version


class Overflow:
    """Whether the next step is to be skipped. Each flag is a 0-d tensor, or None for "no".

    Attributes:
        skip, last_skip: the flags of the next step and of the latest.
        had_grads: the latest check found a gradient. If not, having none now does not mean that
            they were cleared.
    """

    def __init__(
        self, backend: Backend | None, report: Callable[[list[Outcome]], None] | None
    ) -> None:
        self.skip: Tensor | None = None
        self.last_skip: Tensor | None = None
        self.repeated: Repeated | None = None
        self.had_grads, self._reports = False, True
        self.awaited: dict[Scaler, Tensor] = {}  # each with the loss of its latest block
        self._checks: list[_Check] = []
        self._unreported: deque[list[_Check]] = deque()
        self._backend, self._report = backend, report

    def set_skip(self, found_inf: Tensor) -> None:
        self.skip = found_inf if self.skip is None else self.skip + found_inf.to(self.skip.device)

    def wait_for(self, scaler: Scaler, loss: Tensor, reports: bool) -> None:
        """A block has ended, and the scaler's next update will say whether it overflowed."""
        self.awaited[scaler], self._reports = loss, reports
        scaler.waiting.add(self)

    def record(self, scaler: Scaler | None, outcome: Tensor) -> None:
        """`outcome` has the numbers of an `Outcome`, still on the device."""
        self.set_skip(outcome[0])
        if scaler is not None:
            self.awaited.pop(scaler, None)
        if self._backend is not None and (self._reports or scaler is None):
            self._checks.append(_Check(scaler, self._backend.read_later(outcome)))

    def clear(self) -> None:
        """The gradients that the flag was about are gone."""
        while self.awaited:
            scaler, _ = self.awaited.popitem()
            scaler.waiting.discard(self)
            if has_peers() and not scaler.waiting:
                scaler.found_inf.zero_()  # The other ranks will never see this rank's inf.
        self.skip, self.repeated, self._checks, self.had_grads = None, None, [], False

    def scale_fell(self) -> bool:
        """Whether another try would run at a lower scale. It costs a sync."""
        outcomes = _read(self._checks, wait=True) or ()
        return any(outcome.overflowed and outcome.scale_fell() for outcome in outcomes)

    def end_step(self, first_grad: Callable[[], Tensor | None] | None) -> None:
        skip = self.last_skip = self.skip
        self.repeated = None
        may_be_set = skip is not None and (not skip.is_cpu or bool(skip))
        if skip is not None and may_be_set and first_grad and (first := first_grad()) is not None:
            self.repeated = Repeated(skip, weakref.ref(first), first._version)
        if self._checks:
            self._unreported.append(self._checks)
        self.skip, self._checks = None, []
        self.report(wait=False)

    def report(self, wait: bool) -> None:
        """Passes on the outcomes of past steps, as far as they have reached the host."""
        while self._unreported and (outcomes := _read(self._unreported[0], wait)):
            self._unreported.popleft()
            if self._report is not None:
                self._report(outcomes)


def _read(checks: list[_Check], wait: bool) -> list[Outcome] | None:
    outcomes = []
    for scaler, read in checks:
        values = read(wait)
        if values is None:
            return None
        outcomes.append(Outcome(scaler, *values))
    return outcomes


def share_flag(found_inf: Tensor, groups: Iterable[Group]) -> None:
    """Sets the flag on every rank of these groups, if it is set on any."""
    for group in dict.fromkeys(groups):
        with talking("the overflow flag"):
            dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)


def no_overflow(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device)
