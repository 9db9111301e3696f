"""apex's autograd classes and the other old names of its layers, over `apex_adapt.layers`."""

from __future__ import annotations

import enum
from functools import wraps
from itertools import compress
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .. import layers
from ..layers._dense import _MLP_ACTIVATIONS


def _function(name: str, function: Callable[..., Tensor]) -> Any:
    """The layers have their own autograd. Megatron reads `forward` for its arguments' names."""

    @wraps(function)
    def forward(*args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], FunctionCtx):
            return _forward_for_another(function, *args)
        return function(*args, **kwargs)

    methods: dict[str, Any] = {
        "apply": function,
        "forward": forward,
        "backward": _backward_for_another,
    }
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (), {**members, "__module__": __name__})


def _forward_for_another(function: Callable[..., Tensor], ctx: Any, *args: Any) -> Tensor:
    """The forward half of a script's own autograd Function, which delegates both halves."""
    ctx.layer_inputs = [
        x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in args
    ]
    with torch.enable_grad():
        ctx.layer_output = function(*ctx.layer_inputs)
    return ctx.layer_output.detach()


def _backward_for_another(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    needs = [isinstance(x, Tensor) and x.requires_grad for x in ctx.layer_inputs]
    leaves = list(compress(ctx.layer_inputs, needs))
    # The graph is kept for a second backward pass, and is freed with `ctx`.
    grads = iter(torch.autograd.grad(ctx.layer_output, leaves, grad_output, retain_graph=True))
    return tuple(next(grads) if is_needed else None for is_needed in needs)


def _fast_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False
) -> Tensor:
    return layers.fused_layer_norm_affine(x, weight, bias, weight.shape, epsilon, memory_efficient)


def manual_rms_norm(
    input: Tensor, normalized_shape: torch.Size, weight: Tensor | None, eps: float
) -> Tensor:
    return layers.fused_rms_norm_affine(input, weight, normalized_shape, eps)


def mlp_function(bias: int, activation: int, input: Tensor, *parameters: Tensor) -> Tensor:
    """`parameters` are the weights, and then the biases if there are any."""
    count = len(parameters) // (2 if bias else 1)
    for index, weight in enumerate(parameters[:count]):
        added = parameters[count + index] if bias else None
        input = layers.fused_dense(input, weight, added, _MLP_ACTIVATIONS[activation])
    return input


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> Tensor:
    return layers.fused_dense(layers.fused_dense(input, weight1, bias1, "gelu"), weight2, bias2)


def torch_group_norm(
    x: Tensor, g: int, w: Tensor | None, b: Tensor | None, eps: float, act: str | None = ""
) -> Tensor:
    return layers.fused_group_norm(x, g, w, b, eps, act)


def causal_softmax(inputs: Tensor, scale: float | Tensor) -> Tensor:
    """Takes [batch * heads, queries, keys]."""
    return layers.scaled_upper_triang_masked_softmax(inputs.unsqueeze(0), None, scale).squeeze(0)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "DenseNoBiasFunc": layers.fused_dense,
    "FastLayerNormFN": _fast_layer_norm,
    "FocalLoss": layers.focal_loss,
    "FusedDenseFunc": layers.fused_dense,
    "FusedDenseGeluDenseFunc": fused_dense_gelu_dense_function,
    "FusedLayerNormAffineFunction": layers.fused_layer_norm_affine,
    "FusedLayerNormAffineMixedDtypesFunction": layers.fused_layer_norm_affine,
    "FusedLayerNormFunction": layers.fused_layer_norm,
    "FusedRMSNormAffineFunction": layers.fused_rms_norm_affine,
    "FusedRMSNormAffineMixedDtypesFunction": layers.fused_rms_norm_affine,
    "FusedRMSNormFunction": layers.fused_rms_norm,
    "FusedRoPE2DFunc": layers.fused_apply_rotary_pos_emb_2d,
    "FusedRoPECachedFunc": layers.fused_apply_rotary_pos_emb_cached,
    "FusedRoPEFunc": layers.fused_apply_rotary_pos_emb,
    "FusedRoPETHDFunc": layers.fused_apply_rotary_pos_emb_thd,
    "GenericScaledMaskedSoftmax": layers.scaled_masked_softmax,
    "MlpFunction": mlp_function,
    "ScaledMaskedSoftmax": layers.scaled_masked_softmax,
    "ScaledSoftmax": layers.scaled_softmax,
    "ScaledUpperTriangMaskedSoftmax": causal_softmax,
}
globals().update({name: _function(name, function) for name, function in _FUNCTIONS.items()})

AttnType = enum.Enum("AttnType", "self_attn cross_attn")
LayerType = enum.Enum("LayerType", "encoder decoder")
ModelType = enum.Enum("ModelType", "encoder_or_decoder encoder_and_decoder")
