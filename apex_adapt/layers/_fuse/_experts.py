"""transformers' experts as `layers.experts`, through its registry of their implementations.

The module's own `forward` runs, and looks an implementation up by the name in its config. For that
call it is shown a config with our name. The real one, which other models may share, is not changed.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from .._experts import experts
from .._op import FLOATS
from ._gate import KERNELS
from ._gates import GatedExperts, find_experts
from ._swap import Swap, is_ordinary, is_traced, note_unfused

_NAME = "apex_adapt"
_REPLACED = ("auto", "grouped_mm")


class GroupedExperts(GatedExperts):
    _part = ""

    def _fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = self.config
        if is_traced() or not _is_replaceable(self):
            return self._own_forward(*args, **kwargs)
        _moe().ALL_EXPERTS_FUNCTIONS.register(_NAME, _run)  # The model may come from a pickle.
        vars(self)["config"] = _NamingUs(config)
        try:
            return self._own_forward(*args, **kwargs)
        finally:
            vars(self)["config"] = config


class _NamingUs:
    _experts_implementation = _NAME

    def __init__(self, config: Any) -> None:
        self.real = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def _run(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """What the registry calls, perhaps with these keywords."""
    routed = hidden_states, top_k_index, top_k_weights
    replaced = module.config.real._experts_implementation
    arguments = _arguments(module, replaced, hidden_states, top_k_index)
    if arguments is None:
        return _moe().ALL_EXPERTS_FUNCTIONS[replaced](module, *routed)
    return experts(*routed, *arguments).to(hidden_states.dtype)


def _arguments(
    module: Any, replaced: str, hidden: Tensor, index: Tensor
) -> tuple[Tensor, Tensor, str] | None:
    """The last ones of `experts`, or None if this call is not for it."""
    if replaced == "auto":  # For the few tokens of decoding, it has a way with fewer launches.
        best = _moe().get_best_experts_implementation(module, hidden, index)
        if best != "grouped_mm":
            return None
    matrices = [module.gate_up_proj, module.down_proj]
    if not all(is_ordinary(x) and x.dtype in FLOATS for x in (hidden, *matrices)):
        note_unfused("mixture", hidden, "a sharded or quantized expert")
        return None
    gate_up, down = matrices
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    elif torch.is_grad_enabled():  # Its own code saves views, which a new `.data` does not reach.
        gate_up, down = gate_up.view_as(gate_up), down.view_as(down)
    gate = module._gate_for(gate_up.shape[1], hidden)
    return (gate_up, down, KERNELS[gate.activation]) if gate and gate.gate_first else None


def _moe() -> Any:
    """transformers' module, which a model that has such experts has loaded."""
    return sys.modules.get("transformers.integrations.moe")


def _is_replaceable(module: Any) -> bool:
    """Biases, norms and expert parallelism stay on transformers' path, with a fused gate."""
    is_parallel = getattr(module, "_is_expert_parallel", hasattr(module, "_hf_tp_plan"))
    if is_parallel or module.has_bias or getattr(module, "has_post_expert_norm", False):
        return False
    name, moe = module.config._experts_implementation, _moe()
    return name in _REPLACED and moe.ALL_EXPERTS_FUNCTIONS[name].__module__ == moe.__name__


def _asks_the_registry(cls: type) -> bool:
    """Quantized experts have a registry of their own, which has other functions by these names."""
    forwards = [vars(base).get("forward") for base in cls.__mro__]
    cells = [cell for forward in forwards for cell in getattr(forward, "__closure__", None) or ()]
    registry = getattr(_moe(), "ALL_EXPERTS_FUNCTIONS", None)
    return registry is not None and any(cell.cell_contents is registry for cell in cells)


def find_grouped_experts(module: Any) -> list[Swap]:
    swaps = find_experts(module)
    if swaps and _asks_the_registry(type(module)) and _is_replaceable(module):
        return [Swap(module, GroupedExperts, {})]
    return swaps
