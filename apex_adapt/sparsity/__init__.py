"""2:4 sparsity: of every four weights, two are zero. See docs/sparsity.md."""

from ._asp import ASP
from ._patterns import create_mask
from ._permute import permute_channels
from ._pruner import Pruner

__all__ = ["ASP", "Pruner", "create_mask", "permute_channels"]
