"""The formula of a gate, and how the kernel computes it."""

from __future__ import annotations

from functools import partial
from typing import Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .._gated import gated
from ._swap import may_fuse

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "tanh": partial(F.gelu, approximate="tanh"),
    "none": F.gelu,
}
KERNELS = {"silu": "silu", "tanh": "gelu", "none": "exact_gelu"}


class Gate(NamedTuple):
    """activation(gate) * up, of two tensors or of the halves of one."""

    activation: str
    """Either "silu", or GELU's `approximate`."""

    gate_first: bool

    casts: Mapping[torch.dtype, tuple[torch.dtype, torch.dtype]]
    """For each dtype that the code does not keep: the one to compute in, and the result's."""

    def apply(self, *parts: Tensor) -> Tensor:
        if self.needs_no_cast(parts):
            return gated(*self.arguments(parts))
        return self._apply_to_unlike(parts)

    def needs_no_cast(self, parts: Sequence[Tensor]) -> bool:
        first, last = parts[0], parts[-1]
        alike = first.dtype is last.dtype and first.shape == last.shape
        return alike and type(first) is type(last) is Tensor and first.dtype not in self.casts

    def arguments(self, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor | None, str]:
        """Those of `gated`, for parts that need no cast."""
        if not self.gate_first:
            parts = as_pair(parts)[::-1]
        return parts[0], parts[1] if len(parts) == 2 else None, KERNELS[self.activation]

    def formula(self, parts: Sequence[Tensor]) -> Tensor:
        gate, up = as_pair(parts) if self.gate_first else as_pair(parts)[::-1]
        return ACTIVATIONS[self.activation](gate) * up

    def _apply_to_unlike(self, parts: Sequence[Tensor]) -> Tensor:
        wider = torch.promote_types(parts[0].dtype, parts[-1].dtype)
        inner, outer = self.casts.get(wider, (wider, wider))
        parts = [part.to(inner) for part in parts]
        if all(may_fuse("gated", part) for part in parts):
            return gated(*self.arguments(torch.broadcast_tensors(*parts))).to(outer)
        return self.formula(parts).to(outer)


def as_pair(parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(parts) if len(parts) == 2 else tuple(parts[0].chunk(2, -1))
