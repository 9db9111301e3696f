"""The kernel between a head's matmuls: a chunk's logits become their losses and their gradient."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ._cross_entropy import cross_entropy
from ._op import FLOATS, check, contiguous, declare, empty_statistic, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

FORMULA = "float smoothing, int padding_idx, float softcap, float z_loss, float scale"


class Formula(NamedTuple):
    smoothing: float
    padding_idx: int
    softcap: float  # 0 for none
    z_loss: float
    scale: float


def capped(logits: Tensor, softcap: float, scale: float) -> Tensor:
    logits = logits if scale == 1 else logits * scale
    return softcap * (logits / softcap).tanh() if softcap else logits


def losses(logits: Tensor, labels: Tensor, formula: Formula) -> Tensor:
    logits = capped(wide(logits), formula.softcap, formula.scale)
    loss, lse = cross_entropy.reference(logits, labels, formula.smoothing, formula.padding_idx)
    return loss + formula.z_loss * lse * lse if formula.z_loss else loss


def logit_gradient(logits: Tensor, labels: Tensor, dloss: Tensor, formula: Formula) -> Tensor:
    """In the logits' dtype, and exactly 0 in an ignored row."""
    z, classes = capped(wide(logits), formula.softcap, formula.scale), logits.shape[1]
    lse = z.logsumexp(1, keepdim=True)
    is_label = labels[:, None] == torch.arange(classes, device=labels.device)
    slope = (1 + 2 * formula.z_loss * lse) * z.softmax(1) - formula.smoothing / classes
    slope = torch.where(is_label, slope - (1 - formula.smoothing), slope)
    if formula.softcap:
        slope = slope * (1 - (z / formula.softcap) ** 2)
    gradient = slope * (dloss[:, None] * formula.scale)
    return gradient.masked_fill((labels == formula.padding_idx)[:, None], 0).to(logits.dtype)


@declare(
    f"logit_loss(Tensor(a!) logits, Tensor labels, Tensor? dloss, {FORMULA}) -> Tensor loss",
    shapes=lambda logits, *_: empty_statistic(logits),
    flops=8,
    arrange=lambda logits, *rest: (logits, *map(contiguous, rest[:2]), *rest[2:]),
)
def logit_loss(logits: Tensor, labels: Tensor, dloss: Tensor | None, *formula: Any) -> Tensor:
    """Returns each row's loss. Given `dloss`, it overwrites the logits with their gradient.

    Their rows are contiguous, and may be spaced as the backend's `row_alignment` asks. A label out
    of range fails as `IndexChecks` says.
    """
    loss = losses(logits, labels, Formula(*formula))
    if dloss is not None:
        logits.copy_(logit_gradient(logits, labels, dloss, Formula(*formula)))
    return loss


EVERY_OPTION = {"label_smoothing": 0.2, "softcap": 3.0, "z_loss": 0.05, "logit_scale": 0.7}


def losses_by_formula(logits: Tensor, labels: Tensor, options: dict[str, float]) -> Tensor:
    """With 2 as the ignored label."""
    logits = logits * options.get("logit_scale", 1)
    if "softcap" in options:
        logits = options["softcap"] * (logits / options["softcap"]).tanh()
    smoothing = options.get("label_smoothing", 0.0)
    loss = F.cross_entropy(
        logits, labels, reduction="none", ignore_index=2, label_smoothing=smoothing
    )
    return loss + options.get("z_loss", 0) * logits.logsumexp(1).square() * (labels != 2)


@check(FLOATS, ["plain", "every_option"])
def _check_logit_loss(trial: Trial, dtype: torch.dtype, form: str) -> None:
    """The kernel alone, where no matmul's rounding can hide an error."""
    options = EVERY_OPTION if form == "every_option" else {}
    formula = Formula(0.2, 2, 3.0, 0.05, 0.7) if options else Formula(0.0, 2, 0.0, 0.0, 1.0)
    for index, (rows, classes) in enumerate([(0, 8), (3, 1), (5, 7), *trial.FEW_SIZES, (3, 50257)]):
        trial.restart("offset" if index % 2 else "aligned")
        labels = (torch.arange(rows) * 7919 - 1) % classes
        labels[2::3] = 2
        values, dloss = trial.random(dtype, rows, classes, std=3), trial.random(torch.float32, rows)
        exact = values.double().requires_grad_()
        expected = losses_by_formula(exact, labels, options)
        (gradient,) = torch.autograd.grad(expected, exact, dloss.double())
        spaced = F.pad(values, (0, 3 * (index % 3)))
        logits, labels = trial.place(spaced)[:, :classes], trial.place(labels)
        for given, left in ((None, exact), (trial.place(dloss), gradient)):
            trial.require_close("the loss", logit_loss(logits, labels, given, *formula), expected)
            trial.require_close("what is left of the logits", logits, left)


@check([30.0, 1e4, 1e9])
def _check_logit_loss_under_a_large_cap(trial: Trial, softcap: float) -> None:
    """The cap multiplies the error of tanh, which must therefore be relative."""
    values, labels = trial.random(torch.float32, 5, 100, std=8), torch.arange(5)
    formula = Formula(0.0, 2, softcap, 0.0, 1.0)
    loss = logit_loss(trial.place(values), trial.place(labels), None, *formula)
    expected = losses_by_formula(values.double(), labels, {"softcap": softcap})
    trial.require_close("the loss", loss, expected)


@check()
def _check_logit_loss_of_a_confident_row(trial: Trial) -> None:
    """The label's gradient is -1e-6, which the rounding of a log-sum-exp near 64 would erase."""
    logits = trial.place(torch.tensor([[64.0, 64 + math.log(1e-6)]]))
    labels, dloss = trial.place(torch.tensor([0])), trial.place(torch.tensor([1e6]))
    logit_loss(logits, labels, dloss, *Formula(0.0, -100, 0.0, 0.0, 1.0))
    trial.require_close("the gradient", logits, torch.tensor([[-1.0, 1.0]]).double(), 0.15)


@check([math.inf, math.nan], needs_inf=True)
def _check_logit_loss_passes_an_overflow_on(trial: Trial, value: float) -> None:
    labels, dloss = trial.place(torch.tensor([0, 0])), trial.place(torch.ones(2))

    def gradient(logits: Tensor) -> Tensor:
        logit_loss(logits, labels, dloss, *Formula(0.0, -100, 0.0, 0.0, 1.0))
        return logits

    trial.require_overflow_to_show(gradient, value)
