"""Gated MLPs, and the gate of a mixture's experts: activation(gate) * up, in one kernel."""

from __future__ import annotations

import re
from functools import partial
from itertools import product
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...amp._precise import is_precise, plain, precise
from .._gated import geglu, swiglu
from ._swap import Fused, Swap, is_ordinary, note_unfused
from ._trial import Unproven, agree, argument_names, noise, twin, users_code

_NAMED_AS_AN_MLP = re.compile("mlp|feed_?forward|ffn|glu|gated", re.IGNORECASE)
_NAMED_AS_AN_ACTIVATION = re.compile("silu|swish|gelu|activation", re.IGNORECASE)
_ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "tanh": partial(F.gelu, approximate="tanh"),
    "none": F.gelu,
}


class Gate(NamedTuple):
    """activation(gate) * up, of two tensors or of the halves of one."""

    activation: str
    """Either "silu", or GELU's `approximate`."""

    gate_first: bool
    modules: Mapping[str, type]
    """The activation's submodules, which the kernel stands in for."""

    def apply(self, *parts: Tensor) -> Tensor:
        if any(map(is_precise, parts)):  # A projection is kept in fp32.
            return precise(self.apply(*map(plain, parts)))
        if parts[0].dtype is not parts[-1].dtype:
            wider = torch.promote_types(parts[0].dtype, parts[-1].dtype)
            parts = tuple(part.to(wider) for part in parts)
        if not self.gate_first:
            parts = _pair(parts)[::-1]
        if self.activation == "silu":
            return swiglu(*parts)
        return geglu(*parts, approximate=self.activation)

    def formula(self, parts: Sequence[Tensor]) -> Tensor:
        gate, up = _pair(parts) if self.gate_first else _pair(parts)[::-1]
        return _ACTIVATIONS[self.activation](gate) * up

    def serves(self, owner: Any, x: Any) -> bool:
        """Whether the kernel can take this call, and nobody would miss the activation's module."""
        if not is_ordinary(x):
            note_unfused("gated", x, "a nested or subclassed tensor")
            return False
        for name, proved in self.modules.items():
            module = getattr(owner, name)
            is_same_kind: bool = type(module) is proved
            if not is_same_kind or _has_hooks(module):
                note_unfused("gated", x, "an activation that has hooks or was replaced")
                return False
        return True


def _pair(parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(parts) if len(parts) == 2 else tuple(parts[0].chunk(2, -1))


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


class GatedMLP(Fused):
    """Calls its projections as modules, so adapters, quantization and hooks on them all apply."""

    _facts = ("_gate", "_before_gate", "_after_gate")
    _gate: Gate
    _before_gate: tuple[str, ...]
    _after_gate: tuple[str, ...]

    def _fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        (x,) = (*args, *kwargs.values())
        if not self._gate.serves(self, x):
            return self._own_forward(x)
        x = self._gate.apply(*[getattr(self, name)(x) for name in self._before_gate])
        for name in self._after_gate:
            x = getattr(self, name)(x)
        return x


class GatedExperts(Fused):
    """transformers' experts, whose batched implementations call `_apply_gate` between products."""

    _part = "gate"
    _facts = ("_gate",)
    _gate: Gate

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        if not torch.onnx.is_in_onnx_export() and self._gate.serves(self, gate_up):
            return self._gate.apply(gate_up)
        original: Any = super()
        return original._apply_gate(gate_up)


def find_experts(module: Any) -> list[Swap]:
    if not hasattr(type(module), "_apply_gate") or not getattr(module, "has_gate", True):
        return []
    if getattr(getattr(module, "config", None), "_experts_implementation", None) in (None, "eager"):
        raise Unproven('loops over its experts; set experts_implementation="grouped_mm" first')
    gate_up = _projected(2 * getattr(module, "intermediate_dim", 8), torch.float32)
    with users_code():
        result = twin(module, _activation_forwards(module), True)._apply_gate(gate_up)
    return [Swap(module, GatedExperts, {"_gate": _identify(module, [gate_up], result)})]


def find_gated_mlp(module: nn.Module) -> list[Swap]:
    if not _NAMED_AS_AN_MLP.search(type(module).__name__) or not _is_shaped_for_a_gate(module):
        return []
    if len(argument_names(module)) != 1:
        raise Unproven("takes more than one argument")
    if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
        raise Unproven("has parameters or buffers besides those of its submodules")
    evaluation, training = (_Trace(module, torch.float32, mode) for mode in (False, True))
    narrow = _Trace(module, torch.bfloat16, True)
    gates = [_identify(module, trace.projected, trace.gated) for trace in (evaluation, training)]
    if gates[0] != gates[1] or not evaluation.names == training.names == narrow.names:
        raise Unproven("computes one thing in training, and another in evaluation or in 16 bits")
    before, after = training.names
    return [
        Swap(module, GatedMLP, {"_gate": gates[0], "_before_gate": before, "_after_gate": after})
    ]


def _is_shaped_for_a_gate(module: nn.Module) -> bool:
    """Whether twice as many features are projected up as are projected down."""
    children: list[Any] = list(module.children())
    linears = [child for child in children if hasattr(child, "out_features")]
    return len(linears) in (2, 3) and any(
        sum(up.out_features for up in linears if up is not down) == 2 * down.in_features
        for down in linears
    )


class _Call(NamedTuple):
    name: str
    input: Tensor
    result: Tensor


class _Trace:
    """A run of an MLP in which each submodule but the activation answers with new noise.

    So the only arithmetic left is the module's own. That must lie between the submodules that get
    the input and a chain of the others, each of which gets the very tensor that the last returned.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype, training: bool) -> None:
        calls: list[_Call] = []

        def stand_in(name: str, x: Tensor) -> Tensor:
            width = getattr(getattr(module, name), "out_features", x.shape[-1])
            calls.append(_Call(name, x, _projected(width, dtype)))
            return calls[-1].result

        children: dict[str, Any] = dict(module.named_children())
        stand_ins = {name: partial(stand_in, name) for name in children}
        width = next(c.in_features for c in children.values() if hasattr(c, "out_features"))
        x = _projected(width, dtype)
        with users_code():
            y = twin(module, {**stand_ins, **_activation_forwards(module)}, training).forward(x)

        before = [call for call in calls if call.input is x]
        after = [call for call in calls if call.input is not x]
        consumers = [*(call.input for call in after[1:]), y]
        is_chain = all(call.result is consumer for call, consumer in zip(after, consumers))
        if len(before) not in (1, 2) or not after or not is_chain or after[0].input.dtype != dtype:
            raise Unproven("does more than project, gate and project back")
        self.names = tuple(call.name for call in before), tuple(call.name for call in after)
        self.projected, self.gated = [call.result for call in before], after[0].input


def _projected(width: int, dtype: torch.dtype) -> Tensor:
    """Rows at magnitudes where activations differ most, and where a clamp acts."""
    magnitudes = torch.tensor([1, 1, 3, 1e5], dtype=torch.float32).view(4, 1)
    return (noise(2, 4, width) * magnitudes).to(dtype).requires_grad_()


def _activations(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: child
        for name, child in module.named_children()
        if name.startswith("act") or _NAMED_AS_AN_ACTIVATION.search(type(child).__name__)
    }


def _activation_forwards(module: nn.Module) -> dict[str, Any]:
    """Calling `forward` keeps the trial from the user's hooks."""
    activations = _activations(module)
    if any(child.state_dict() for child in activations.values()):
        raise Unproven("has an activation with parameters or buffers")
    return {name: child.forward for name, child in activations.items()}


def _identify(module: nn.Module, parts: Sequence[Tensor], result: Tensor) -> Gate:
    modules = {name: type(child) for name, child in _activations(module).items()}
    for activation, gate_first in product(_ACTIVATIONS, (True, False)):
        gate = Gate(activation, gate_first, modules)
        with users_code():
            if agree(result, gate.formula(parts), parts):
                return gate
    raise Unproven("does not compute SwiGLU or GeGLU")
