"""The layer ops in plain torch. Each brings that form along in its declaration."""

from __future__ import annotations

import math

import torch

from apex_adapt.dispatch import LayerOp, LayerOps
from apex_adapt.dispatch._layer_contract import Kernel


class ReferenceLayers(LayerOps):
    def torch_is_faster_below(self, layer: str, dtype: torch.dtype) -> float:
        return math.inf

    def layer_kernel(self, op: LayerOp) -> Kernel:
        return super().layer_kernel(op) or op.composition or op.reference
