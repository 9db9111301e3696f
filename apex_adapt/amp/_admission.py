"""What becomes of the weights that an optimizer under amp has: their masters and gradients."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from ..dispatch._walk import has_plain_storage
from ..optimizers._engine import is_sharded, runs_on_engine
from ..optimizers._storage import HALVES
from ..reduce._combine_ddp import start_equal
from ..weights import _watched
from ..weights._master import InOptimizer, OnHost, drop_master, master_of, weights_of
from ..weights._weight import make_weight
from ._options import Options
from ._swap import swap_in_masters

# Before that release the compiler cannot trace a `Weight`, and O1 can do without one.
_COMPILES_WEIGHTS = torch.__version__ >= "2.8"


def keeps_masters(optimizer: Any) -> bool:
    """Whether the optimizer has the low bits of each weight in its own state."""
    return getattr(optimizer, "_keeps_masters", False) and not is_sharded(optimizer)


def admit(options: Options, optimizer: Any, groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    """Prepares parameter groups that may be new.

    Returns the frozen weights for which it must be called again once they are trainable.
    """
    params = [param for group in groups for param in group["params"]]
    weights, frozen = weights_of(params), []
    halves = [param for param in params if param.dtype in HALVES]
    _watched.stop(weight for weight in weights if weight.requires_grad)
    if options.combine_ddp:
        start_equal(params)
    if is_sharded(optimizer):
        for weight in halves:
            master = master_of(weight)
            values = None if master is None else master.read()
            drop_master(weight)
            if values is not None and weight.requires_grad:
                _adopt(optimizer, weight, values)
            make_weight(weight).widen(torch.float32)
    elif not options.master_weights:
        for weight in halves:
            if isinstance(master_of(weight), OnHost):  # The first step would make it useless.
                drop_master(weight)
    elif keeps_masters(optimizer):
        # A distributed checkpoint leaves a frozen weight's state out, so amp keeps its master.
        frozen = [weight for weight in halves if not weight.requires_grad]
        _hand_over_masters([weight for weight in halves if weight.requires_grad], optimizer)
    else:
        frozen = swap_in_masters(optimizer, groups)
    wanted = options.master_weights or options.defer_unscale or _COMPILES_WEIGHTS
    if wanted and runs_on_engine(optimizer) and all(map(_is_ordinary, weights)):
        for weight in weights:
            make_weight(weight)  # Its gradient can then wait to be unscaled until it is read.
    return frozen


def _hand_over_masters(weights: list[Tensor], optimizer: Any) -> None:
    is_narrow = optimizer.storage is not None
    if not is_narrow:  # It is offloaded, and has whole masters in its state.
        optimizer.master_weights = True
    for weight in weights:
        master = master_of(weight)
        if isinstance(master, InOptimizer) and master.optimizer() is optimizer:
            continue
        values = None if master is None else master.read()
        InOptimizer(weight, optimizer)
        if values is not None:
            _adopt(optimizer, weight, values)
        # bf16 has the range of a true gradient, which can then stay as narrow as the weight.
        stays = is_narrow and weight.dtype is torch.bfloat16
        make_weight(weight).widen(None if stays else torch.float32)


def _adopt(optimizer: Any, weight: Tensor, values: Tensor) -> None:
    """Only the low bits are new, so a backward pass that has saved the weight may go ahead."""
    with _torch.preserve_version(weight):
        optimizer._adopt_master(weight, values)


def _is_ordinary(weight: Tensor) -> bool:
    """A subclass with behaviour of its own, such as a DTensor, keeps its class."""
    is_plain = type(weight).__torch_function__ is nn.Parameter.__torch_function__
    return is_plain and not nn.parameter.is_lazy(weight) and has_plain_storage(weight)
