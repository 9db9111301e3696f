"""Lets `torch.distributed.checkpoint` name the parameters of an optimizer that holds masters.

Its `get_state_dict` and `set_state_dict` name an optimizer's tensors by finding them in the model,
where no master is. They have no hook for that, so two of their inner functions are wrapped.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..dispatch import _patches
from ._swap import master_of


def name_masters(wanted: bool) -> None:
    if wanted and dist.is_available():
        _patches.checkpoint_names.apply(_naming_masters)
    else:
        _patches.checkpoint_names.undo()


def _naming_masters(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(model: nn.Module, optimizers: Sequence[Optimizer], *args: Any) -> Any:
        held = {
            id(x) for each in optimizers for group in each.param_groups for x in group["params"]
        }
        pairs = ((weight, master_of(weight)) for weight in model.parameters())
        masters = {weight: x for weight, x in pairs if x is not weight and id(x) in held}
        if not masters:
            return function(model, optimizers, *args)
        names = args[-1].fqn_param_mapping
        names.update((master, names[weight]) for weight, master in masters.items())
        return function(_with_masters(model, masters), optimizers, *args)

    return wrapper


def _with_masters(model: nn.Module, masters: dict[Any, Any]) -> nn.Module:
    """A shallow copy of `model`, whose `named_parameters` has the masters for their weights."""

    def named_parameters() -> Iterator[tuple[str, Tensor]]:
        return ((name, masters.get(param, param)) for name, param in model.named_parameters())

    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), named_parameters=named_parameters)
    return stand_in
