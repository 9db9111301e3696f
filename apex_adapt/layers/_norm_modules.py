"""LayerNorm and RMSNorm as modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ._norm import Shape, normalize

# Keywords of Megatron's norms, which callers also pass to apex's.
_CHOOSE_A_KERNEL = ("no_persist_layer_norm", "persist_layer_norm")
_NOT_PARALLEL = {"sequence_parallel": False, "sequence_parallel_enabled": False}


class _Norm(nn.Module):
    _parameter_names: tuple[str, ...]
    weight: Tensor | None
    # A model that an older version pickled has none of its own.
    memory_efficient = False
    offset = 0.0

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape = torch.empty(normalized_shape, device="meta").shape
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in self._parameter_names:
            values = torch.empty(self.normalized_shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(values) if elementwise_affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            for name, value in zip(self._parameter_names, (1 - self.offset, 0)):
                nn.init.constant_(getattr(self, name), value)

    def extra_repr(self) -> str:
        affine = f"elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, eps={self.eps}, {affine}"


class FusedLayerNorm(_Norm):
    """`nn.LayerNorm` in one kernel each way.

    Args:
        normalized_shape: the trailing dimensions that are normalized together.
        eps: is added to the variance.
        elementwise_affine: whether there are a weight and a bias.
        memory_efficient: keep the result for backward in place of the input. The gradients are
            then inexact where a weight is tiny.
        device, dtype: of the parameters.
    """

    _parameter_names = ("weight", "bias")
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        shape, efficient = self.normalized_shape, self.memory_efficient
        return normalize(input, self.weight, self.bias, shape, self.eps, True, efficient)


class FusedRMSNorm(_Norm):
    """`nn.RMSNorm` in one kernel each way. It takes the arguments of `FusedLayerNorm`.

    With an `offset`, it scales by offset + weight, and the weight starts at 1 - offset.
    """

    _parameter_names = ("weight",)

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        offset: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if offset and not elementwise_affine:
            raise ValueError(
                f"offset is {offset}, but without elementwise_affine there is no weight"
            )
        self.offset = offset
        options = (eps, elementwise_affine, memory_efficient)
        super().__init__(normalized_shape, *options, device=device, dtype=dtype)

    def forward(self, input: Tensor) -> Tensor:
        shape, efficient = self.normalized_shape, self.memory_efficient
        weight, offset = self.weight, self.offset
        return normalize(input, weight, None, shape, self.eps, False, efficient, offset=offset)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", offset={self.offset}" if self.offset else "")


class _Mixed(_Norm):
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        name = type(self).__name__
        if not kwargs.pop("elementwise_affine", True):
            raise RuntimeError(f"{name} always has parameters; use {name.replace('Mixed', '')}")
        factory = {key: kwargs.pop(key, None) for key in ("device", "dtype")}
        as_it_is = {"bias": "bias" in self._parameter_names, **_NOT_PARALLEL}
        for key, value in kwargs.items():
            if key not in _CHOOSE_A_KERNEL and (key, value) not in as_it_is.items():
                raise TypeError(
                    f"{name} cannot do what {key}={value!r} asks. Leave it out, or use torch's "
                    "norm with `fuse_layers`."
                )
        super().__init__(normalized_shape, eps, True, memory_efficient, **factory)


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    """`FusedLayerNorm`, which takes mixed dtypes itself, with apex's other signature."""


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    """`FusedRMSNorm`, which takes mixed dtypes itself, with apex's other signature."""


class FastLayerNorm(FusedLayerNorm):
    """`FusedLayerNorm` over the last dimension, of any size. It calls its eps `epsilon`."""

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__(hidden_size, eps, True, memory_efficient)

    @property
    def epsilon(self) -> float:
        return self.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.eps = value
