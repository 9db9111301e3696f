"""The element-wise rules, each beside the numbers that the host makes of a group's options.

A rule takes a tile of the parameter, of the gradient and of each slot, and returns all but the
gradient. `k` points to its numbers. `c1` and `c2` are Adam's two bias corrections.
"""

import math
from typing import Any, Callable, Dict, List

import triton
import triton.language as tl
from triton.language import constexpr, tensor

NUMBERS = constexpr(16)  # for each group
LR, FLOOR, _LOG_BETAS, _OWN = map(constexpr, (0, 1, 2, 4))

_NO_BIAS = -100.0  # the log of a beta of 0


def numbers(rule: str, options: Any, lr: float, floor: float) -> List[float]:
    corrects = getattr(options, "bias_correction", False)
    betas = (options.beta1, options.beta2) if corrects else (0, 0)
    logs = [math.log(beta) if beta else _NO_BIAS for beta in betas]
    found = [lr, floor, *logs, *OWN_NUMBERS[rule](options)]
    return found + [0.0] * (NUMBERS.value - len(found))


@triton.jit
def rates(k: tensor, step: tensor, RULE: constexpr) -> tuple:
    """The learning rate and the bias corrections of a tensor."""
    lr, t = tl.load(k + LR), step.to(tl.float32)
    if RULE == "bert_adam":
        lr *= _schedule(k + _OWN + 8, t - 1)
    return lr, _bias(t * tl.load(k + _LOG_BETAS)), _bias(t * tl.load(k + _LOG_BETAS + 1))


@triton.jit
def apply(
    p: tensor,
    g: tensor,
    a: tensor,
    b: tensor,
    c: tensor,
    k: tensor,
    lr: tensor,
    c1: tensor,
    c2: tensor,
    step: tensor,
    RULE: constexpr,
    THIRD: constexpr,
) -> tuple:
    """`THIRD` is the dtype of the third slot, if the rows have one."""
    k += _OWN
    if RULE == "sgd":
        p, a = _sgd(p, g, a, k, lr, step)
    elif RULE == "lion":
        p, a = _lion(p, g, a, k, lr)
    elif RULE == "adagrad":
        p, a = _adagrad(p, g, a, k, lr)
    elif RULE == "adadelta":
        p, a, b = _adadelta(p, g, a, b, k, lr)
    elif RULE == "rmsprop":
        p, a, b, c = _rmsprop(p, g, a, b, c, k, lr, THIRD)
    else:
        p, a, b, c = _adam(p, g, a, b, c, k, lr, c1, c2, THIRD)
    return p, a, b, c


def _adam_numbers(o: Any) -> List[float]:
    return [o.beta1, 1 - o.beta1, o.beta2, 1 - o.beta2, o.eps, *_decays(o), 0]


@triton.jit
def _adam(
    p: tensor,
    g: tensor,
    m: tensor,
    v: tensor,
    largest: tensor,
    k: tensor,
    lr: tensor,
    c1: tensor,
    c2: tensor,
    AMSGRAD: constexpr,
) -> tuple:
    beta1, gain1, beta2, gain2 = _four(k)
    eps, l2, decay, _ = _four(k + 4)
    g = _plus(g, p, l2)
    m = beta1 * m + gain1 * g
    v = beta2 * v + gain2 * g * g
    divisor = v
    if AMSGRAD is not None:
        largest = tl.where(largest > v, largest, v)
        divisor = largest
    return (1 - lr * decay) * p - lr / c1 * m / (tl.sqrt(divisor * (1 / c2)) + eps), m, v, largest


def _bert_adam_numbers(o: Any) -> List[float]:
    return [*_adam_numbers(o), o.schedule, o.warmup, o.total_steps]


@triton.jit
def _schedule(k: tensor, steps_taken: tensor) -> tensor:
    kind, warmup, total_steps, _ = _four(k)
    x = steps_taken / total_steps
    linear, cosine = tl.maximum((x - 1) / (warmup - 1), 0.0), (1 + tl.cos(3.14159265 * x)) / 2
    root = tl.sqrt(tl.maximum(1 - x, 0.0))
    rate = tl.where(kind < 2, tl.where(kind == 0, linear, 1.0), tl.where(kind == 2, cosine, root))
    return tl.where(total_steps < 0, 1.0, tl.where(x < warmup, x / warmup, rate))


def _sgd_numbers(o: Any) -> List[float]:
    decays = (0, o.weight_decay) if o.decay_after_momentum else (o.weight_decay, 0)
    return [o.momentum, 1 - o.dampening, *decays, o.nesterov]


@triton.jit
def _sgd(p: tensor, g: tensor, buffer: tensor, k: tensor, lr: tensor, step: tensor) -> tuple:
    momentum, gain, decay_before, decay_after = _four(k)
    g = _plus(g, p, decay_before)
    if momentum != 0:
        buffer = g if step == 1 else momentum * buffer + gain * g
        g = buffer if tl.load(k + 4) == 0 else g + momentum * buffer
    return p - lr * _plus(g, p, decay_after), buffer


def _lion_numbers(o: Any) -> List[float]:
    return [o.beta1, 1 - o.beta1, o.beta2, 1 - o.beta2, o.weight_decay]


@triton.jit
def _lion(p: tensor, g: tensor, m: tensor, k: tensor, lr: tensor) -> tuple:
    beta1, gain1, beta2, gain2 = _four(k)
    direction = beta1 * m + gain1 * g
    sign = tl.where(direction > 0, 1.0, tl.where(direction < 0, -1.0, 0.0))
    return (1 - lr * tl.load(k + 4)) * p - lr * sign, beta2 * m + gain2 * g


def _adagrad_numbers(o: Any) -> List[float]:
    return [o.eps, *_decays(o)]


@triton.jit
def _adagrad(p: tensor, g: tensor, total: tensor, k: tensor, lr: tensor) -> tuple:
    eps, l2, decay, _ = _four(k)
    g = _plus(g, p, l2)
    total += g * g
    return (1 - lr * decay) * p - lr * g / (tl.sqrt(total) + eps), total


def _adadelta_numbers(o: Any) -> List[float]:
    return [o.rho, 1 - o.rho, o.eps, o.weight_decay]


@triton.jit
def _adadelta(p: tensor, g: tensor, v: tensor, deltas: tensor, k: tensor, lr: tensor) -> tuple:
    rho, gain, eps, l2 = _four(k)
    g = _plus(g, p, l2)
    v = rho * v + gain * g * g
    delta = g * tl.sqrt((deltas + eps) / (v + eps))
    return p - lr * delta, v, rho * deltas + gain * delta * delta


def _rmsprop_numbers(o: Any) -> List[float]:
    eps = (o.eps, 0) if o.eps_inside_sqrt else (0, o.eps)
    return [o.alpha, 1 - o.alpha, *eps, *_decays(o), o.momentum, o.lr_in_momentum, o.centered]


@triton.jit
def _rmsprop(
    p: tensor,
    g: tensor,
    v: tensor,
    buffer: tensor,
    mean: tensor,
    k: tensor,
    lr: tensor,
    MEAN: constexpr,
) -> tuple:
    alpha, gain, eps_inside, eps_outside = _four(k)
    l2, decay, momentum, lr_in_momentum = _four(k + 4)
    g = _plus(g, p, l2)
    v = alpha * v + gain * g * g
    variance = v
    if MEAN is not None:  # noqa: SIM102, as the first test is the compiler's
        if tl.load(k + 8) != 0:
            mean = alpha * mean + gain * g
            variance -= mean * mean
    inside, outside = tl.where(lr_in_momentum != 0, lr, 1.0), tl.where(lr_in_momentum != 0, 1.0, lr)
    change = inside * g / (tl.sqrt(variance + eps_inside) + eps_outside)
    if momentum != 0:
        buffer = momentum * buffer + change
        change = buffer
    return (1 - decay) * p - outside * change, v, buffer, mean


OWN_NUMBERS: Dict[str, Callable[[Any], List[float]]] = {
    "adam": _adam_numbers,
    "amsgrad": _adam_numbers,
    "bert_adam": _bert_adam_numbers,
    "sgd": _sgd_numbers,
    "lion": _lion_numbers,
    "adagrad": _adagrad_numbers,
    "adadelta": _adadelta_numbers,
    "rmsprop": _rmsprop_numbers,
    "average": lambda options: [],
}


def _decays(o: Any) -> List[float]:
    """The decay that joins the gradient, and the one that shrinks the parameter."""
    return [0, o.weight_decay] if getattr(o, "decoupled", True) else [o.weight_decay, 0]


@triton.jit
def _plus(g: tensor, p: tensor, decay: tensor) -> tensor:
    """Without a decay, a parameter of -inf must stay so."""
    if decay != 0:
        g += decay * p
    return g


@triton.jit
def _bias(x: tensor) -> tensor:
    """1 - exp(x), by its series where the difference would cancel."""
    series = -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))


@triton.jit
def _four(k: tensor) -> tuple:
    return tl.load(k), tl.load(k + 1), tl.load(k + 2), tl.load(k + 3)
