"""`xentropy_cuda` and `fast_layer_norm`: two passes each, for callers with their own autograd."""

from __future__ import annotations

import torch
from torch import Tensor

from ...layers import _cross_entropy
from .. import _norm_extension

_NO_PADDING = -(2**62)


@torch.no_grad()
def xentropy_forward(
    logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool
) -> list[Tensor]:
    """The losses and each row's logsumexp, both fp32. A negative label gets a loss of zero."""
    labels = _padded(labels)
    _cross_entropy.check_cross_entropy(logits, labels, smoothing)
    return list(_cross_entropy.cross_entropy(logits, labels, smoothing, _NO_PADDING))


@torch.no_grad()
def xentropy_backward(
    dloss: Tensor, logits: Tensor, lse: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    labels = _padded(labels)
    _cross_entropy.check_cross_entropy(logits, labels, smoothing)
    if not dloss.shape == lse.shape == labels.shape:
        raise RuntimeError(
            f"the gradient {tuple(dloss.shape)} and the logsumexp {tuple(lse.shape)} must have one "
            f"element for each of the {len(labels)} rows. Pass what forward returned."
        )
    wide = torch.promote_types(logits.dtype, torch.float32)
    return _cross_entropy.cross_entropy_backward(
        dloss.to(wide), logits, lse.to(wide), labels, smoothing, _NO_PADDING
    )


def _padded(labels: Tensor) -> Tensor:
    """Callers pass their padding, such as -100, as it is, and mask those rows afterwards."""
    return labels.masked_fill(labels < 0, _NO_PADDING) if labels.dtype is torch.int64 else labels


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> list[Tensor]:
    """The result, and each row's mean and 1 / std."""
    return _norm_extension.forward_affine_mixed_dtypes(x, gamma.shape, gamma, beta, eps)


def ln_bwd(
    dy: Tensor,
    saved: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    memory_efficient: bool = False,
) -> list[Tensor]:
    """The three gradients, and two empty tensors where apex returns its scratch space."""
    if memory_efficient and beta is None:
        raise ValueError("with memory_efficient, ln_bwd needs beta to recover the input")
    beta = torch.zeros_like(gamma) if beta is None else beta
    smallest_gamma = 1e-30  # `memory_efficient` divides by gamma, which must only be kept from 0.
    grads = _norm_extension.backward_affine(
        dy, mean, rstd, saved, gamma.shape, gamma, beta, smallest_gamma, memory_efficient
    )
    return [*grads, rstd.new_empty(0), rstd.new_empty(0)]
