"""What amp asks of an optimizer's gradients."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..combine._ranks import Group
from ._combined import CombineOptions
from ._overflow import Outcome


class Policy(NamedTuple):
    """The defaults are those of an optimizer without amp."""

    device: torch.device | None = None
    """Where amp keeps its flags; None without amp."""

    fused: bool = False
    """The engine makes the step, so a factor can be left pending for it."""

    checks: bool = False
    """A step on inf or NaN is skipped."""

    scales: bool = False
    """There is a loss scale, which a backward outside `scale_loss` misses."""

    defers: bool = False
    """A block leaves the gradients scaled, for the step to unscale as it reads them."""

    narrow: bool = False
    """16-bit gradients have no masters to be unscaled into, so they are deferred where possible."""

    combine: CombineOptions | None = None
    """None without `combine_grad`."""

    flag_groups: Sequence[Group] = ()
    """`overflow_group`, if one was given."""

    report: Callable[[list[Outcome]], None] | None = None
    """Is told of each step's checks for overflow."""

    admit: Callable[[Optimizer, Sequence[dict[str, Any]]], list[Tensor]] | None = None
    """Prepares parameter groups that may be new, as by putting masters in them.

    It returns the frozen weights for which it must be called again once they are trainable.
    """
