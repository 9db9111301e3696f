"""A mixture of gated MLPs, as grouped matmuls over the tokens sorted by expert.

For each of a token's experts, P = x @ gate_up.T, and the token gets (w * gate(P)) @ down.T.
Backward keeps only x and P. It gathers x and gates P again, and with G = dy @ down, the gradient of
w is sum(G * gate(P)). So it needs no expert's result, and repeats no matmul.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ._arguments import autocast_dtype, check_floats, check_rank, result_dtype
from ._gated import gated, gated_backward
from ._grouped_matmul import grouped_matmul
from ._indices import IndexChecks, check_integers
from ._op import FLOATS, check, contiguous, declare, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

_ACTIVATIONS = ("silu", "gelu", "exact_gelu")


def experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: str = "silu",
) -> Tensor:
    """For each token, the weighted sum of the gated MLPs that the router chose for it.

    The result has the shape of `hidden`, and under autocast or amp their 16-bit dtype.

    Args:
        hidden: [..., features].
        top_k_index: [..., k], each token's experts.
        top_k_weights: [..., k], their weights, which get a gradient.
        gate_up: [experts, 2 * width, features], with each expert's gate first.
        down: [experts, features, width].
        activation: "silu", "gelu" (the tanh approximation) or "exact_gelu".
    """
    _check_arguments(hidden, top_k_index, top_k_weights, gate_up, down, activation)
    dtype = autocast_dtype(hidden) or result_dtype(hidden, gate_up)
    x, index, weights = (
        tensor.reshape(hidden.shape[:-1].numel(), tensor.shape[-1])
        for tensor in (hidden.to(dtype), top_k_index.long(), top_k_weights)
    )
    return mixture(x, index, weights, gate_up, down, activation)[0].view(hidden.shape)


def _check_arguments(
    hidden: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> None:
    named = {"hidden": hidden, "top_k_weights": weights, "gate_up": gate_up, "down": down}
    for name, tensor in named.items():
        check_floats(name, tensor, hidden)
    if not hidden.dim() or not weights.dim() or weights.shape[:-1] != hidden.shape[:-1]:
        raise ValueError(
            f"hidden and top_k_weights must be [..., features] and [..., k], but have shapes "
            f"{tuple(hidden.shape)} and {tuple(weights.shape)}"
        )
    check_integers("top_k_index", index, tuple(weights.shape), hidden)
    check_rank("down", down, "experts", "features", "width")
    count, features, width = down.shape
    if not count or features != hidden.shape[-1] or gate_up.shape != (count, 2 * width, features):
        raise ValueError(
            f"gate_up and down must be [experts, 2 * width, {hidden.shape[-1]}] and [experts, "
            f"{hidden.shape[-1]}, width], with at least one expert; they have shapes "
            f"{tuple(gate_up.shape)} and {tuple(down.shape)}"
        )
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; use 'silu', 'gelu' or 'exact_gelu'")


def _checked(index: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    checks, valid = IndexChecks(), (index >= 0) & (index < count)
    index = checks.values("top_k_index", index, valid, f"from 0 to {count - 1}")
    return index, checks.spoil(weights)


def _sort(index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The order of the (token, choice) pairs by expert, and where each expert's end."""
    chosen = index.flatten()
    order = chosen.float().sort(stable=True).indices  # An NPU sorts integers on its slow cores.
    ones = torch.ones_like(chosen, dtype=torch.int32)
    return order, ones.new_zeros(count).scatter_add_(0, chosen, ones).cumsum(0)


def _unsorted(rows: Tensor, order: Tensor, index: Tensor) -> Tensor:
    """As [tokens, k, ...], whose sum over k has a fixed order, unlike one by atomic adds."""
    places = torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device=order.device)
    )
    return rows.index_select(0, places).view(*index.shape, *rows.shape[1:])


def _forward(*args: Any) -> Any:
    x, index, weights, gate_up, down, activation = args
    index, weights = _checked(index, weights, len(down))
    order, ends = _sort(index, len(down))
    if not (len(order) and down.numel()):
        return torch.zeros_like(x), x.new_empty(len(order), gate_up.shape[1]), order, ends
    with torch.autocast(x.device.type, enabled=False):
        tokens, w = order // index.shape[1], weights.flatten().index_select(0, order)[:, None]
        projected = grouped_matmul(x.index_select(0, tokens), gate_up.to(x.dtype).mT, ends)
        y = grouped_matmul(gated(projected, None, activation).mul_(w), down.to(x.dtype).mT, ends)
        return _unsorted(y, order, index).sum(1), projected, order, ends


def _backward(dy: Tensor, *args: Any) -> Any:
    x, index, weights, gate_up, down, projected, order, ends, wanted, activation = args
    inputs = x, weights, gate_up, down
    if not (len(order) and down.numel()):
        return tuple(t.new_zeros(t.shape) if want else None for t, want in zip(inputs, wanted))
    dx = dweights = dgate_up = ddown = None
    with torch.autocast(x.device.type, enabled=False):
        tokens, w = order // index.shape[1], weights.flatten().index_select(0, order)[:, None]
        dy, activated = dy.index_select(0, tokens), gated(projected, None, activation)
        dactivated = grouped_matmul(dy, down.to(x.dtype), ends)
        if wanted[1]:
            dweights = _unsorted((wide(dactivated) * activated).sum(1), order, index)
        if wanted[3]:
            ddown = grouped_matmul(dy.T, activated.mul_(w), ends)
        del dy, activated
        dprojected = gated_backward(dactivated.mul_(w), projected, None, activation, False)[0]
        if wanted[2]:
            dgate_up = grouped_matmul(dprojected.T, x.index_select(0, tokens), ends)
        if wanted[0]:
            dx = grouped_matmul(dprojected, gate_up.to(x.dtype), ends)
            dx = _unsorted(dx, order, index).sum(1)
    gradients = dx, dweights, dgate_up, ddown
    return tuple(None if g is None else g.to(t.dtype) for g, t in zip(gradients, inputs))


def _shapes(x: Tensor, index: Tensor, _: Tensor, gate_up: Tensor, *rest: Any) -> Any:
    pairs, (count, width, _features) = index.numel(), gate_up.shape
    sorting = index.new_empty(pairs), index.new_empty(count)
    return x.new_empty(x.shape), x.new_empty(pairs, width), *sorting


def _backward_shapes(dy: Tensor, x: Tensor, index: Tensor, *rest: Any) -> Any:
    return tuple(t.new_empty(t.shape) if want else None for t, want in zip((x, *rest[:3]), rest[6]))


def _arrange(*args: Any) -> Any:
    """The experts' matrices may be stored transposed, and are too large to copy for nothing."""
    return [contiguous(x) if isinstance(x, Tensor) and x.dim() < 3 else x for x in args]


_INPUTS = "Tensor x, Tensor index, Tensor weights, Tensor gate_up, Tensor down"


@declare(
    f"mixture({_INPUTS}, str activation) "
    "-> (Tensor y, Tensor projected, Tensor order, Tensor ends)",
    shapes=_shapes,
    arrange=_arrange,
    composition=_forward,
)
def mixture(
    x: Tensor, index: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Any:
    """`experts` of [tokens, features], in x's dtype. The other results are for backward.

    This form runs every expert on every token, and leaves the gradients to autograd.
    """
    index, weights = _checked(index, weights, len(down))
    y = torch.zeros_like(wide(x))
    for expert, (first, second) in enumerate(zip(gate_up.to(x.dtype), down.to(x.dtype))):
        share = (weights * (index == expert)).sum(1, keepdim=True)
        y = y + share * F.linear(gated.reference(F.linear(x, first), None, activation), second)
    return y.to(x.dtype), None, None, None


@declare(
    f"mixture_backward(Tensor dy, {_INPUTS}, Tensor projected, Tensor order, Tensor ends, "
    "bool[4] wanted, str activation) "
    "-> (Tensor dx, Tensor dweights, Tensor dgate_up, Tensor ddown)",
    shapes=_backward_shapes,
    arrange=_arrange,
    composition=_backward,
)
def mixture_backward(dy: Tensor, x: Tensor, index: Tensor, *rest: Any) -> Any:
    """The `wanted` gradients, each in its input's dtype."""
    wanted, activation = rest[6:]

    def forward(x: Tensor, *floats: Tensor) -> Any:
        return mixture.reference(x, index, *floats, activation)[0]

    gradients = torch.func.vjp(forward, x, *rest[:3])[1](dy)
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted))


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.activation = inputs[5]


def _differentiate(ctx: Any, dy: Tensor, *_: Any) -> Any:
    wanted = [ctx.needs_input_grad[place] for place in (0, 2, 3, 4)]
    dx, *others = mixture_backward(dy, *ctx.saved_tensors, wanted, ctx.activation)
    return dx, None, *others


mixture.differentiate(_save, _differentiate)


@check(FLOATS, _ACTIVATIONS)
def _check_mixture(trial: Trial, dtype: torch.dtype, activation: str) -> None:
    """Experts 0 and 5 get no token, and the first token chooses one twice."""
    index = (torch.arange(33).view(11, 3) * 7 // 3) % 4 + 1
    index[0, 1] = index[0, 0]

    def layer(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, index: Tensor) -> Tensor:
        return experts(x, index, weights, gate_up, down, activation)

    def oracle(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, index: Tensor) -> Tensor:
        gate, up = torch.einsum("th,tkih->tki", x, gate_up[index]).chunk(2, -1)
        form = "tanh" if activation == "gelu" else "none"
        gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate=form)
        return torch.einsum("tk,tki,tkhi->th", weights, gate * up, down[index])

    for features, width in [(32, 16), (7, 5)]:
        inputs = [trial.random(dtype, 11, features), trial.random(torch.float32, 11, 3)]
        inputs += [trial.random(dtype, 6, 2 * width, features, std=0.3)]
        inputs += [trial.random(dtype, 6, features, width, std=0.3)]
        trial.compare(layer, oracle, inputs, [index], trial.rounding(dtype))
