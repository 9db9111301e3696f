"""Dense layers: the vendor's matmul, with the bias and the activation fused after it."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._arguments import autocast_dtype, check_floats, result_dtype
from ._bias_act import fused_bias_activation

_MLP_ACTIVATIONS = ("none", "relu", "sigmoid")


def fused_dense(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    """activation(input @ weight.T + bias), with "none" or one of `fused_bias_activation`'s."""
    check_dense(input, weight, bias, "input")
    dtype = autocast_dtype(input) or result_dtype(input, weight)
    input, weight = input.to(dtype), weight.to(dtype)
    if activation == "none":  # the matmul adds a bias for free
        return F.linear(input, weight, None if bias is None else bias.to(dtype))
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    return fused_bias_activation(F.linear(input, weight), bias, activation)


def check_dense(input: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> None:
    check_floats(name, input)
    check_floats("weight", weight, input)
    if weight.dim() != 2 or weight.shape[1:] != input.shape[-1:]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; it must be [out, in], where in is the last "
            f"dimension of {name}, {tuple(input.shape)}"
        )
    if bias is not None:
        check_floats("bias", bias, input)
        if bias.shape != weight.shape[:1]:
            rows = len(weight)
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight has {rows} rows")


class FusedDense(nn.Linear):
    """`nn.Linear`, whose bias is part of its matmul already, for any input and weight dtypes."""

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense(input, self.weight, self.bias)


class FusedDenseGeluDense(nn.Module):
    """A transformer's feed-forward block: dense, GELU in its tanh approximation, dense."""

    def __init__(
        self, in_features: int, intermediate_features: int, out_features: int, bias: bool = True
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.intermediate_features = intermediate_features
        self.weight1 = nn.Parameter(torch.empty(intermediate_features, in_features))
        self.bias1 = nn.Parameter(torch.empty(intermediate_features)) if bias else None
        self.weight2 = nn.Parameter(torch.empty(out_features, intermediate_features))
        self.bias2 = nn.Parameter(torch.empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As two `nn.Linear` would."""
        for weight, bias in ((self.weight1, self.bias1), (self.weight2, self.bias2)):
            bound = 1 / math.sqrt(weight.shape[1])
            for parameter in (weight,) if bias is None else (weight, bias):
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        hidden = fused_dense(input, self.weight1, self.bias1, "gelu")
        return fused_dense(hidden, self.weight2, self.bias2)


class MLP(nn.Module):
    """Dense layers of `mlp_sizes`, input first. The activation follows each, the last one too."""

    def __init__(
        self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu"
    ) -> None:
        super().__init__()
        if activation not in _MLP_ACTIVATIONS:
            raise TypeError(f"activation is {activation!r}; use {', '.join(_MLP_ACTIVATIONS)}")
        if len(mlp_sizes) < 2:
            raise ValueError(f"mlp_sizes is {mlp_sizes}; it needs the input's size and a layer's")
        self.mlp_sizes, self.num_layers = list(mlp_sizes), len(mlp_sizes) - 1
        self.bias, self.activation = int(bool(bias)), _MLP_ACTIVATIONS.index(activation)
        for i, (inputs, outputs) in enumerate(zip(mlp_sizes, mlp_sizes[1:])):
            self.register_parameter(f"weight_{i}", nn.Parameter(torch.empty(outputs, inputs)))
            if bias:
                self.register_parameter(f"bias_{i}", nn.Parameter(torch.empty(outputs)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{i}") for i in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{i}") for i in range(self.num_layers if self.bias else 0)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.xavier_normal_(weight)
        for bias in self.biases:
            nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        activation, biases = _MLP_ACTIVATIONS[self.activation], self.biases
        for i, weight in enumerate(self.weights):
            input = fused_dense(input, weight, biases[i] if self.bias else None, activation)
        return input

    def extra_repr(self) -> str:
        activation = _MLP_ACTIVATIONS[self.activation]
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={activation!r}"
