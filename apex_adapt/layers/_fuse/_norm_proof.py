"""Proves which LayerNorm or RMSNorm a hand-written `forward` computes."""

from __future__ import annotations

from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._guards import Guards
from ._proofs import Unproven
from ._sandbox import Failed
from ._trial import Traced, Trial, agree, argument_names, in_both_modes, trial_conditions

_TORCHS_EPS = 1e-5
_SCALES = (1e-9, 1e-2, 1e5)  # at which any eps dominates, a usual one counts, and none does


class Form(NamedTuple):
    """normalized(x) * (offset + weight) + bias, in `dtype`."""

    centered: bool
    offset: float
    eps: float
    weight_name: str | None
    bias_name: str | None
    dtype: torch.dtype

    contiguous: bool
    """Whether a result over axis 1 is contiguous, as later code may then call `view` on it."""


def likely_axes(module: nn.Module) -> tuple[int, ...]:
    """The axes to try for a call, in order. Raises unless some usual input has a proof."""
    state = [*module.parameters(), *module.buffers()]
    shapes = {tuple(tensor.shape) for tensor in state} or {_declared_shape(module)}
    if len(state) > 2 or [len(shape) for shape in shapes] != [1]:
        raise Unproven("has a forward of its own, and other state than a 1-D weight and bias")
    ((width,),) = shapes
    if width < 2:
        raise Unproven("has too small a weight for a trial; fuse the model before sharding it")
    if len(argument_names(module)) != 1:
        raise Unproven("takes more than one argument")
    dtype, failures = state[0].dtype if state else torch.float32, []
    for axis, rank in product((-1, 1), (3, 4, 2)):
        x = torch.empty([width] * rank, dtype=dtype, device="meta")
        try:
            in_both_modes(module, lambda: prove_norm(Guards(), module, type(module), x, axis))  # noqa: B023
        except Unproven as reason:
            failures.append(reason)
        else:
            return axis, -axis
    raise min(failures, key=lambda reason: isinstance(reason, Failed))


def _declared_shape(module: nn.Module) -> tuple[int, ...]:
    """Any width serves for a norm that has none."""
    shape: Any = getattr(module, "normalized_shape", 16)
    return (shape,) if isinstance(shape, int) else tuple(shape)


def prove_norm(guards: Guards, module: nn.Module, cls: type, like: Tensor, axis: int) -> Form:
    """For inputs with the dtype, the device and the rank of `like`, and its size along `axis`."""
    width = like.shape[axis]
    if not (width and like.is_floating_point()):
        raise Unproven("has nothing to normalize")
    with trial_conditions():
        trial = Trial(guards, [width], like)
        shape = [trial.free] * like.dim()
        shape[axis] = width
        x = trial.leaf(like.dtype, shape, *_SCALES)
        y = trial.run(trial.method(module, cls, "forward"), x)
        trial.require_unchanged(x, *trial.parameters.values())
        return _identify(trial, trial.values(x).movedim(axis, -1), y, axis)


def _identify(trial: Trial, x: Tensor, y: Traced, axis: int) -> Form:
    """The eps and the offset are among the numbers that the code computed with."""
    result, dtype = trial.values(y), trial.dtype(y)
    state = {name: trial.values(tensor) for name, tensor in trial.parameters.items()}
    fits = len(state) <= 2 and all(tensor.shape == x.shape[-1:] for tensor in state.values())
    numbers = list(dict.fromkeys([*trial.numbers, _TORCHS_EPS, 0.0]))
    epsilons = sorted((eps for eps in numbers if eps >= 0), key=lambda eps: (not eps, eps))
    for centered, eps in product((False, True), epsilons) if fits else ():
        h = x - x.mean(-1, keepdim=True) if centered else x
        h = h * (h.square().mean(-1, keepdim=True) + eps).rsqrt()
        for names, offset in product(permutations(state), [0.0, *numbers] if state else [0.0]):
            weight, bias = (*names, None, None)[:2]
            expected = h * (offset + state[weight]) if weight else h
            expected = expected + state[bias] if bias else expected
            if agree(result, expected.movedim(-1, axis)):
                return Form(centered, offset, eps, weight, bias, dtype, result.is_contiguous())
    raise Unproven("does not compute a LayerNorm or an RMSNorm that there is a kernel for")
