"""The attributes with which a parameter says how it is spread over the ranks."""

from __future__ import annotations

from torch import Tensor

from .sizes import require

_DEFAULTS = {"tensor_model_parallel": False, "partition_dim": -1, "partition_stride": 1}


def set_tensor_model_parallel_attributes(
    tensor: Tensor, is_parallel: bool, dim: int, stride: int
) -> None:
    for name in _DEFAULTS:
        require(not hasattr(tensor, name), f"the tensor has a {name} already")
    vars(tensor).update(zip(_DEFAULTS, (is_parallel, dim, stride)))


def set_defaults_if_not_set_tensor_model_parallel_attributes(tensor: Tensor) -> None:
    for name, default in _DEFAULTS.items():
        vars(tensor).setdefault(name, default)


def copy_tensor_model_parallel_attributes(
    destination_tensor: Tensor, source_tensor: Tensor
) -> None:
    for name in _DEFAULTS:
        if hasattr(source_tensor, name):
            setattr(destination_tensor, name, getattr(source_tensor, name))
