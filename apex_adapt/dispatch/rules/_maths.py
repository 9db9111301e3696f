"""The rules in torch, as `Rule` specifies them: `p` is the parameters, and `g` their gradients."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from ._options import (
    AdadeltaOptions,
    AdagradOptions,
    AdamOptions,
    AdamPOptions,
    AverageOptions,
    BertAdamOptions,
    LambOptions,
    NovoGradOptions,
    RmspropOptions,
    SgdOptions,
)
from ._rule import State, Tensors, Terms


def adam(p: Tensors, g: Tensors, state: State, step: int, o: AdamOptions) -> None:
    m, v, lr = state["exp_avg"], state["exp_avg_sq"], float(o.lr)
    c1, c2 = _biases(o, step) if o.bias_correction else (1, 1)
    g = _decay(g, p, o, lr)
    _average(m, g, o.beta1)
    _average_squares(v, g, o.beta2)
    if "max_exp_avg_sq" in state:
        torch._foreach_maximum_(state["max_exp_avg_sq"], v)
        v = state["max_exp_avg_sq"]
    torch._foreach_addcdiv_(p, m, _root(v, o.eps, c2), value=-lr / c1)


def adam_floor(o: Any) -> float:
    """The least v / m² that any gradients can leave, by the Cauchy-Schwarz inequality."""
    if o.beta1**2 >= o.beta2:
        return 0.0
    gain = 1 - o.beta1 if getattr(o, "grad_averaging", True) else 1
    return float((1 - o.beta2) * (1 - o.beta1**2 / o.beta2) / gain**2)


def bert_adam(p: Tensors, g: Tensors, state: State, step: int, o: BertAdamOptions) -> None:
    adam(p, g, state, step, as_adam(o, step))


def as_adam(o: BertAdamOptions, step: int) -> AdamOptions:
    x = (step - 1) / o.total_steps
    if o.total_steps < 0:
        rate = 1.0
    elif x < o.warmup:
        rate = x / o.warmup
    else:
        linear, cosine = max((x - 1) / (o.warmup - 1), 0), (1 + math.cos(math.pi * x)) / 2
        rate = (linear, 1, cosine, math.sqrt(max(1 - x, 0)))[o.schedule]
    lr = float(o.lr) * rate
    return AdamOptions(lr, o.beta1, o.beta2, o.eps, o.weight_decay, True, False)


def sgd(p: Tensors, g: Tensors, state: State, step: int, o: SgdOptions) -> None:
    if not o.decay_after_momentum:
        g = _plus(g, p, o.weight_decay)
    if o.momentum:
        buffer = state["momentum_buffer"]
        if step == 1:
            torch._foreach_copy_(buffer, g)
        else:
            _average(buffer, g, o.momentum, 1 - o.dampening)
        g = _plus(g, buffer, o.momentum) if o.nesterov else buffer
    if o.decay_after_momentum:
        g = _plus(g, p, o.weight_decay)
    torch._foreach_add_(p, g, alpha=-float(o.lr))


def adagrad(p: Tensors, g: Tensors, state: State, step: int, o: AdagradOptions) -> None:
    g = _decay(g, p, o, float(o.lr))
    torch._foreach_addcmul_(state["sum"], g, g)
    torch._foreach_addcdiv_(p, g, _root(state["sum"], o.eps), value=-float(o.lr))


def adadelta(p: Tensors, g: Tensors, state: State, step: int, o: AdadeltaOptions) -> None:
    g = _plus(g, p, o.weight_decay)
    _average_squares(state["square_avg"], g, o.rho)
    delta = list(torch._foreach_add(state["acc_delta"], o.eps))
    torch._foreach_div_(delta, torch._foreach_add(state["square_avg"], o.eps))
    torch._foreach_sqrt_(delta)
    torch._foreach_mul_(delta, g)
    _average_squares(state["acc_delta"], delta, o.rho)
    torch._foreach_add_(p, delta, alpha=-float(o.lr))


def rmsprop(p: Tensors, g: Tensors, state: State, step: int, o: RmspropOptions) -> None:
    variance, lr = state["square_avg"], float(o.lr)
    g = _decay(g, p, o, 1)
    _average_squares(variance, g, o.alpha)
    if o.centered:
        mean = state["grad_avg"]
        _average(mean, g, o.alpha)
        variance = list(torch._foreach_addcmul(variance, mean, mean, value=-1))
    if o.eps_inside_sqrt:
        divisor = list(torch._foreach_sqrt(torch._foreach_add(variance, o.eps)))
    else:
        divisor = _root(variance, o.eps)

    if o.momentum:
        buffer = state["momentum_buffer"]
        inside, outside = (lr, 1.0) if o.lr_in_momentum else (1.0, lr)
        torch._foreach_mul_(buffer, o.momentum)
        torch._foreach_addcdiv_(buffer, g, divisor, value=inside)
        torch._foreach_add_(p, buffer, alpha=-outside)
    else:
        torch._foreach_addcdiv_(p, g, divisor, value=-lr)


def lamb(p: Tensors, g: Tensors, state: State, step: int, o: LambOptions) -> None:
    update = _lamb_update(p, g, state["exp_avg"], state["exp_avg_sq"], step, o)
    torch._foreach_mul_(update, state["scale"])
    torch._foreach_add_(p, update, alpha=-float(o.lr))


def lamb_terms(p: Tensors, g: Tensors, state: State, step: int, o: LambOptions) -> Terms:
    m, v = (list(torch._foreach_mul(state[slot], 1)) for slot in ("exp_avg", "exp_avg_sq"))
    return 2, [p, _lamb_update(p, g, m, v, step, o)]


def lamb_scale(sums: Tensor, step: int, o: LambOptions) -> Tensor:
    if not o.adapts:
        return sums.new_ones(len(sums))
    param, update = sums.sqrt().masked_fill_((sums == 0).any(1, keepdim=True), 1).unbind(1)
    return (param if math.isinf(o.max_param_norm) else param.clamp(max=o.max_param_norm)) / update


def _lamb_update(
    p: Tensors, g: Tensors, m: Tensors, v: Tensors, step: int, o: LambOptions
) -> Tensors:
    c1, c2 = _biases(o, step) if o.bias_correction else (1, 1)
    g = g if o.decoupled else _plus(g, p, o.weight_decay)
    _average(m, g, o.beta1, None if o.grad_averaging else 1)
    _average_squares(v, g, o.beta2)
    update = list(torch._foreach_div(m, _root(v, o.eps * c1, c2 / c1**2)))
    if o.decoupled and o.weight_decay:
        torch._foreach_add_(update, p, alpha=o.weight_decay)
    return update


def novograd(p: Tensors, g: Tensors, state: State, step: int, o: NovoGradOptions) -> None:
    m, lr, gain = state["exp_avg"], float(o.lr), None if o.grad_averaging else 1
    c1, c2 = _biases(o, step) if o.bias_correction else (1, 1)
    divisor = torch._foreach_div(state["scale"], math.sqrt(c2))
    torch._foreach_add_(divisor, o.eps)
    if o.reg_inside_moment:
        _average(m, _plus(list(torch._foreach_div(g, divisor)), p, o.weight_decay), o.beta1, gain)
        torch._foreach_add_(p, m, alpha=-lr / c1)
    else:
        _average(m, g, o.beta1, gain)
        _shrink(p, lr * o.weight_decay)
        torch._foreach_add_(p, torch._foreach_div(m, divisor), alpha=-lr / c1)


def novograd_terms(p: Tensors, g: Tensors, state: State, step: int, o: NovoGradOptions) -> Terms:
    return math.inf if o.uses_max_norm else 2, [g]


def novograd_scale(sums: Tensor, norm: Tensor, step: int, o: NovoGradOptions) -> Tensor:
    mean = sums.view(-1)
    if step > 1 or o.init_zero:
        mean = o.beta2 * (norm if o.uses_max_norm else norm * norm) + (1 - o.beta2) * mean
    return mean if o.uses_max_norm else mean.sqrt()


def adamp(
    p: Tensors,
    g: Tensors,
    state: State,
    step: int,
    o: AdamPOptions,
    shaped: Callable[[Tensors], Tensors] = list,
) -> None:
    """`shaped` turns a list into views with the parameters' own shapes."""
    m, v = state["exp_avg"], state["exp_avg_sq"]
    c1, c2 = _biases(o, step)
    _average(m, g, o.beta1)
    _average_squares(v, g, o.beta2)
    if o.nesterov:
        m = _plus(list(torch._foreach_mul(m, o.beta1)), g, 1 - o.beta1)
    update = list(torch._foreach_div(m, _root(v, o.eps * c1, c2 / c1**2)))
    for row in zip(shaped(p), shaped(g), shaped(update)):
        if row[0].dim() > 1:
            _project(*row, o)
    _shrink(p, float(o.lr) * o.weight_decay)
    torch._foreach_add_(p, update, alpha=-float(o.lr))


def _project(p: Tensor, g: Tensor, update: Tensor, o: AdamPOptions) -> None:
    """Where `g` is nearly orthogonal to `p`, takes `p`'s direction and most decay off `update`."""
    within = tuple(range(1, p.dim()))
    pairs = (g, p), (g, g), (p, p), (p, update)
    channels = torch.stack([(x * y).sum(within, keepdim=True) for x, y in pairs])
    multiple = p.new_zeros(())
    for sums in (channels.sum(1, keepdim=True), channels):  # the later view wins
        grad_size, param_size = sums[1:3].sqrt() + o.eps
        cosine = (sums[0].abs() / grad_size / param_size).max()
        radial = sums[3] / param_size / param_size + o.weight_decay * (1 - o.wd_ratio)
        limit = o.delta / math.sqrt(p.numel() // sums.shape[1])
        multiple = torch.where(cosine < limit, radial, multiple)
    update.addcmul_(p, multiple, value=-1)


def average(p: Tensors, g: Tensors, state: State, step: int, o: AverageOptions) -> None:
    torch._foreach_lerp_(state["average"], p, float(o.lr))


def _biases(o: Any, step: int) -> tuple[float, float]:
    return 1 - o.beta1**step, 1 - o.beta2**step


def _plus(x: Tensors, y: Tensors, weight: float) -> Tensors:
    return list(torch._foreach_add(x, y, alpha=weight)) if weight else x


def _shrink(x: Tensors, fraction: float) -> None:
    if fraction:
        torch._foreach_mul_(x, 1 - fraction)


def _decay(g: Tensors, p: Tensors, o: Any, rate: float) -> Tensors:
    """Shrinks `p` if the decay is decoupled, and otherwise returns `g` with the decay in it."""
    _shrink(p, rate * o.weight_decay * o.decoupled)
    return g if o.decoupled else _plus(g, p, o.weight_decay)


def _average(mean: Tensors, x: Tensors, beta: float, gain: float | None = None) -> None:
    torch._foreach_mul_(mean, beta)
    torch._foreach_add_(mean, x, alpha=1 - beta if gain is None else gain)


def _average_squares(mean: Tensors, x: Tensors, beta: float) -> None:
    torch._foreach_mul_(mean, beta)
    torch._foreach_addcmul_(mean, x, x, value=1 - beta)


def _root(x: Tensors, eps: float, bias: float = 1) -> Tensors:
    """sqrt(x / bias) + eps"""
    root = list(torch._foreach_sqrt(x))
    if bias != 1:
        torch._foreach_div_(root, math.sqrt(bias))
    torch._foreach_add_(root, eps)
    return root
