"""Gated MLPs, and the gate of a mixture's experts: activation(gate) * up, in one kernel."""

from __future__ import annotations

import re
from typing import Any, Sequence

from torch import Tensor, nn

from .._guards import Guards, member
from .._op import leaves_to_torch
from . import _recompute
from ._gate import Gate
from ._gate_proof import Step, prove_experts, prove_mlp
from ._projections import gate_and_project, project_twice
from ._proofs import Unproven
from ._swap import Fused, Swap, is_traced, may_fuse, note_unfused
from ._trial import argument_names, in_both_modes

_NAMED_AS_AN_MLP = re.compile("mlp|feed_?forward|ffn|glu|gated", re.IGNORECASE)


class GatedMLP(Fused):
    """Calls all but bare projections as modules, so adapters, quantization and hooks all apply."""

    _is_for_tracers = False

    def _fused_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        if len(values) != 1 or not may_fuse("gated", values[0]):
            return self._own_forward(*args, **kwargs)
        if leaves_to_torch("gated", "gated_mlp", values[0]):
            self._learn_to_leave(values[0])
            return self._own_forward(*args, **kwargs)
        steps = self._proofs.outcome(self, self.training, prove_mlp, self, self._original)
        if isinstance(steps, str):
            note_unfused("gated", values[0], f"{type(self).__name__}, which {steps},")
            return self._own_forward(*args, **kwargs)
        for index, (action, inputs) in enumerate(steps):
            if len(values) > index + 1:  # It was taken with the step before.
                continue
            parts = [values[place] for place in inputs]
            is_large = _recompute.is_worth_planning(parts[0])
            if is_large and (results := self._with_the_next(steps, index, parts)):
                values += results
            elif isinstance(action, str):
                values.append(member(self, action)(*parts))
            else:
                values.append(action.apply(*parts))
                if is_large and self._recomputes and _recompute.is_worth_freeing(values[-1]):
                    _recompute.offer(values[-1])
        if is_large and self._recomputes and isinstance(values[-1], Tensor):
            _recompute.release(values[-1])
        return values[-1]

    def _with_the_next(
        self: Any, steps: Sequence[Step], index: int, parts: Sequence[Tensor]
    ) -> Any:
        """The results of a step and of the projection after it, if the two gain by going as one."""
        (action, inputs), *later = steps[index:]
        if not later or not isinstance(later[0].action, str):
            return None
        projection = member(self, later[0].action)
        if isinstance(action, str):
            if later[0].inputs != inputs:
                return None
            return project_twice(self._proofs, parts[0], member(self, action), projection)
        readers = [step for step in later if index + 1 in step.inputs]
        if readers != later[:1] or not isinstance(action, Gate) or not action.needs_no_cast(parts):
            return None
        y = gate_and_project(self._proofs, action.arguments(parts), projection, self._recomputes)
        return None if y is None else (None, y)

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
        gate = self._proofs.outcome(self, key, prove_experts, self, self._original, width)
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
    in_both_modes(module, lambda: prove_experts(Guards(), module, type(module), width))
    return [Swap(module, GatedExperts, {})]


def find_gated_mlp(module: nn.Module) -> list[Swap]:
    if not _NAMED_AS_AN_MLP.search(type(module).__name__) or not _is_shaped_for_a_gate(module):
        return []
    if len(argument_names(module)) != 1:
        raise Unproven("takes more than one argument")
    in_both_modes(module, lambda: prove_mlp(Guards(), module, type(module)))
    return [Swap(module, GatedMLP, {})]


def _is_shaped_for_a_gate(module: nn.Module) -> bool:
    """Whether twice as many features are projected up as are projected down."""
    children: list[Any] = list(module.children())
    linears = [child for child in children if hasattr(child, "out_features")]
    return len(linears) in (2, 3) and any(
        sum(up.out_features for up in linears if up is not down) == 2 * down.in_features
        for down in linears
    )
