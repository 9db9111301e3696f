"""Those of apex's names that are torch's own objects."""

from torch.distributed import ReduceOp

from .._torch import flatten_dense_tensors as flatten
from .._torch import unflatten_dense_tensors as unflatten

__all__ = ["ReduceOp", "flatten", "unflatten"]
