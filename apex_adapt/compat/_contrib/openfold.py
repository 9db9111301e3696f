"""`openfold_triton`'s attention and LayerNorm. Nothing here needs Triton, or tuning."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ...layers._arguments import check_floats
from ...layers._norm import normalize
from ...layers._sdpa import attend

_enabled = False

# What callers' set-up code copies tuned configurations between, by the degree of parallelism.
_tuneable_triton_kernels: dict[str, Any] = {}
_auto_tuned_config: dict[int, dict[str, Any]] = {degree: {} for degree in (0, 1, 2, 4, 8)}


def enable() -> None:
    """Sets a flag that only callers read."""
    global _enabled
    _enabled = True


def disable() -> None:
    global _enabled
    _enabled = False


def is_enabled() -> bool:
    return _enabled


def sync_triton_auto_tune_cache_across_gpus(strict: bool = True, verbose: bool = False) -> None:
    """There is no tuning to share."""


class LayerNormSmallShapeOptImpl:
    @staticmethod
    def apply(
        inputs: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor,
        bias: Tensor,
        eps: float = 1e-5,
    ) -> Tensor:
        return normalize(inputs, weight, bias, normalized_shape, eps, True, False, inputs.dtype)


def CanSchTriMHA(
    in_shape: Sequence[int], has_bias: bool = True, inf: float = 1e9, training: bool = True
) -> bool:
    """Whether `AttnTri` can take queries of this shape. Here it takes any size."""
    return len(in_shape) >= 3


def AttnTri(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    inf: float = 1e9,
    is_training: bool = True,
) -> Tensor:
    """softmax(q k^T / sqrt(d) + (mask - 1) * inf + bias) v, for q, k and v [..., heads, n, d].

    `mask`, in which 1 keeps a key, and `bias` broadcast to the scores. There is no dropout.
    """
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_floats(name, x, q)
        if x.dim() < 3 or x.shape[:-2] != q.shape[:-2]:
            raise ValueError(
                f"{name} must be [..., heads, n, d], with the leading sizes of q {tuple(q.shape)}, "
                f"but has shape {tuple(x.shape)}"
            )
    added = None if bias is None else bias.to(q.dtype)
    if mask is not None:
        # A softmax ignores what is added to a whole row. Taking that out leaves a fully hidden row
        # with its scores, which -inf would turn into NaN and -1e9 would round away.
        mask = mask.to(torch.promote_types(q.dtype, torch.float32))
        hidden = ((mask - mask.amax(-1, keepdim=True)) * inf).to(q.dtype)
        added = hidden if added is None else hidden + added

    def batched(x: Tensor) -> Tensor:
        """torch's fused kernels take exactly one dimension before the heads."""
        x = x[(None,) * (q.dim() - x.dim())]
        return x.expand(*q.shape[:-3], *x.shape[-3:]).reshape(q.shape[:-3].numel(), *x.shape[-3:])

    added = None if added is None else batched(added)
    result = attend(batched(q), batched(k), batched(v), added)
    return result.reshape(*q.shape[:-1], v.shape[-1])


def AttnBiasJIT(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, bias: Tensor, inf: float
) -> Tensor:
    return AttnTri(query, key, value, mask, bias, inf)


def AttnNoBiasJIT(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, inf: float) -> Tensor:
    return AttnTri(query, key, value, mask, None, inf)
