"""Gated MLPs, and the gate of a mixture's experts: activation(gate) * up, in one kernel."""

from __future__ import annotations

import re
from functools import partial
from itertools import product
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._gated import gated
from .._guards import Guards, member
from .._op import leaves_to_torch
from . import _recompute
from ._proofs import Unproven
from ._sandbox import Seen
from ._swap import Fused, Swap, is_traced, may_fuse, note_unfused
from ._trial import Traced, Trial, agree, argument_names, in_both_modes, trial_conditions

_NAMED_AS_AN_MLP = re.compile("mlp|feed_?forward|ffn|glu|gated", re.IGNORECASE)
_NAMED_AS_AN_ACTIVATION = re.compile("silu|swish|gelu|activation", re.IGNORECASE)
_ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "tanh": partial(F.gelu, approximate="tanh"),
    "none": F.gelu,
}
_KERNELS = {"silu": "silu", "tanh": "gelu", "none": "exact_gelu"}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_SCALES = (1, 4, 1e4)  # at which activations differ most, and at which a soft cap acts


class Gate(NamedTuple):
    """activation(gate) * up, of two tensors or of the halves of one."""

    activation: str
    """Either "silu", or GELU's `approximate`."""

    gate_first: bool

    casts: Mapping[torch.dtype, tuple[torch.dtype, torch.dtype]]
    """For each dtype that the code does not keep: the one to compute in, and the result's."""

    def apply(self, *parts: Tensor) -> Tensor:
        first, last = parts[0], parts[-1]
        alike = first.dtype is last.dtype and first.shape == last.shape
        if not (alike and type(first) is type(last) is Tensor) or first.dtype in self.casts:
            return self._apply_to_unlike(parts)
        return self._apply_to_alike(parts)

    def formula(self, parts: Sequence[Tensor]) -> Tensor:
        gate, up = _pair(parts) if self.gate_first else _pair(parts)[::-1]
        return _ACTIVATIONS[self.activation](gate) * up

    def _apply_to_alike(self, parts: Sequence[Tensor]) -> Tensor:
        if not self.gate_first:
            parts = _pair(parts)[::-1]
        return gated(parts[0], parts[1] if len(parts) == 2 else None, _KERNELS[self.activation])

    def _apply_to_unlike(self, parts: Sequence[Tensor]) -> Tensor:
        wider = torch.promote_types(parts[0].dtype, parts[-1].dtype)
        inner, outer = self.casts.get(wider, (wider, wider))
        parts = [part.to(inner) for part in parts]
        if all(may_fuse("gated", part) for part in parts):
            return self._apply_to_alike(torch.broadcast_tensors(*parts)).to(outer)
        return self.formula(parts).to(outer)


def _pair(parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(parts) if len(parts) == 2 else tuple(parts[0].chunk(2, -1))


class _Step(NamedTuple):
    """A gate, or the name of a submodule. Value 0 is the input, and each step adds the next."""

    action: Gate | str
    inputs: tuple[int, ...]


class GatedMLP(Fused):
    """Calls its projections as modules, so adapters, quantization and hooks on them all apply."""

    _is_for_tracers = False

    def _fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        if len(values) != 1 or not may_fuse("gated", values[0]):
            return self._own_forward(*args, **kwargs)
        if leaves_to_torch("gated", "gated_mlp", values[0]):
            self._learn_to_leave(values[0])
            return self._own_forward(*args, **kwargs)
        steps = self._proofs.outcome(self, self.training, _prove_mlp, self, self._original)
        if isinstance(steps, str):
            note_unfused("gated", values[0], f"{type(self).__name__}, which {steps},")
            return self._own_forward(*args, **kwargs)
        has_offered = False
        for action, inputs in steps:
            if isinstance(action, str):
                y = member(self, action)(values[inputs[0]])
            else:
                y = action.apply(*map(values.__getitem__, inputs))
                if self._recomputes and _recompute.is_worth_freeing(y):
                    _recompute.offer(y)
                    has_offered = True
            values.append(y)
        if has_offered and isinstance(y, Tensor):
            _recompute.release(y)
        return y

    def _learn_to_leave(self, x: Tensor) -> None:
        """Calls like this one are to run the model's own code at once."""
        if self._shortcuts.is_due(x):
            guards, forward = Guards(), self._original.forward
            guards.elsewhere.append((self._original, "forward", forward))
            self._shortcuts.learn(forward, guards, self, [x])


class GatedExperts(Fused):
    """transformers' experts, whose batched implementations call `_apply_gate` between products."""

    _part = "gate"

    def _apply_gate(self: Any, gate_up: Tensor) -> Tensor:
        gate = self._gate_for(gate_up.shape[-1], gate_up)
        if gate is None:
            return self._original._apply_gate(self, gate_up)
        y = gate.apply(gate_up)
        if self._recomputes and _recompute.is_worth_freeing(y):
            _recompute.offer(y)
        return y

    def _gate_for(self: Any, width: int, like: Tensor) -> Gate | None:
        """What the model's own gate computes of so many features, if a call on `like` may fuse."""
        if is_traced() or not may_fuse("gated", like):
            return None
        key = (width, self.training)
        gate = self._proofs.outcome(self, key, _prove_experts, self, self._original, width)
        if isinstance(gate, Gate):
            return gate
        note_unfused("gated", like, f"{type(self).__name__}, which {gate},")
        return None


def find_experts(module: Any) -> list[Swap]:
    if not hasattr(type(module), "_apply_gate") or not getattr(module, "has_gate", True):
        return []
    if getattr(getattr(module, "config", None), "_experts_implementation", None) in (None, "eager"):
        raise Unproven('loops over its experts; set experts_implementation="grouped_mm" first')
    width = 2 * getattr(module, "intermediate_dim", 8)
    in_both_modes(module, lambda: _prove_experts(Guards(), module, type(module), width))
    return [Swap(module, GatedExperts, {})]


def find_gated_mlp(module: nn.Module) -> list[Swap]:
    if not _NAMED_AS_AN_MLP.search(type(module).__name__) or not _is_shaped_for_a_gate(module):
        return []
    if len(argument_names(module)) != 1:
        raise Unproven("takes more than one argument")
    in_both_modes(module, lambda: _prove_mlp(Guards(), module, type(module)))
    return [Swap(module, GatedMLP, {})]


def _is_shaped_for_a_gate(module: nn.Module) -> bool:
    """Whether twice as many features are projected up as are projected down."""
    children: list[Any] = list(module.children())
    linears = [child for child in children if hasattr(child, "out_features")]
    return len(linears) in (2, 3) and any(
        sum(up.out_features for up in linears if up is not down) == 2 * down.in_features
        for down in linears
    )


def _prove_mlp(guards: Guards, module: nn.Module, cls: type) -> list[_Step]:
    return _prove(partial(_GateTrial, guards, module, cls, "forward", None))


def _prove_experts(guards: Guards, module: nn.Module, cls: type, width: int) -> Gate:
    (gate, _), *others = _prove(partial(_GateTrial, guards, module, cls, "_apply_gate", width))
    if others or not isinstance(gate, Gate):
        raise Unproven("does more than gate")
    return gate


def _prove(attempt: Callable[[torch.dtype], _GateTrial]) -> list[_Step]:
    """The projections' dtype is known only once they have run, so the proof is for all."""
    with trial_conditions(), torch.autocast("cpu", enabled=False):
        first = attempt(_FLOATS[0])
        trials = [first, *map(attempt, _FLOATS[1:] if first.minds_dtypes else ())]
    if any(trial.steps != first.steps for trial in trials):
        raise Unproven("computes one thing in float32, and another in 16 bits")
    steps = list(first.steps)
    for index, (action, inputs) in enumerate(steps):
        if isinstance(action, Gate):
            casts = {t.given: t.casts[index] for t in trials if t.casts[index] != (t.given,) * 2}
            steps[index] = _Step(action._replace(casts=casts), inputs)
    return steps


class _GateTrial(Trial):
    """A run in which each submodule but the activation answers with new noise, of one dtype.

    So the only arithmetic left is the module's own. Whatever it passes to a submodule, or returns,
    must be its input, a submodule's result, or a gate of those.
    """

    def __init__(
        self,
        guards: Guards,
        module: nn.Module,
        cls: type,
        method: str,
        width: int | None,
        given: torch.dtype,
    ) -> None:
        self._children: Mapping[str, Any] = module._modules
        widths = [getattr(child, "out_features", 0) for child in module.children()]
        super().__init__(guards, [*widths, width or 0])
        self.given = given
        self.steps: list[_Step] = []
        self.casts: dict[int, tuple[torch.dtype, torch.dtype]] = {}  # by the gate's step
        self._results: list[Traced] = []
        self._noise: dict[int, tuple[int, Tensor]] = {}  # each leaf's index and first values
        x = self._add_leaf(width) if width else self._add(self.leaf(None, None))
        result = self.run(self.method(module, cls, method), x)
        if self._index_of(result) != len(self.steps) or not self.casts:
            self.refuse("does more than project, gate and project back")
        if width:
            self.require_unchanged(x)

    def call(self, callee: Seen, /, *args: Any, **kwargs: Any) -> Any:
        module, name = callee.real, callee.name.partition("self.")[2]
        if not name or module is not self._children.get(name) or _is_activation(name, callee.real):
            return super().call(callee, *args, **kwargs)
        if len(args) != 1 or kwargs:
            self.refuse(f"passes more than a tensor to {name}")
        self.steps.append(_Step(name, (self._index_of(args[0]),)))
        return self._add_leaf(getattr(module, "out_features", self.free))

    def class_of(self, value: Any) -> type:
        if isinstance(value, Traced) and self.sources(value) & self._noise.keys():
            self.refuse("depends on the type of a submodule's result")
        return super().class_of(value)

    def _add(self, result: Traced) -> Traced:
        self._results.append(result)
        return result

    def _add_leaf(self, width: int) -> Traced:
        leaf = self.leaf(self.given, (self.free, self.free, width), *_SCALES)
        self._noise[id(leaf)] = len(self._results), self.values(leaf).clone()
        return self._add(leaf)

    def _index_of(self, x: Any) -> int:
        """Adds the gate's step, if `x` is no value yet."""
        if not isinstance(x, Traced):
            self.refuse("passes on something else than a tensor")
        for index, result in enumerate(self._results):
            if result is x and not self.is_written(x):
                return index
        sources = self.sources(x)
        if len(sources) <= 2 and sources <= self._noise.keys():
            inputs, parts = zip(*sorted((self._noise[s] for s in sources), key=lambda s: s[0]))
            for activation, gate_first in product(_ACTIVATIONS, (True, False)):
                gate = Gate(activation, gate_first, {})
                if _computes(gate, parts, self.values(x)):
                    return self._add_gate(gate, inputs, x)
        self.refuse("does more than project, gate and project back, or has no SwiGLU or GeGLU")

    def _add_gate(self, gate: Gate, inputs: tuple[int, ...], x: Traced) -> int:
        inner, outer = self.computed_in(x), self.dtype(x)
        self.casts[len(self.steps)] = self.given if self.given in (inner, outer) else inner, outer
        self.steps.append(_Step(gate, inputs))
        self._add(x)
        return len(self.steps)


def _is_activation(name: str, module: nn.Module) -> bool:
    return name.startswith("act") or bool(_NAMED_AS_AN_ACTIVATION.search(type(module).__name__))


def _computes(gate: Gate, parts: Sequence[Tensor], result: Tensor) -> bool:
    pair = _pair(parts)
    if len(pair) != 2 or pair[0].shape != pair[1].shape:
        return False
    return agree(result, gate.formula(parts), (pair[0] * pair[1]).abs())
