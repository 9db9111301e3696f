"""What amp does when an optimizer that it has never been given is about to step."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from .. import _torch
from ..gradients import _inputs
from ..weights._weight import gradient_of
from . import _followers, _optimizer
from ._state import _amp_state


@_torch.disable_dynamo
def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """One with a cast model's weights needs their masters, so it joins, as in `scale_loss`."""
    # This hook comes before every optimizer's step. `args` begins with the optimizer.
    _followers.before_step(optimizer, any(map(callable, (*args[1:], *kwargs.values()))))
    if "_amp_stash" in vars(optimizer) or _optimizer.is_part_of_another(optimizer):
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    _inputs.make_parameters(params)
    if any(x and x.dtype for x in map(gradient_of, params)):
        _optimizer.join(optimizer, _amp_state.setups[0])
