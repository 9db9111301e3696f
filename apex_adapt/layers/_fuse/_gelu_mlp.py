"""An MLP's bias and the GELU after it, whose backward kernel also sums the bias's gradient."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, nn

from ...dispatch._layer_contract import layer_ops
from ...dispatch._runtime import runtime
from .._bias_act import bias_act
from .._guards import Guards, member
from . import _recompute
from ._activations import WrittenGelu
from ._gate import KERNELS
from ._gate_proof import prove_gelu_mlp
from ._projections import bare_parameters, narrowed
from ._proofs import Unproven
from ._swap import Fused, Swap
from ._trial import argument_names, in_both_modes

_NAMED_AS_AN_MLP = re.compile("mlp|feed_?forward|ffn|intermediate", re.IGNORECASE)


class GeluMLP(Fused):
    """Its own code is no fallback: only a large call that trains the bias has anything to gain."""

    _part = "bias"
    _is_for_tracers = False

    def _fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _recompute.is_worth_planning(args[0]):
            y = self._by_steps(args[0])
            if y is not None:
                return y
        return self._own_forward(*args, **kwargs)

    def _by_steps(self: Any, x: Tensor) -> Any:
        steps = self._proofs.outcome(self, self.training, prove_gelu_mlp, self, self._original)
        if isinstance(steps, str):
            return None
        (first, _), (gelu, _), *rest = steps
        weight, bias = bare_parameters(self._proofs, member(self, first), x) or (None, None)
        if weight is None or bias is None or not bias.requires_grad:
            return None
        if not runtime().serves_with("bias_act", layer_ops()["bias_act"], x.device):
            return None
        if runtime().leaves_to_torch("bias_act", "gelu_mlp", x):
            return None
        # Backward reads the bias, which the unfused model is free to change before then.
        y = bias_act(narrowed(x) @ narrowed(weight), bias.clone(), KERNELS[gelu.activation])
        # Its result is made again where the activation, called by itself, would have that done.
        is_offered = any(isinstance(child, WrittenGelu) for child in self.children())
        if is_offered and self._recomputes and _recompute.is_worth_freeing(y):
            _recompute.offer(y)
        for name, _ in rest:
            y = member(self, name)(y)
        return y


def find_gelu_mlp(module: nn.Module) -> list[Swap]:
    """Any other MLP has nothing to fuse, so it is no near miss."""
    if not _NAMED_AS_AN_MLP.search(type(module).__name__) or len(argument_names(module)) != 1:
        return []
    if not any(getattr(child, "bias", None) is not None for child in module.children()):
        return []
    try:
        in_both_modes(module, lambda: prove_gelu_mlp(Guards(), module, type(module)))
    except Unproven:
        return []
    return [Swap(module, GeluMLP, {})]
