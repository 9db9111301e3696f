"""Cross entropy, in as few plain ops as will do."""

from __future__ import annotations

import torch
from torch import Tensor

from apex_adapt.layers._op import checked_indices

from .._layers import NpuLayers, require_elements


@NpuLayers.implements("cross_entropy")
def cross_entropy(
    logits: Tensor, labels: Tensor, smoothing: float, padding_idx: int
) -> tuple[Tensor, Tensor]:
    """`npu_cross_entropy_loss` cannot smooth, rounds the loss, and keeps all of log_p."""
    require_elements(logits)
    padding = labels == padding_idx
    columns = _columns(labels, padding, logits.shape[1])
    log_p = logits.log_softmax(1, torch.float32)
    loss = -log_p.gather(1, columns)[:, 0]
    lse = logits.amax(1) - log_p.amax(1)
    if smoothing:
        loss = (1 - smoothing) * loss - smoothing * log_p.mean(1)
    return loss.masked_fill(padding, 0), lse.masked_fill(padding, 0)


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
    padding = (labels == padding_idx)[:, None]
    dx = logits.softmax(1, torch.float32)
    if smoothing:
        dx -= smoothing / logits.shape[1]
    columns = labels[:, None].masked_fill(padding, 0)
    dx.scatter_add_(1, columns, dx.new_full(columns.shape, smoothing - 1))
    return dx.mul_(dloss[:, None]).to(logits.dtype).masked_fill_(padding, 0)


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
    """With one fp32 copy of the chunk, or two under a soft cap, worked on in place."""
    require_elements(logits)
    classes, padding = logits.shape[1], labels == padding_idx
    columns = _columns(labels, padding, classes)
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
    if dloss is not None:
        x *= (1 + 2 * z_loss * lse) / sum_exp
        if smoothing:
            x -= smoothing / classes
        x.scatter_add_(1, columns, x.new_full(columns.shape, smoothing - 1))
        if softcap:
            x *= tanh.mul_(tanh).neg_().add_(1)
        logits.copy_(x.mul_(dloss[:, None] * scale)).masked_fill_(padding[:, None], 0)
    return (loss + log_sum + z_loss * lse * lse)[:, 0].masked_fill(padding, 0)


def _columns(labels: Tensor, padding: Tensor, classes: int) -> Tensor:
    """For `gather`, which asserts on a label past the end but would accept a negative one."""
    return checked_indices(labels.masked_fill(padding, 0), classes, "label", "classes")[:, None]
