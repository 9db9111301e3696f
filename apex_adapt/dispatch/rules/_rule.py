"""An update rule, as a value."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Dict, List, Mapping, NoReturn, Sequence, Tuple

from torch import Tensor

Tensors = List[Tensor]
State = Dict[str, Tensors]
Terms = Tuple[float, List[Tensors]]

PER_ROW_ROLES = frozenset(["step", "sums", "grad_norm"])
"""The roles that are a few numbers per tensor, rather than one per element."""

TORCH_RULE = "torch_rule"
"""The op of every rule that has no kernels."""

_RESERVED = {*PER_ROW_ROLES, "param", "weight", "grad", "scale", "master_param", "remainder"}


def _missing(*_: Any) -> NoReturn:
    raise TypeError(
        "this Rule has no maths. Pass it update=, a function that changes the parameters."
    )


def _no_floor(options: Any) -> float:
    return 0.0


@dataclass(frozen=True, eq=False)
class Rule:
    """The maths of an optimizer. docs/add-an-optimizer.md has an example.

    Args:
        name: what profiles and `explain` call it.
        slots: the names of its state tensors, each shaped like the parameter.
        update: `update(params, grads, state, step, options)` changes `params` and `state[slot]`
            in place, and only reads `grads`. All are lists of fp32 (or fp64) tensors, and the
            gradients are unscaled and clipped. `step` counts from 1, and `options` is the
            parameter group, or what `FusedOptimizer.options_for` makes of it. The tensors may be
            pieces or concatenations of parameters, so each element must be treated alone.
        initial: what a slot starts at, if not 0: a number, or a function of the parameter.
        whole_tensor: `update` gets whole parameters, all of one shape in each call. Under FSDP2
            they are `DTensor`s.
        sums: how many squared norms of each tensor `update` needs, as LAMB needs two.
        terms: with `sums`, it takes the arguments of `update` and changes nothing. It returns the
            order 2, and for each sum the list of tensors whose squared norms it is.
        scale: with `sums`, `scale(sums, step, options)` turns a row of sums per tensor into one
            number per tensor, which `update` finds in `state["scale"]`.
        scalar: "grad_norm", if that number is kept as state. `scale` then gets the old one too.
        by_channel: it treats the slices of a tensor's first dimension apart, as AdamP does.
        squares: the slots that are never negative, as an average of squares is. 8-bit storage
            keeps those above zero, and is refused unless this is given, if only as `()`.
        wide: the slots that stay in fp32 under any storage, as a second copy of the weights must.
        floor: `floor(options)` is the least that the second slot can be where the first is 1, as
            a multiple of the first's square. Narrow state is held to it, which bounds each step.
        writes_params: false if `update` changes only the state, as an average of the weights does.
        examples: options on which the conformance suite compares kernels with `update`.
    """

    name: str
    slots: tuple[str, ...]
    sums: int = 0
    scalar: str | None = None
    by_channel: bool = False
    update: Callable[..., None] = _missing
    initial: Mapping[str, float | Callable[[Tensor], Tensor]] = field(default_factory=dict)
    whole_tensor: bool = False
    terms: Callable[..., Terms] = _missing
    scale: Callable[..., Tensor] = _missing
    examples: Sequence[Any] = ()
    squares: tuple[str, ...] | None = None
    wide: tuple[str, ...] = ()
    floor: Callable[[Any], float] = _no_floor
    writes_params: bool = True

    def __post_init__(self) -> None:
        problem = self._problem()
        if problem:
            raise ValueError(f"rule {self.name!r}: {problem}")
        object.__setattr__(self, "slots", tuple(self.slots))

    @property
    def op(self) -> str:
        """The op that backends and profiles know it as. A namesake gets no rule's kernels."""
        return self.name if RULES.get(self.name) is self else TORCH_RULE

    @property
    def can_be_cut(self) -> bool:
        """Whether ranks can each update a piece of a tensor, and share only its `sums`."""
        return not (self.whole_tensor or self.by_channel or self.scalar)

    def _problem(self) -> str | None:
        if not isinstance(self.slots, (tuple, list)) or len(set(self.slots)) < len(self.slots):
            return f"slots must be a tuple of distinct names; got {self.slots!r}"
        if _RESERVED.intersection(self.slots):
            return f"the engine uses the name {min(_RESERVED & {*self.slots})!r}. Rename that slot."
        for name in ("initial", "squares", "wide"):
            listed = getattr(self, name) or ()
            if set(listed) - set(self.slots):
                return f"{name} has {sorted(listed)}, but the slots are {list(self.slots)}"
        if self.scalar not in (None, "grad_norm"):
            return f"scalar must be 'grad_norm' or None; got {self.scalar!r}"
        if self.sums and self.update is not _missing and _missing in (self.terms, self.scale):
            return "with sums, it needs the functions terms and scale"
        if self.whole_tensor and self.sums:
            return "a rule that gets whole tensors takes their norms itself. Leave sums out."
        return None


RULES: dict[str, Rule] = {}
"""The rules that have a C++ class of the same name in `csrc_common/rules.h`."""


def with_kernels(rule: Rule) -> Rule:
    """Adds one of this package's rules to `RULES`."""
    RULES[rule.name] = rule
    return rule
