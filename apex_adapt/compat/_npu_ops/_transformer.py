"""The ops of language models, on our fused layers."""

from __future__ import annotations

import torch
from torch import Tensor

from ... import layers
from ...layers._norm import normalize

__all__ = [
    "npu_add_layer_norm",
    "npu_add_rms_norm",
    "npu_geglu",
    "npu_gemma_rms_norm",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scaled_masked_softmax",
    "npu_swiglu",
]


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, None]:
    return normalize(input, gamma, None, gamma.shape, epsilon, False, False, input.dtype), None


def npu_gemma_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, None]:
    """The weight is 1 + `gamma`."""
    y = normalize(input, gamma, None, gamma.shape, epsilon, False, False, input.dtype, offset=1.0)
    return y, None


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, None, Tensor]:
    """The norm of x1 + x2 comes first, and that sum last."""
    first, second, weight = (x.flatten(-gamma.dim()) for x in (x1, x2, gamma))
    y, total = layers.fused_add_rms_norm(first, second, weight, epsilon)
    return y.view(x1.shape).to(total.dtype), None, total.view(x1.shape)


def npu_add_layer_norm(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float = 1e-5,
    additional_output: bool = False,
) -> tuple[Tensor, None, None, Tensor]:
    """As `npu_add_rms_norm`. The sum costs nothing here, so it comes with or without the flag."""
    y, total = layers.fused_add_layer_norm(x1, x2, gamma, beta, epsilon)
    return y.to(total.dtype), None, None, total


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """silu(first half) * second half."""
    return layers.swiglu(input.movedim(dim, -1)).movedim(-1, dim).contiguous()


def npu_geglu(
    input: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, None]:
    """Unlike `npu_swiglu`, it activates the second half by default. `approximate` 1 is tanh."""
    if approximate not in (0, 1):
        raise ValueError(
            f"approximate must be 0 for the exact GELU or 1 for tanh; got {approximate}"
        )
    left, right = input.chunk(2, dim)
    gate, up = (left, right) if activate_left else (right, left)
    return layers.geglu(gate, up, approximate="tanh" if approximate else "none"), None


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """input * r1 + rotated(input) * r2, where r1 and r2 are the cosines and the sines.

    The usual call is fused: halves are rotated, and the heads share tables that are not trained.
    """
    if rotary_mode not in ("half", "interleave"):
        raise ValueError(f"rotary_mode must be 'half' or 'interleave'; got {rotary_mode!r}")
    heads = _axis_of_heads(input, r1, r2)
    if rotate is not None:
        rotated = input @ rotate
    elif rotary_mode == "interleave":
        rotated = torch.stack([-input[..., 1::2], input[..., ::2]], -1).flatten(-2)
    elif heads is None:
        first, second = input.chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    else:
        positions = input.shape[3 - heads]
        cos, sin = (table.squeeze(heads).expand(-1, positions, -1) for table in (r1, r2))
        no_keys = input.detach().narrow(heads, 0, 0)
        return layers.apply_rotary_pos_emb(input, no_keys, cos, sin, heads)[0].contiguous()
    return (input * r1 + rotated * r2).to(input.dtype)


def _axis_of_heads(x: Tensor, cos: Tensor, sin: Tensor) -> int | None:
    """An axis along which the tables repeat, if the fused layer can take them."""
    are_alike = (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
    are_whole = x.dim() == cos.dim() == 4 and cos.shape[3] == x.shape[3]
    if not (are_alike and are_whole) or cos.requires_grad or sin.requires_grad:
        return None
    return next((axis for axis in (2, 1) if cos.shape[axis] == 1), None)


def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False
) -> Tensor:
    """True in `mask` hides a key. The flag hides the keys after each query instead."""
    if fixed_triu_mask:
        mask = x.new_ones(x.shape[-2:], dtype=torch.bool).triu(1)
    scores, mask = _with_four_axes(x), _with_four_axes(mask.bool())
    weights = layers.scaled_masked_softmax(scores, mask, scale)
    # The NPU scores a hidden key -10000, so a row that hides them all is uniform, and not zero.
    uniform = mask.all(-1, keepdim=True).to(weights.dtype) / x.shape[-1]
    return (weights + uniform).view(x.shape)


def _with_four_axes(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.dim())]
