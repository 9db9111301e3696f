"""SwiGLU and GeGLU. The fused kernels take the halves of one tensor."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from apex_adapt.dispatch import Objection

from .. import _chip
from .._layers import NpuLayers, require_elements


@NpuLayers.implements("gated")
def gated(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    """Joining two tensors for a fused kernel moves more memory than two plain ops do.

    The exact GELU is joined all the same, since torch_npu's plain one is the approximation.
    """
    _require_limits(gate)
    if up is not None and activation == "exact_gelu":
        gate, up = torch.cat([gate, up], -1), None
    if up is not None:
        return _activated(gate, activation).mul_(up).contiguous()
    if activation == "silu":
        return torch.ops.npu.npu_swiglu(gate.contiguous(), -1)
    return torch.ops.npu.npu_geglu(gate.contiguous(), *_geglu_options(activation))[0]


@NpuLayers.implements("gated_backward")
def gated_backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, activation: str, remakes: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """No kernel gives both the gradients and the result."""
    _require_limits(gate)
    return *_gradients(dy, gate, up, activation), gated(gate, up, activation) if remakes else None


def _gradients(
    dy: Tensor, gate: Tensor, up: Tensor | None, activation: str
) -> tuple[Tensor, Tensor | None]:
    if up is not None and activation == "exact_gelu":
        dboth, _ = _gradients(dy, torch.cat([gate, up], -1), None, activation)
        dgate, dup = (
            half.clone(memory_format=torch.contiguous_format) for half in dboth.chunk(2, -1)
        )
        return dgate, dup
    if up is not None:
        if activation == "silu":
            dgate = torch.ops.aten.silu_backward(dy * up, gate)
        else:
            dgate = torch.ops.aten.gelu_backward(dy * up, gate, approximate="tanh")
        return dgate.contiguous(), _activated(gate, activation).mul_(dy).contiguous()
    dy, both = dy.contiguous(), gate.contiguous()
    if activation == "silu":
        return torch.ops.npu.npu_swiglu_backward(dy, both, -1), None
    options = _geglu_options(activation)
    _, gelu = torch.ops.npu.npu_geglu(both, *options)  # made again, so that it need not be kept
    return torch.ops.npu.npu_geglu_grad(dy, both, gelu, *options), None


def _require_limits(gate: Tensor) -> None:
    require_elements(gate)
    if _chip.is_first_generation():  # where gelu's cube would also overflow fp16
        raise Objection("has no gated activation on this chip")
    if gate.dim() > 8:
        raise Objection("gates only tensors of up to 8 dimensions")


def _activated(gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(gate)
    return F.gelu(gate, approximate="tanh")


def _geglu_options(activation: str) -> tuple[int, int, bool]:
    """The dimension, 1 for the tanh approximation, and that the left half is the gate."""
    return -1, int(activation == "gelu"), True
