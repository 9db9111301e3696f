"""Proves that an MLP only projects and gates or activates, or that experts only gate."""

from __future__ import annotations

import re
from functools import partial
from itertools import product
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from .._guards import Guards
from ._gate import ACTIVATIONS, Gate, as_pair
from ._proofs import Unproven
from ._sandbox import Seen
from ._trial import Traced, Trial, agree, trial_conditions

_NAMED_AS_AN_ACTIVATION = re.compile("silu|swish|gelu|activation", re.IGNORECASE)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_SCALES = (1, 4, 1e4)  # at which activations differ most, and at which a soft cap acts


class Gelu(NamedTuple):
    activation: str
    """GELU's `approximate`."""

    casts: Mapping[torch.dtype, tuple[torch.dtype, torch.dtype]]
    """As a gate's."""


class Step(NamedTuple):
    """A formula, or the name of a submodule. Value 0 is the input, and each step adds the next."""

    action: Gate | Gelu | str
    inputs: tuple[int, ...]


def prove_mlp(guards: Guards, module: nn.Module, cls: type) -> list[Step]:
    return _prove(partial(_GateTrial, guards, module, cls, "forward", None))


def prove_gelu_mlp(guards: Guards, module: nn.Module, cls: type) -> list[Step]:
    """A chain: a submodule, GELU, and any further submodules."""
    steps = _prove(partial(_GeluTrial, guards, module, cls, "forward", None))
    is_chain = all(step.inputs == (index,) for index, step in enumerate(steps))
    first, gelu, *rest = (step.action for step in steps)
    if not is_chain or not all(isinstance(action, str) for action in (first, *rest)):
        raise Unproven("does more than project, activate and project back")
    if not isinstance(gelu, Gelu) or gelu.casts:
        raise Unproven("casts round its GELU")
    return steps


def prove_experts(guards: Guards, module: nn.Module, cls: type, width: int) -> Gate:
    (gate, _), *others = _prove(partial(_GateTrial, guards, module, cls, "_apply_gate", width))
    if others or not isinstance(gate, Gate):
        raise Unproven("does more than gate")
    return gate


def _prove(attempt: Callable[[torch.dtype], _GateTrial]) -> list[Step]:
    """The projections' dtype is known only once they have run, so the proof is for all."""
    with trial_conditions(), torch.autocast("cpu", enabled=False):
        first = attempt(_FLOATS[0])
        trials = [first, *map(attempt, _FLOATS[1:] if first.minds_dtypes else ())]
    if any(trial.steps != first.steps for trial in trials):
        raise Unproven("computes one thing in float32, and another in 16 bits")
    steps = list(first.steps)
    for index, (action, inputs) in enumerate(steps):
        if not isinstance(action, str):
            casts = {t.given: t.casts[index] for t in trials if t.casts[index] != (t.given,) * 2}
            steps[index] = Step(action._replace(casts=casts), inputs)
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
        self.steps: list[Step] = []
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
        self.steps.append(Step(name, (self._index_of(args[0]),)))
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
            if formula := self._formula_of(parts, self.values(x)):
                return self._add_gate(formula, inputs, x)
        self.refuse("does more than project, gate and project back, or has no SwiGLU or GeGLU")

    def _formula_of(self, parts: Sequence[Tensor], result: Tensor) -> Gate | Gelu | None:
        gates = (Gate(*form, {}) for form in product(ACTIVATIONS, (True, False)))
        return next((gate for gate in gates if _computes(gate, parts, result)), None)

    def _add_gate(self, gate: Gate | Gelu, inputs: tuple[int, ...], x: Traced) -> int:
        inner, outer = self.computed_in(x), self.dtype(x)
        self.casts[len(self.steps)] = self.given if self.given in (inner, outer) else inner, outer
        self.steps.append(Step(gate, inputs))
        self._add(x)
        return len(self.steps)


class _GeluTrial(_GateTrial):
    def _formula_of(self, parts: Sequence[Tensor], result: Tensor) -> Gelu | None:
        x, *others = parts
        for form in ("none", "tanh"):
            if not others and agree(result, ACTIVATIONS[form](x), x.abs()):
                return Gelu(form, {})
        return None


def _is_activation(name: str, module: nn.Module) -> bool:
    return name.startswith("act") or bool(_NAMED_AS_AN_ACTIVATION.search(type(module).__name__))


def _computes(gate: Gate, parts: Sequence[Tensor], result: Tensor) -> bool:
    pair = as_pair(parts)
    if len(pair) != 2 or pair[0].shape != pair[1].shape:
        return False
    return agree(result, gate.formula(parts), (pair[0] * pair[1]).abs())
