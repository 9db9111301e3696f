"""SwiGLU and GeGLU: activation(gate) * up. Backward keeps only the two inputs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ._arguments import check_floats
from ._op import FLOATS, check, declare, empty_like, evenly_spaced_rows, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

_GELUS = {"tanh": "gelu", "none": "exact_gelu"}


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """silu(gate) * up, as in the MLP of Llama, Mistral and Qwen.

    `up` has the shape and the dtype of `gate`. Without it, the two are the halves of the last
    dimension of `gate`, with the gate first.
    """
    _check_inputs(gate, up)
    return gated(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """gelu(gate) * up, as in Gemma's MLP, and otherwise as `swiglu`.

    `approximate` is "tanh" or "none", as in `F.gelu`.
    """
    _check_inputs(gate, up)
    if approximate not in _GELUS:
        raise ValueError(f"approximate is {approximate!r}; use 'tanh' or 'none'")
    return gated(gate, up, _GELUS[approximate])


def _check_inputs(gate: Tensor, up: Tensor | None) -> None:
    check_floats("gate", gate)
    if gate.dim() == 0:
        raise ValueError("gate has no dimension; it must be [..., features]")
    if up is None:
        if gate.shape[-1] % 2:
            raise ValueError(
                f"gate has shape {tuple(gate.shape)}; without `up`, its last dimension holds both "
                "halves, and must be even"
            )
        return
    check_floats("up", up, gate)
    if up.dtype is not gate.dtype:
        raise TypeError(f"gate and up must have one dtype, but are {gate.dtype} and {up.dtype}")
    if up.shape != gate.shape:
        shapes = f"{tuple(gate.shape)} and {tuple(up.shape)}"
        raise ValueError(f"gate and up must have one shape, but have {shapes}")


def _shapes(gate: Tensor, up: Tensor | None, _: str) -> Tensor:
    if up is None:
        return gate.new_empty((*gate.shape[:-1], gate.shape[-1] // 2))
    return empty_like(gate)


def _arrange(*args: Any) -> Any:
    return tuple(evenly_spaced_rows(x) if isinstance(x, Tensor) else x for x in args)


@declare(
    "gated(Tensor gate, Tensor? up, str activation) -> Tensor y",
    shapes=_shapes,
    flops=6,
    arrange=_arrange,
)
def gated(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """activation(gate) * up, for "silu", "gelu" (the tanh approximation) or "exact_gelu".

    Without `up`, `gate` holds both as its halves. Rows may have any even spacing. The activation
    may be rounded to the inputs' dtype.
    """
    a, b = halves(gate, up)
    return (activate(wide(a), activation) * b).to(gate.dtype).contiguous()


def _backward_shapes(dy: Tensor, gate: Tensor, up: Tensor | None, _: str, remakes: bool) -> Any:
    dup = None if up is None else empty_like(up)
    return empty_like(gate), dup, empty_like(dy) if remakes else None


@declare(
    "gated_backward(Tensor dy, Tensor gate, Tensor? up, str activation, bool remakes=False) "
    "-> (Tensor dgate, Tensor dup, Tensor y)",
    shapes=_backward_shapes,
    flops=12,
    arrange=_arrange,
)
def gated_backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, activation: str, remakes: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `gate` and `up`. Without `up`, both are in the first.

    If it `remakes`, it also returns the result of `gated`, bit for bit.
    """
    y = gated.reference(gate, up, activation) if remakes else None
    a, b = map(wide, halves(gate, up))
    dy = wide(dy)
    da = activate_backward(dy * b, a, activation)
    da, db = (d.to(gate.dtype).contiguous() for d in (da, dy * activate(a, activation)))
    return (torch.cat([da, db], -1), None, y) if up is None else (da, db, y)


def halves(gate: Tensor, up: Tensor | None) -> Sequence[Tensor]:
    return gate.tensor_split(2, -1) if up is None else (gate, up)


def activate(a: Tensor, activation: str) -> Tensor:
    if activation == "exact_gelu":  # on Ascend, F.gelu is the approximation whatever it is asked
        return a * _normal_cdf(a)
    return F.silu(a) if activation == "silu" else F.gelu(a, approximate="tanh")


def activate_backward(dy: Tensor, a: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return dy * a.sigmoid() * (1 + a * (-a).sigmoid())
    if activation == "gelu":
        return torch.ops.aten.gelu_backward(dy, a, approximate="tanh")
    return dy * (_normal_cdf(a) + a * (-a * a / 2).exp() / math.sqrt(2 * math.pi))


def _normal_cdf(a: Tensor) -> Tensor:
    return (1 + (a / math.sqrt(2)).erf()) / 2


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _backward(ctx: Any, dy: Tensor) -> Any:
    return gated_backward(dy, *ctx.saved_tensors, ctx.activation, False)[:2]


gated.differentiate(_save, _backward)


def _layer(form: str, gate: Tensor, up: Tensor | None = None) -> Tensor:
    return swiglu(gate, up) if form == "swiglu" else geglu(gate, up, approximate=form)


def _by_formula(form: str, a: Tensor, b: Tensor) -> Tensor:
    if form == "swiglu":
        return a * a.sigmoid() * b
    if form == "tanh":
        return a / 2 * (1 + (math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)).tanh()) * b
    return a / 2 * (1 + (a / math.sqrt(2)).erf()) * b


@check(["swiglu", "tanh", "none"], FLOATS)
def _check_gated(trial: Trial, form: str, dtype: torch.dtype) -> None:
    """On the halves of one tensor, on views of those halves, and on two tensors."""
    layers = [
        lambda x: _layer(form, x),
        lambda x: _layer(form, *x.tensor_split(2, -1)),
        lambda x: _layer(form, *(half.contiguous() for half in x.tensor_split(2, -1))),
    ]
    for index, (rows, width) in enumerate([(3, 0), *trial.SIZES[:-2]]):
        trial.restart("offset" if index % 2 else "aligned")
        x = trial.random(dtype, rows, 2 * width, std=3)
        if width == 7:  # where exp overflows and underflows
            x[:, 3], x[:, 5] = -200, 200
        trial.compare(
            layers[index % 3],
            lambda x: _by_formula(form, *x.tensor_split(2, -1)),
            [x],
            slack=trial.rounding(dtype) / 4,
        )


@check(["silu", "gelu", "exact_gelu"], FLOATS)
def _check_gated_is_made_again_in_backward(
    trial: Trial, activation: str, dtype: torch.dtype
) -> None:
    for index, (rows, width) in enumerate(trial.FEW_SIZES):
        trial.restart("offset" if index % 2 else "aligned")
        dy, both = trial.random(dtype, rows, width), trial.random(dtype, rows, 2 * width, std=3)
        dy, both = trial.place(dy), trial.place(both)
        for inputs in ((both, None), both.tensor_split(2, -1)):
            dgate, dup, _ = gated_backward(dy, *inputs, activation, False)
            wanted = dgate, dup, gated(*inputs, activation)
            for ours, exact in zip(gated_backward(dy, *inputs, activation, True), wanted):
                is_same = ours is exact or torch.equal(ours.cpu(), exact.cpu())
                trial.require(is_same, "making the result again changes it, or a gradient")


@check(["swiglu", "tanh", "none"], [math.inf, math.nan], needs_inf=True)
def _check_gated_passes_an_overflow_on(trial: Trial, form: str, value: float) -> None:
    trial.require_overflow_to_show(lambda x: _layer(form, x), value)
