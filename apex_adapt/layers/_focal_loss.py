"""The sigmoid focal loss of one-stage detectors, with no one-hot targets and nothing saved."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ._arguments import check_floats, check_probability
from ._indices import IndexChecks, check_integers
from ._op import FLOATS, check, declare, empty_like, empty_statistic, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

_IGNORED = -2


def focal_loss(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positive_sum: Tensor | float,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The sum of every logit's focal loss, divided by `num_positive_sum`. It is 0-d and fp32.

    Args:
        cls_output: Logits [..., width]. The columns from `num_real_classes` on are padding.
        cls_targets_at_level: Labels [...]: a class, -1 for background, or -2 to ignore the row.
        alpha: The weight of a row's own class. The others have 1 - alpha.
        gamma: A term is scaled by the probability of being wrong, to this power.
        label_smoothing: Moves each binary target towards 0.5, by half of this.
    """
    logits, labels, count = cls_output, cls_targets_at_level, num_positive_sum
    check_floats("cls_output", logits)
    if logits.dim() == 0 or not 1 <= num_real_classes <= logits.shape[-1]:
        raise ValueError(
            f"num_real_classes is {num_real_classes}, but must be from 1 to the last size of "
            f"cls_output, whose shape is {tuple(logits.shape)}"
        )
    check_integers("cls_targets_at_level", labels, tuple(logits.shape[:-1]), logits)
    check_probability("alpha", alpha)
    check_probability("label_smoothing", label_smoothing)
    if not gamma >= 0:
        raise ValueError(f"gamma must not be negative, but is {gamma}")
    if isinstance(count, Tensor):
        if count.numel() != 1:
            raise ValueError(f"num_positive_sum must be one number, not {tuple(count.shape)}")
        count = count.detach().reshape(())
    valid = (labels >= _IGNORED) & (labels < num_real_classes)
    checks = IndexChecks()
    checks.values("cls_targets_at_level", labels, valid, "a real class, -1 or -2")

    rows = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1).long()
    losses = focal_loss_rows(*rows, num_real_classes, alpha, gamma, label_smoothing)
    return checks.spoil(losses.sum() / count).to(losses.dtype)


def _as_errors(
    logits: Tensor, labels: Tensor, classes: int, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The logit of being wrong, its sign in `logits`, and each term's weight."""
    columns, labels = torch.arange(logits.shape[1], device=logits.device), labels[:, None]
    counted = (columns < classes) & (labels != _IGNORED)
    x = wide(logits).where(counted, 0)
    sign = 1 - 2 * (columns == labels).to(x.dtype)
    return x * sign, sign, (0.5 + (0.5 - alpha) * sign) * counted


@declare(
    "focal_loss(Tensor logits, Tensor labels, int classes, float alpha, float gamma, "
    "float smoothing) -> Tensor loss",
    shapes=lambda logits, *_: empty_statistic(logits),
    flops=30,
)
def focal_loss_rows(
    logits: Tensor, labels: Tensor, classes: int, alpha: float, gamma: float, smoothing: float
) -> Tensor:
    """The sum of each row's terms. The int64 labels are not checked."""
    z, _, weight = _as_errors(logits, labels, classes, alpha)
    entropy = -F.logsigmoid(-z) - smoothing / 2 * z
    return (weight * (gamma * F.logsigmoid(z)).exp() * entropy).sum(1)


@declare(
    "focal_loss_backward(Tensor dloss, Tensor logits, Tensor labels, int classes, float alpha, "
    "float gamma, float smoothing) -> Tensor dx",
    shapes=lambda dloss, logits, *_: empty_like(logits),
    flops=40,
)
def focal_loss_backward(
    dloss: Tensor,
    logits: Tensor,
    labels: Tensor,
    classes: int,
    alpha: float,
    gamma: float,
    smoothing: float,
) -> Tensor:
    """Exactly 0 in the padding and in an ignored row."""
    z, sign, weight = _as_errors(logits, labels, classes, alpha)
    entropy = -F.logsigmoid(-z) - smoothing / 2 * z
    slope = gamma * (-z).sigmoid() * entropy + (z.sigmoid() - smoothing / 2)
    dx = weight * sign * (gamma * F.logsigmoid(z)).exp() * slope * dloss[:, None]
    return dx.to(logits.dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, dloss: Tensor) -> Any:
    return (focal_loss_backward(dloss, *ctx.saved_tensors, *ctx.options),)


focal_loss_rows.differentiate(_save, _backward)


def _oracle(
    logits: Tensor, labels: Tensor, count: float, classes: int, alpha: float, gamma: float, s: float
) -> Tensor:
    """The paper's formula, on one-hot targets."""
    x, labels = logits[labels != _IGNORED][:, :classes], labels[labels != _IGNORED]
    hot = F.one_hot(labels + 1, classes + 1)[:, 1:].to(x.dtype)
    entropy = F.binary_cross_entropy_with_logits(x, hot * (1 - s) + s / 2, reduction="none")
    wrong = hot * (-x).sigmoid() + (1 - hot) * x.sigmoid()
    return ((hot * alpha + (1 - hot) * (1 - alpha)) * wrong**gamma * entropy).sum() / count


@check(FLOATS, [(2.0, 0.0), (1.5, 0.2), (0.0, 0.1)])
def _check_focal_loss(trial: Trial, dtype: torch.dtype, options: tuple[float, float]) -> None:
    for index, (rows, width) in enumerate([(0, 8), (9, 1), (5, 7), (131, 24), (70, 91), (4, 4099)]):
        trial.restart("offset" if index % 3 == 0 else "aligned")
        classes = max(1, width - index % 3 * 2)
        labels = (torch.arange(rows) * 7919 - 1) % classes  # the first is the last class
        labels[1::4], labels[2::4] = -1, _IGNORED
        logits, constants = trial.random(dtype, rows, width, std=4), [labels, 3.0, classes, 0.3]
        loss = trial.compare(focal_loss, _oracle, [logits], [*constants, *options])
        trial.require(loss.dtype is torch.float32, f"the loss is {loss.dtype}")


@check([-100.0, -12.0, 12.0, 100.0], needs_inf=True)
def _check_focal_loss_of_extreme_logits(trial: Trial, logit: float) -> None:
    """Alone, so that a tiny loss is exact too. Padding and ignored rows are not read."""
    for label in (-1, 0):
        logits = torch.tensor([[logit, math.nan], [math.inf, 0]])
        labels = torch.tensor([label, _IGNORED])
        trial.compare(focal_loss, _oracle, [logits], [labels, 1.0, 1, 0.25, 0.5, 0.0])


@check([math.inf, math.nan], needs_inf=True)
def _check_focal_loss_passes_an_overflow_on(trial: Trial, value: float) -> None:
    labels = trial.place(torch.tensor([0, 0]))

    def gradient(x: Tensor) -> Tensor:
        loss = focal_loss(x.requires_grad_(), labels, 1.0, x.shape[1], 0.25, 2.0)
        return torch.autograd.grad(loss, x)[0]

    trial.require_overflow_to_show(gradient, value)
