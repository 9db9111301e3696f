"""Cross entropy: for the head our Triton kernel or the vendor's op, and otherwise plain ops.

No indexing on an NPU checks its indices. So a label out of range is clamped, and its row's loss and
gradient are made NaN.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apex_adapt.layers._indices import IndexChecks

from .. import _chip, _triton
from .._layers import NpuLayers, require_elements

_MOST_ROWS = 199_999  # of `npu_cross_entropy_loss_backward`


@NpuLayers.implements("cross_entropy")
def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float, padding_idx: int
) -> tuple[Tensor, Tensor]:
    """`npu_cross_entropy_loss` returns no log-sum-exp, and its backward needs all of log_p."""
    require_elements(logits)
    padding = labels == padding_idx
    columns, checks = _columns(labels, padding, logits.shape[1])
    log_p = logits.log_softmax(1, torch.float32)
    loss = -log_p.gather(1, columns)[:, 0]
    lse = logits.amax(1) - log_p.amax(1)
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * log_p.mean(1)
    return checks.spoil(loss.masked_fill(padding, 0)), checks.spoil(lse.masked_fill(padding, 0))


@NpuLayers.implements("cross_entropy_backward")
def cross_entropy_backward(
    dloss: Tensor,
    logits: Tensor,
    lse: Tensor,
    labels: Tensor,
    smoothing: float,
    padding_idx: int,
) -> Tensor:
    require_elements(logits)
    padding = labels == padding_idx
    columns, checks = _columns(labels, padding, logits.shape[1])
    dx = logits.softmax(1, torch.float32)
    if smoothing:
        dx -= smoothing / logits.shape[1]
    dx.scatter_add_(1, columns, dx.new_full(columns.shape, smoothing - 1))
    dx *= checks.spoil(dloss)[:, None]
    return dx.to(logits.dtype).masked_fill_(padding[:, None], 0)


@NpuLayers.implements("logit_loss")
def logit_loss(
    logits: Tensor,
    labels: Tensor,
    dloss: Tensor | None,
    smoothing: float,
    padding_idx: int,
    softcap: float,
    z_loss: float,
    scale: float,
) -> Tensor:
    require_elements(logits)
    triton = _triton.active() if _chip.has_base_format(logits) else None
    formula = smoothing, padding_idx, softcap, z_loss, scale
    if triton and (loss := triton.logit_loss(logits, labels, dloss, *formula)) is not None:
        return loss
    padding = labels == padding_idx
    columns, checks = _columns(labels, padding, logits.shape[1])
    dloss = None if dloss is None else checks.spoil(dloss)
    is_plain = not (smoothing or softcap or z_loss) and scale == 1
    if is_plain and len(logits) <= _MOST_ROWS and not _chip.is_first_generation():
        loss, gradient = _plain_loss(logits, columns[:, 0], dloss)
    else:
        loss, gradient = _any_loss(logits, columns, dloss, smoothing, softcap, z_loss, scale)
    if gradient is not None:
        logits.copy_(gradient).masked_fill_(padding[:, None], 0)
    return checks.spoil(loss.masked_fill(padding, 0))


def _plain_loss(
    logits: Tensor, labels: Tensor, dloss: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """In fp32: the op rounds log_p to its input's dtype, which in bf16 would put p off by 3%."""
    loss, log_p, *_ = torch.ops.npu.npu_cross_entropy_loss(logits.float(), labels, None, "none")
    if dloss is None:
        return loss, None
    backward = torch.ops.npu.npu_cross_entropy_loss_backward
    return loss, backward(dloss, log_p, labels, None, None, None, "none")


def _any_loss(
    logits: Tensor,
    columns: Tensor,
    dloss: Tensor | None,
    smoothing: float,
    softcap: float,
    z_loss: float,
    scale: float,
) -> tuple[Tensor, Tensor | None]:
    """With one fp32 copy of the chunk, or two under a soft cap, worked on in place."""
    x = logits.to(logits.device, torch.float32, copy=True)
    if softcap:
        tanh = x.mul_(scale / softcap).tanh_()
        x = tanh * softcap
    elif scale != 1:
        x *= scale
    peak = x.amax(1, keepdim=True)
    x -= peak
    loss = -x.gather(1, columns)
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * x.mean(1, keepdim=True)
    sum_exp = x.exp_().sum(1, keepdim=True)
    log_sum = sum_exp.log()
    lse = peak + log_sum
    loss = (loss + log_sum + z_loss * lse * lse)[:, 0]
    if dloss is None:
        return loss, None
    x *= (1 + 2 * z_loss * lse) / sum_exp
    if smoothing:
        x -= smoothing / logits.shape[1]
    x.scatter_add_(1, columns, x.new_full(columns.shape, smoothing - 1))
    if softcap:
        x *= tanh.mul_(tanh).neg_().add_(1)
    return loss, x.mul_(dloss[:, None] * scale)


def _columns(labels: Tensor, padding: Tensor, classes: int) -> tuple[Tensor, IndexChecks]:
    checks = IndexChecks()
    columns = checks.indices(labels.masked_fill(padding, 0), classes, "label", "classes")
    return columns[:, None], checks
