"""Cross entropy that keeps one number per row for backward, and no copy of the logits."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ._arguments import check_device, check_floats, check_probability, check_rank, dtype_or_type
from ._op import Op, empty_like, empty_statistic


def softmax_cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float = 0.0, padding_idx: int = -100
) -> Tensor:
    """`F.cross_entropy` of logits [rows, classes], unreduced, and in fp32 for 16-bit logits too.

    A row whose label is `padding_idx` has no loss and no gradient.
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
    return dx, None, None, None


cross_entropy = Op(
    "cross_entropy(Tensor logits, Tensor labels, float smoothing, int padding_idx) "
    "-> (Tensor, Tensor)",
    lambda logits, *_: (empty_statistic(logits), empty_statistic(logits)),
)
cross_entropy_backward = Op(
    "cross_entropy_backward(Tensor dloss, Tensor logits, Tensor lse, Tensor labels, "
    "float smoothing, int padding_idx) -> Tensor",
    lambda dloss, logits, *_: empty_like(logits),
)
cross_entropy.differentiate(_save, _backward)
