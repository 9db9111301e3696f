"""What amp asks of an optimizer's gradients."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..combine._ranks import Group
from ..dispatch import Backend
from ._overflow import Outcome
from ._views import CombineOptions


class Policy(NamedTuple):
    """The defaults are those of an optimizer without amp."""

    device: torch.device | None = None
    """Where amp keeps its flags; None without amp."""

    backend: Backend | None = None
    """That of `device`, which brings the flags to the host."""

    fused: bool = False
    """The engine makes the step, so a factor can be left pending for it."""

    checks: bool = False
    """A step on inf or NaN is skipped."""

    needs_scale: bool = False
    """There is a loss scale for fp16, which a backward outside `scale_loss` misses."""

    defers: bool = False
    """A block only checks the gradients, and whoever reads them first unscales them."""

    narrow: bool = False
    """Micro-batches add up in 24 bits, since the optimizer keeps no fp32 tensor per weight."""

    combine: CombineOptions | None = None
    """None without `combine_grad`."""

    scalers: Sequence[Any] = ()
    """The loss scalers of the call of `initialize`."""

    flag_groups: Sequence[Group] = ()
    """`overflow_group`, if one was given."""

    report: Callable[[list[Outcome]], None] | None = None
    """Is told of each step's checks for overflow."""

    admit: Callable[[Optimizer, Sequence[dict[str, Any]]], list[Tensor]] | None = None
    """Prepares parameter groups that may be new, as by putting masters in them.

    It returns the frozen weights for which it must be called again once they are trainable.
    """
