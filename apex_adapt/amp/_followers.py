"""Finds the weights that may be a running average of trained ones, as a momentum encoder's are.

Nothing tells those from weights that never change. To take one of the latter for an average costs
only memory, so the test is wide: it goes by shapes, and not by classes or paths.
"""

from __future__ import annotations

from typing import Any, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from ._copies import CopiedWeight
from ._state_dict import narrowed


def find(models: Sequence[nn.Module], optimized: Collection[int]) -> set[int]:
    """The ids of the untrained fp32 weights with a trained twin, given the optimizers' weights."""
    modules = [module for model in models for module in model.modules()]
    weights = [pair for module in modules for pair in _shaped(module)]
    trained = {id(x) for x, _ in weights if x.requires_grad and id(x) in optimized}
    shapes = {shape for x, shape in weights if id(x) in trained}
    found = {id(x) for x, shape in weights if shape in shapes and _came_in_fp32(x)}
    lower = {id(x) for module in modules for x in _below_trained_blocks(module, trained)}
    return found - trained - lower


def _shaped(module: nn.Module) -> Iterator[tuple[Tensor, Any]]:
    """A bias goes by its layer's weight too, since its own shape says little."""
    own = dict(module.named_parameters(recurse=False))
    for name, weight in own.items():
        yield weight, (name, weight.shape, own["weight"].shape) if "weight" in own else weight.shape


def _came_in_fp32(weight: Tensor) -> bool:
    """A parameter of another class keeps it, as does one that already has a master to train."""
    is_plain = type(weight) is nn.Parameter or isinstance(weight, CopiedWeight)
    return is_plain and (weight.dtype is torch.float32 or weight in narrowed)


def _below_trained_blocks(module: nn.Module, trained: set[int]) -> list[Tensor]:
    """The lower blocks of a partly frozen stack. A list of two may be a teacher and its student."""
    blocks = list(module.children()) if isinstance(module, (nn.Sequential, nn.ModuleList)) else []
    if len(blocks) > 2 and len(set(map(type, blocks))) == 1:
        for index, block in enumerate(blocks):
            if not trained.isdisjoint(map(id, block.parameters())):
                return [weight for lower in blocks[:index] for weight in lower.parameters()]
    return []
