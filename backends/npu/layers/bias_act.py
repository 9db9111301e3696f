"""Bias and activation."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from apex_adapt.dispatch._layer_contract import layer_ops

from .. import _chip
from .._layers import NpuLayers, require_elements


@NpuLayers.implements("bias_act")
def bias_act(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    """There is no fused kernel, and widening would double the passes."""
    require_elements(x)
    if activation == "exact_gelu":  # torch_npu's own is the approximation
        return layer_ops()["bias_act"].reference(x, bias, activation)
    if activation == "gelu":
        return F.gelu(_gelu_input(x, bias), approximate="tanh").to(x.dtype)
    return getattr(x + bias.to(x.dtype), f"{activation}_")()


@NpuLayers.implements("bias_act_backward")
def bias_act_backward(
    dy: Tensor, saved: Tensor, bias: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    require_elements(dy)
    if activation == "exact_gelu":
        gradients = layer_ops()["bias_act_backward"].reference(dy, saved, bias, activation)
        return gradients[0], gradients[1]
    if activation == "relu":
        dx = torch.ops.aten.threshold_backward(dy, saved, 0)
    elif activation == "sigmoid":
        dx = torch.ops.aten.sigmoid_backward(dy, saved)
    else:
        z = _gelu_input(saved, bias)
        dx = torch.ops.aten.gelu_backward(dy.to(z.dtype), z, approximate="tanh")
    dbias = dx.view(-1, dx.shape[-1]).sum(0, dtype=torch.promote_types(dx.dtype, bias.dtype))
    return dx.to(saved.dtype), dbias.to(bias.dtype)


def _gelu_input(x: Tensor, bias: Tensor) -> Tensor:
    """On the first generation, gelu's cube would overflow fp16 and so skip the step."""
    return x.float() + bias if _chip.is_first_generation() else x + bias.to(x.dtype)
