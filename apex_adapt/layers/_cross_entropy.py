"""Cross entropy that keeps one number per row for backward, and no copy of the logits."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ._arguments import check_device, check_floats, check_probability, check_rank, dtype_or_type
from ._indices import IndexChecks
from ._op import FLOATS, check, declare, empty_like, empty_statistic, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial


def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float = 0.0, padding_idx: int = -100
) -> Tensor:
    """`F.cross_entropy` of logits [rows, classes], unreduced, and in fp32 for 16-bit logits too.

    A row whose entry in `labels` is `padding_idx` has no loss and no gradient. `smoothing` is the
    share of the target that is spread evenly over the classes.
    """
    check_cross_entropy(logits, labels, smoothing)
    return cross_entropy(logits, labels, smoothing, padding_idx)[0]


def check_cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> None:
    check_floats("logits", logits)
    check_rank("logits", logits, "rows", "classes")
    if dtype_or_type(labels) is not torch.int64:
        raise TypeError(f"labels must be int64 indices in a tensor, not {dtype_or_type(labels)}")
    check_device("labels", labels, logits)
    if labels.shape != logits.shape[:1] or logits.shape[1] == 0:
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} and labels of shape {tuple(labels.shape)} do "
            "not fit: there must be one label per row, and at least one class"
        )
    check_probability("smoothing", smoothing)


class SoftmaxCrossEntropyLoss:
    """`softmax_cross_entropy` as apex calls it."""

    @staticmethod
    def apply(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        """By default class 0 is the padding. The loss is fp32, as `half_to_float` asks, always."""
        return softmax_cross_entropy(logits, labels, smoothing, padding_idx)


@declare(
    "cross_entropy(Tensor logits, Tensor labels, float smoothing, int padding_idx) "
    "-> (Tensor loss, Tensor lse)",
    shapes=lambda logits, *_: (empty_statistic(logits), empty_statistic(logits)),
    flops=4,
)
def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float, padding_idx: int
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and its log-sum-exp. Both are 0 where the label is the padding.

    Any other int64 label out of range fails as `IndexChecks` says.
    """
    x, padding, checks = wide(logits), labels == padding_idx, IndexChecks()
    labels = checks.indices(labels.masked_fill(padding, 0), x.shape[1], "label", "classes")
    log_p = x.log_softmax(1)
    loss = -log_p.gather(1, labels[:, None])[:, 0]
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * log_p.mean(1)
    loss, lse = (checks.spoil(y.masked_fill(padding, 0)) for y in (loss, x.logsumexp(1)))
    return loss, lse


@declare(
    "cross_entropy_backward(Tensor dloss, Tensor logits, Tensor lse, Tensor labels, "
    "float smoothing, int padding_idx) -> Tensor dx",
    shapes=lambda dloss, logits, *_: empty_like(logits),
    flops=4,
)
def cross_entropy_backward(
    dloss: Tensor,
    logits: Tensor,
    lse: Tensor,
    labels: Tensor,
    smoothing: float,
    padding_idx: int,
) -> Tensor:
    """dloss * (exp(logits - lse) - the smoothed target), and exactly 0 in a padding row."""
    classes, padding = logits.shape[1], (labels == padding_idx)[:, None]
    p = (wide(logits).masked_fill(padding, 0) - lse[:, None]).exp() - smoothing / classes
    is_label = labels[:, None] == torch.arange(classes, device=labels.device)
    dx = torch.where(is_label, p - (1 - smoothing), p) * dloss[:, None]
    return dx.masked_fill(padding, 0).to(logits.dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(inputs[0], output[1], inputs[1])
    ctx.options = inputs[2:]


def _backward(ctx: Any, dloss: Tensor | None, dlse: Tensor | None) -> Any:
    logits, lse, labels = ctx.saved_tensors
    dloss = torch.zeros_like(lse) if dloss is None else dloss
    dx = cross_entropy_backward(dloss, logits, lse, labels, *ctx.options)
    if dlse is not None:  # only in a double backward
        dlse = dlse.masked_fill(labels == ctx.options[1], 0)
        dx = dx + (dlse[:, None] * logits.softmax(1, lse.dtype)).to(dx.dtype)
    return (dx,)


cross_entropy.differentiate(_save, _backward)


def _oracle(logits: Tensor, labels: Tensor, smoothing: float, padding: int) -> Tensor:
    return F.cross_entropy(
        logits, labels, reduction="none", label_smoothing=smoothing, ignore_index=padding
    )


@check(FLOATS, [0.0, 0.2])
def _check_cross_entropy(trial: Trial, dtype: torch.dtype, smoothing: float) -> None:
    for index, (rows, classes) in enumerate([*trial.SIZES, (3, 50257)]):
        trial.restart("offset" if index % 3 == 0 else "aligned")
        padding = (-100, 2)[index % 2]
        labels = (torch.arange(rows) * 7919 - 1) % classes  # the first is the last class
        labels[2::3] = padding
        logits, constants = trial.random(dtype, rows, classes, std=3), (labels, smoothing, padding)
        loss = trial.compare(softmax_cross_entropy, _oracle, [logits], constants)
        trial.require(loss.dtype is torch.float32, f"the loss is {loss.dtype}")


@check(needs_inf=True)
def _check_cross_entropy_of_extreme_logits(trial: Trial) -> None:
    """Far from zero, rising all along the row, and with classes that -inf rules out."""
    for classes in (40, 9001):
        trial.restart()
        logits, labels = trial.random(torch.float32, 4, classes), torch.tensor([0, 1, 2, 39])
        logits[0] += 200
        logits[1] -= 200
        logits[2] += torch.linspace(-150, 50, classes)
        logits[3, :39] = logits[3, 40 : classes // 2] = -math.inf
        trial.compare(softmax_cross_entropy, _oracle, [logits], [labels, 0.0, -1])


@check([math.inf, math.nan], needs_inf=True)
def _check_cross_entropy_passes_an_overflow_on(trial: Trial, value: float) -> None:
    labels = trial.place(torch.tensor([0, 0]))
    trial.require_overflow_to_show(lambda x: softmax_cross_entropy(x, labels), value)
