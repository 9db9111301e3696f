"""The kernels between the matmuls of `linear_log_probs`, which work on a tile of the logits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._indices import IndexChecks
from ._logit_loss import capped
from ._op import FLOATS, check, contiguous, declare, empty_statistic, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

FLOOR = -200.0
"""The least log-probability to multiply its probability by, since 0 * -inf would be NaN."""


def _spaced_rows_first(logits: Tensor, *rest: Any) -> Any:
    return logits, *map(contiguous, rest[:-2]), *rest[-2:]


@declare(
    "log_probs(Tensor logits, Tensor labels, float softcap, float scale) "
    "-> (Tensor log_prob, Tensor entropy, Tensor lse, Tensor is_top1)",
    shapes=lambda logits, *_: tuple(empty_statistic(logits) for _ in range(4)),
    flops=8,
    arrange=_spaced_rows_first,
)
def log_probs(logits: Tensor, labels: Tensor, softcap: float, scale: float) -> Any:
    """Of each row: the label's log-probability, the entropy, the log-sum-exp, and 1 or 0 for
    whether the label is the first of the largest logits.

    The logits are spaced and capped as in `logit_loss`. The other classes are summed apart from the
    label, so a log-probability near 0 keeps its precision.
    """
    z, checks = capped(wide(logits), softcap, scale), IndexChecks()
    columns = checks.indices(labels, z.shape[1], "label", "classes")[:, None]
    peak, first = z.detach().max(1, keepdim=True)
    d = z - peak
    own = d.gather(1, columns)
    log_total = (d.exp().scatter(1, columns, 0).sum(1, keepdim=True) + own.expm1()).log1p()
    log_p = d - log_total
    entropy = -(log_p.exp() * log_p.clamp(min=FLOOR)).sum(1, keepdim=True)
    results = own - log_total, entropy, peak + log_total, (first == columns).to(z.dtype)
    return tuple(checks.spoil(result[:, 0]) for result in results)


def slopes(
    labels: Tensor, logits: Tensor, *statistics: Tensor, softcap: float, scale: float
) -> Tensor:
    """The gradient that `log_probs_backward` writes, in plain torch that autograd can follow."""
    own, entropy, lse, a, b = (x[:, None] for x in statistics)
    z = capped(wide(logits), softcap, scale)
    is_label = labels[:, None] == torch.arange(z.shape[1], device=z.device)
    log_p = torch.where(is_label, own, z - lse)
    p = log_p.exp()
    dz = -a * torch.where(is_label, own.expm1(), p) - b * p * (log_p.clamp(min=FLOOR) + entropy)
    return (dz * scale * (1 - (z / softcap) ** 2 if softcap else 1)).to(logits.dtype)


@declare(
    "log_probs_backward(Tensor(a!) logits, Tensor labels, Tensor log_prob, Tensor entropy, "
    "Tensor lse, Tensor dlog_prob, Tensor dentropy, float softcap, float scale) -> ()",
    shapes=lambda *_: None,
    flops=8,
    arrange=_spaced_rows_first,
)
def log_probs_backward(logits: Tensor, labels: Tensor, *rest: Any) -> None:
    """Overwrites the logits with their gradient.

    They may be a slice of the classes. The labels then count from its start, and may lie outside.
    """
    *statistics, softcap, scale = rest
    logits.copy_(slopes(labels, logits, *statistics, softcap=softcap, scale=scale))


def by_formula(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
    return distribution.log_prob(labels), distribution.entropy()


def _run_both_ways(
    trial: Trial, values: Tensor, labels: Tensor, upstream: Tensor, softcap: float, scale: float
) -> tuple[tuple[Tensor, ...], Tensor]:
    """With spaced rows, and with backward in two slices."""
    classes, labels = values.shape[1], trial.place(labels)
    logits = trial.place(F.pad(values, (0, 3)))[:, :classes]
    results = log_probs(logits, labels, softcap, scale)
    given = (*results[:3], *map(trial.place, upstream), softcap, scale)
    for first, part in ((0, logits[:, : classes // 2]), (classes // 2, logits[:, classes // 2 :])):
        if part.shape[1]:
            log_probs_backward(part, labels - first, *given)
    return results, logits


@check(FLOATS, ["plain", "capped"])
def _check_log_probs(trial: Trial, dtype: torch.dtype, form: str) -> None:
    softcap, scale = (3.0, 0.7) if form == "capped" else (0.0, 1.0)
    for index, (rows, classes) in enumerate([(3, 1), (5, 7), *trial.FEW_SIZES, (3, 50257)]):
        trial.restart("offset" if index % 2 else "aligned")
        values = trial.random(dtype, rows, classes, std=3)
        labels = (torch.arange(rows) * 7919 - 1) % classes
        labels[1] = values[1].float().argmax()
        upstream = trial.random(torch.float32, 2, rows)
        exact = values.double().requires_grad_()
        z = softcap * (exact * scale / softcap).tanh() if softcap else exact
        expected = (*by_formula(z, labels), z.logsumexp(1), (z.argmax(1) == labels).double())
        (gradient,) = torch.autograd.grad(expected[:2], exact, tuple(upstream.double()))
        results, left = _run_both_ways(trial, values, labels, upstream, softcap, scale)
        for place, (actual, wanted) in enumerate(zip(results, expected)):
            trial.require_close(f"result {place}", actual, wanted)
        trial.require_close("the gradient", left, gradient)


@check()
def _check_log_probs_of_a_confident_row(trial: Trial) -> None:
    """The other classes have 1e-10 between them, which is lost in fp32 beside the label's 1."""
    values, labels = torch.full((1, 101), 30 - math.log(1e12)), torch.tensor([40])
    values[0, 40] = 30
    upstream = torch.tensor([[1e10], [0.0]])
    (log_prob, *_), left = _run_both_ways(trial, values, labels, upstream, 0.0, 1.0)
    trial.require_close("the log-probability", log_prob * 1e10, -torch.ones(1).double())
    trial.require_close("its gradient", left[0, 39:41], torch.tensor([-0.01, 1.0]).double())


@check(needs_inf=True)
def _check_log_probs_with_ties_and_banned_classes(trial: Trial) -> None:
    values, labels = torch.zeros(3, 5000), torch.tensor([2500, 4999, 2499])
    values[:, :2500] = -math.inf
    (log_prob, entropy, _, is_top1), left = _run_both_ways(
        trial, values, labels, torch.ones(2, 3), 0.0, 1.0
    )
    uniform = torch.full((3,), math.log(2500), dtype=torch.float64)
    trial.require_close("the log-probability", log_prob[:2], -uniform[:2])
    trial.require_close("the entropy", entropy, uniform)
    trial.require(is_top1.tolist() == [1, 0, 0], f"is_top1 is {is_top1.tolist()}")
    trial.require(bool(left.isfinite().all()), "a gradient is not finite")


@check([math.inf, math.nan], needs_inf=True)
def _check_log_probs_pass_an_overflow_on(trial: Trial, value: float) -> None:
    def gradient(logits: Tensor) -> Tensor:
        labels, upstream = torch.tensor([0, 0]), torch.ones(2, 2)
        return _run_both_ways(trial, logits.cpu(), labels, upstream, 0.0, 1.0)[1]

    trial.require_overflow_to_show(gradient, value)
