"""GELU's tanh form where a model writes it out, as GPT-2's does: eight ops become torch's one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._arguments import autocast_dtype, autocast_state
from .._guards import Guards
from . import _recompute
from ._proofs import Unproven
from ._swap import Fused, Swap, may_fuse, note_unfused
from ._trial import Trial, agree, argument_names, trial_conditions

_SCALES = (1, 4, 1e4)


class WrittenGelu(Fused):
    _is_for_tracers = False

    def _fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not may_fuse("bias_act", args[0]):
            return self._own_forward(*args, **kwargs)
        (x,) = args
        kind = (x.ndim, x.shape[-1:], x.dtype, x.device, autocast_state(x), self.training)
        if flaw := self._proofs.outcome(self, kind, _prove, self, self._original, x):
            note_unfused("bias_act", x, f"{type(self).__name__}, which {flaw},")
            return self._own_forward(x)
        y = F.gelu(x, approximate="tanh")
        if self._recomputes and _recompute.is_worth_freeing(y):
            _recompute.offer(y)
        return y


def find_activation(module: nn.Module) -> list[Swap]:
    """Any other activation is as fast as it can be, so it is no near miss."""
    if "gelu" not in type(module).__name__.lower() or len(argument_names(module)) != 1:
        return []
    try:
        _prove(Guards(), module, type(module), torch.empty(1, 1, 16, device="meta"))
    except Unproven:
        return []
    return [Swap(module, WrittenGelu, {})]


def _prove(guards: Guards, module: nn.Module, cls: type, like: Tensor) -> None:
    """For inputs with the dtype, the device, the rank and the width of `like`."""
    if like.dim() < 2 or not like.is_floating_point():
        raise Unproven("is not called on rows of floats")
    with trial_conditions():
        trial = Trial(guards, like.shape[-1:], like)
        shape = [*[trial.free] * (like.dim() - 1), like.shape[-1]]
        x = trial.leaf(like.dtype, shape, *_SCALES)
        y = trial.run(trial.method(module, cls, "forward"), x)
        trial.require_unchanged(x)
        values = trial.values(x)
        is_gelu = agree(trial.values(y), F.gelu(values, approximate="tanh"), values.abs())
    # Autocast may widen a power, which is moot as it narrows the result for the next product.
    is_typed = trial.dtype(y) is like.dtype or autocast_dtype(like) is like.dtype
    if not (is_gelu and is_typed and trial.op_count > 1):
        raise Unproven("is not the tanh form of GELU, written out")
