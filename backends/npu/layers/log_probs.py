"""Log-probabilities and entropy, with two fp32 copies of a tile that are worked on in place."""

from __future__ import annotations

import torch
from torch import Tensor

from apex_adapt.layers._indices import IndexChecks
from apex_adapt.layers._log_probs import FLOOR

from .._layers import NpuLayers, require_elements


@NpuLayers.implements("log_probs")
def log_probs(logits: Tensor, labels: Tensor, softcap: float, scale: float) -> tuple[Tensor, ...]:
    require_elements(logits)
    z, checks = _capped(logits, softcap, scale), IndexChecks()
    columns = checks.indices(labels, z.shape[1], "label", "classes")[:, None]
    peak, first = z.max(1, keepdim=True)
    own = z.sub_(peak).gather(1, columns)
    others = z.exp().scatter_(1, columns, 0)
    mass = others.sum(1, keepdim=True)
    moment = others.mul_(z.clamp_(min=FLOOR)).sum(1, keepdim=True)
    log_total = (mass + own.expm1()).log1p()
    entropy = log_total - (moment + own.exp() * own.clamp(min=FLOOR)) / (mass + own.exp())
    results = own - log_total, entropy, peak + log_total, (first == columns).float()
    return tuple(checks.spoil(result[:, 0]) for result in results)


@NpuLayers.implements("log_probs_backward")
def log_probs_backward(
    logits: Tensor,
    labels: Tensor,
    log_prob: Tensor,
    entropy: Tensor,
    lse: Tensor,
    dlog_prob: Tensor,
    dentropy: Tensor,
    softcap: float,
    scale: float,
) -> None:
    require_elements(logits)
    own, spread = log_prob[:, None], entropy[:, None]
    a, b = dlog_prob[:, None] * -scale, dentropy[:, None] * -scale
    z = _capped(logits, softcap, scale)
    through_cap = (z / softcap).square_().neg_().add_(1) if softcap else None
    p = z.sub_(lse[:, None]).exp()
    dz = z.clamp_(min=FLOOR).mul_(b).add_(a + b * spread).mul_(p)

    # A label outside the slice is clamped into it, where it leaves what it finds.
    columns = labels.clamp(0, z.shape[1] - 1)[:, None]
    of_label = a * own.expm1() + b * own.exp() * (own.clamp(min=FLOOR) + spread)
    dz.scatter_(1, columns, of_label.where(columns == labels[:, None], dz.gather(1, columns)))
    logits.copy_(dz if through_cap is None else dz.mul_(through_cap))


def _capped(logits: Tensor, softcap: float, scale: float) -> Tensor:
    z = logits.to(logits.device, torch.float32, copy=True)
    if softcap:
        return z.mul_(scale / softcap).tanh_().mul_(softcap)
    return z if scale == 1 else z.mul_(scale)
