"""Our LayerNorms, with the label that says that a trainer must sum their gradients."""

from __future__ import annotations

from typing import Any

from torch import nn

from ... import layers


def _label(norm: nn.Module, sequence_parallel_enabled: bool) -> None:
    for owner in (norm, *norm.parameters()):
        vars(owner).update(sequence_parallel_enabled=sequence_parallel_enabled)


class FusedLayerNorm(layers.FusedLayerNorm):
    def __init__(self, *args: Any, sequence_parallel_enabled: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _label(self, sequence_parallel_enabled)


class FastLayerNorm(layers.FastLayerNorm):
    def __init__(self, *args: Any, sequence_parallel_enabled: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _label(self, sequence_parallel_enabled)


class MixedFusedLayerNorm(layers.MixedFusedLayerNorm):
    def __init__(self, *args: Any, sequence_parallel_enabled: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _label(self, sequence_parallel_enabled)
