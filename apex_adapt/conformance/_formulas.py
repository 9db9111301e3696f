"""Each rule as a formula on one tensor, and groups that take every option off its default."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Dict, NamedTuple, Sequence

import torch
from torch import Tensor

from ..dispatch import rules

Row = Dict[str, Tensor]


def _moments(g: Tensor, old: Row, o: Any) -> tuple[Tensor, Tensor]:
    gain = 1 - o.beta1 if getattr(o, "grad_averaging", True) else 1
    return o.beta1 * old["exp_avg"] + gain * g, o.beta2 * old["exp_avg_sq"] + (1 - o.beta2) * g**2


def _biases(t: int, o: Any) -> tuple[float, float]:
    return (1 - o.beta1**t, 1 - o.beta2**t) if getattr(o, "bias_correction", True) else (1, 1)


def _adam_update(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> tuple[Tensor, Row]:
    m, v = _moments(g if o.decoupled else g + o.weight_decay * p, old, o)
    new, (c1, c2) = {"exp_avg": m, "exp_avg_sq": v}, _biases(t, o)
    if "max_exp_avg_sq" in old:
        v = new["max_exp_avg_sq"] = torch.maximum(old["max_exp_avg_sq"], v)
    return (m / c1) / ((v / c2).sqrt() + o.eps) + o.decoupled * o.weight_decay * p, new


def _adam(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    u, new = _adam_update(p, g, old, t, o)
    return {**new, "param": p - o.lr * u}


def _bert_adam(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    x, w = (t - 1) / o.total_steps, o.warmup
    after = max((x - 1) / (w - 1), 0), 1, 0.5 + 0.5 * math.cos(math.pi * x), max(1 - x, 0) ** 0.5
    rate = 1 if o.total_steps == -1 else x / w if x < w else after[o.schedule]
    m, v = _moments(g, old, o)
    u = m / (v.sqrt() + o.eps) + o.weight_decay * p
    return {"param": p - o.lr * rate * u, "exp_avg": m, "exp_avg_sq": v}


def _sgd(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    new = {}
    g = g if o.decay_after_momentum else g + o.weight_decay * p
    if o.momentum:
        buffer = g if t == 1 else o.momentum * old["momentum_buffer"] + (1 - o.dampening) * g
        new["momentum_buffer"] = buffer
        g = g + o.momentum * buffer if o.nesterov else buffer
    g = g + o.weight_decay * p if o.decay_after_momentum else g
    return {**new, "param": p - o.lr * g}


def _adagrad(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    g = g if o.decoupled else g + o.weight_decay * p
    h = old["sum"] + g**2
    u = g / (h.sqrt() + o.eps) + o.decoupled * o.weight_decay * p
    return {"param": p - o.lr * u, "sum": h}


def _adadelta(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    g = g + o.weight_decay * p
    s = o.rho * old["square_avg"] + (1 - o.rho) * g**2
    d = g * (old["acc_delta"] + o.eps).sqrt() / (s + o.eps).sqrt()
    a = o.rho * old["acc_delta"] + (1 - o.rho) * d**2
    return {"param": p - o.lr * d, "square_avg": s, "acc_delta": a}


def _rmsprop(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    p, g = (p * (1 - o.weight_decay), g) if o.decoupled else (p, g + o.weight_decay * p)
    s = o.alpha * old["square_avg"] + (1 - o.alpha) * g**2
    new = {"square_avg": s}
    if o.centered:
        new["grad_avg"] = o.alpha * old["grad_avg"] + (1 - o.alpha) * g
        s = s - new["grad_avg"] ** 2
    u = g / ((s + o.eps).sqrt() if o.eps_inside_sqrt else s.sqrt() + o.eps)
    if not o.momentum:
        return {**new, "param": p - o.lr * u}
    buffer = o.momentum * old["momentum_buffer"] + (o.lr * u if o.lr_in_momentum else u)
    change = buffer if o.lr_in_momentum else o.lr * buffer
    return {**new, "momentum_buffer": buffer, "param": p - change}


def _lamb(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    u, new = _adam_update(p, g, old, t, o)
    size, change = min(float(p.norm()), o.max_param_norm), float(u.norm())
    return {**new, "param": p - o.lr * (size / change if o.adapts and size and change else 1) * u}


def _novograd(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    size = g.abs().max() if o.uses_max_norm and g.numel() else g.norm()
    n, power = size if t == 1 and not o.init_zero else old["grad_norm"], 2 - o.uses_max_norm
    n = (o.beta2 * n**power + (1 - o.beta2) * size**power) ** (1 / power)
    (c1, c2), gain = _biases(t, o), 1 - o.beta1 if o.grad_averaging else 1
    d = n / c2**0.5 + o.eps
    if o.reg_inside_moment:
        m = o.beta1 * old["exp_avg"] + gain * (g / d + o.weight_decay * p)
        u = m / c1
    else:
        m = o.beta1 * old["exp_avg"] + gain * g
        u = m / c1 / d + o.weight_decay * p
    return {"param": p - o.lr * u, "exp_avg": m, "grad_norm": n}


def _average(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    return {"average": (1 - o.lr) * old["average"] + o.lr * p}


def _adamp(p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    (m, v), (c1, c2), ratio = _moments(g, old, o), _biases(t, o), 1
    q = (o.beta1 * m + (1 - o.beta1) * g if o.nesterov else m) / ((v / c2).sqrt() + o.eps)
    for count in (len(p), 1) if p.dim() > 1 and p.numel() else ():
        unit, way = (
            x / (x.norm(dim=1, keepdim=True) + o.eps)
            for x in (p.view(count, -1), g.view(count, -1))
        )
        if (unit * way).sum(1).abs().max() < o.delta / unit.shape[1] ** 0.5:
            q = q - (unit * (unit * q.view(count, -1)).sum(1, keepdim=True)).view(p.shape)
            ratio = o.wd_ratio
            break
    p = p * (1 - o.lr * o.weight_decay * ratio) - o.lr / c1 * q
    return {"param": p, "exp_avg": m, "exp_avg_sq": v}


class RuleCase(NamedTuple):
    op: str
    formula: Callable[..., Row]
    groups: Sequence[Any]
    without: Sequence[str] = ()  # the slots that these options leave out


_ADAM = [
    rules.AdamOptions(0.1, 0.8, 0.9, 0.05, 0.2, decoupled=True, bias_correction=True),
    rules.AdamOptions(0.2, 0.7, 0.99, 1e-8, 0.3, decoupled=False, bias_correction=True),
    rules.AdamOptions(0.3, 0.0, 0.5, 0.01, 0.1, decoupled=True, bias_correction=False),
]
# (schedule, warmup, total_steps), for rows that mostly have taken 0 or 3 steps.
_SCHEDULES = [(0, 0.5, -1), (0, 0.2, 5), (2, 0.1, 4), (1, 0.9, 4), (3, -1, 7), (3, 0.5, 2)]

RULES = {
    "adam": RuleCase("adam", _adam, _ADAM),
    "amsgrad": RuleCase("amsgrad", _adam, _ADAM),
    "bert_adam": RuleCase(
        "bert_adam",
        _bert_adam,
        [rules.BertAdamOptions(0.2, 0.8, 0.9, 0.05, 0.1, *schedule) for schedule in _SCHEDULES],
    ),
    "sgd": RuleCase(
        "sgd",
        _sgd,
        [
            rules.SgdOptions(0.1, 0.8, 0.3, 0.2, nesterov=False, decay_after_momentum=False),
            rules.SgdOptions(0.2, 0.7, 0.0, 0.1, nesterov=True, decay_after_momentum=False),
            rules.SgdOptions(0.3, 0.6, 0.1, 0.3, nesterov=False, decay_after_momentum=True),
        ],
    ),
    "sgd_without_momentum": RuleCase(
        "sgd", _sgd, [rules.SgdOptions(0.1, 0, 0, 0.2, False, False)], ["momentum_buffer"]
    ),
    "adagrad": RuleCase(
        "adagrad",
        _adagrad,
        [rules.AdagradOptions(0.1, 0.05, 0.2, True), rules.AdagradOptions(0.2, 0, 0.3, False)],
    ),
    "adadelta": RuleCase(
        "adadelta",
        _adadelta,
        [rules.AdadeltaOptions(0.5, 0.8, 0.05, 0.2), rules.AdadeltaOptions(0.2, 0.6, 0, 0)],
    ),
    "rmsprop": RuleCase(
        "rmsprop",
        _rmsprop,
        [
            rules.RmspropOptions(0.1, 0.8, 0.05, 0.2, 0.7, True),
            rules.RmspropOptions(0.2, 0.9, 0.05, 0.1, 0.6, True, True, True, True),
            rules.RmspropOptions(0.3, 0.7, 0, 0.3, 0.5, True, True, False, False),
        ],
    ),
    "rmsprop_without_momentum": RuleCase(
        "rmsprop",
        _rmsprop,
        [rules.RmspropOptions(0.1, 0.8, 0.05, 0.2, 0, False, x, x, x) for x in (False, True)],
        ["momentum_buffer", "grad_avg"],
    ),
    "lamb": RuleCase(
        "lamb",
        _lamb,
        [
            rules.LambOptions(0.1, 0.8, 0.9, 0.05, 0.2, True, False, True, True, 10),
            rules.LambOptions(0.2, 0.7, 0.99, 0, 0.3, False, True, False, True),
            rules.LambOptions(0.3, 0.6, 0.5, 0.01, 0.1, True, True, True, False),
        ],
    ),
    "novograd": RuleCase(
        "novograd",
        _novograd,
        [
            rules.NovoGradOptions(0.1, 0.8, 0.9, 0.05, 0.2, True, True, False, False, False),
            rules.NovoGradOptions(0.2, 0.7, 0.6, 0.01, 0.3, False, False, True, True, False),
            rules.NovoGradOptions(0.3, 0.6, 0.5, 0.01, 0.1, True, True, True, False, True),
            rules.NovoGradOptions(0.1, 0.5, 0.7, 0.02, 0.1, True, False, False, True, True),
        ],
    ),
    "average": RuleCase(
        "average", _average, [rules.AverageOptions(0.1), rules.AverageOptions(0.7)]
    ),
    # Random vectors have a cosine of about 1 / sqrt(length). So a delta of 6 projects every
    # channel, 1.5 mostly the whole tensor, and 0.001 nothing.
    "adamp": RuleCase(
        "adamp",
        _adamp,
        [
            rules.AdamPOptions(0.1, 0.8, 0.9, 0.05, 0.2, 1.5, 0.3, True),
            rules.AdamPOptions(0.2, 0.7, 0.99, 1e-8, 0.3, 6, 0.5, False),
            rules.AdamPOptions(0.3, 0.6, 0.5, 0.01, 0.1, 0.001, 0.2, True),
            rules.AdamPOptions(0.3, 0.6, 0.5, 0.01, 0.1, 1.5, 0.2, False),
        ],
    ),
}


def _torch_form(rule: rules.Rule, p: Tensor, g: Tensor, old: Row, t: int, o: Any) -> Row:
    new = {"param": p.clone(), **{slot: old[slot].clone() for slot in rule.slots}}
    rule.update([new["param"]], [g], {slot: [new[slot]] for slot in rule.slots}, t, o)
    return new


# A rule that brings its own examples is checked against its torch form, run in float64.
RULES.update(
    (name, RuleCase(name, partial(_torch_form, rule), rule.examples))
    for name, rule in rules.RULES.items()
    if rule.examples
)
