"""Makes this rank's shard of a weight."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn

from ...dispatch import device
from .labels import set_tensor_model_parallel_attributes
from .parallel_state import TENSOR
from .rng import get_cuda_rng_tracker
from .sizes import share

Initializer = Callable[[Tensor], Any]


def new_shard(
    shape: tuple[int, int],
    dim: int,
    stride: int,
    init_method: Initializer,
    dtype: torch.dtype,
    on_host: bool,
) -> tuple[nn.Parameter, Tensor | None]:
    """The shard of a matrix of `shape` that is cut along `dim`, and the matrix if it was made.

    On the host the whole is initialized, so the values do not depend on the number of ranks. It is
    `stride` matrices side by side, such as Q, K and V, and a shard has a part of each.
    """
    ranks, whole = TENSOR.size(), None
    size = stride * share(f"dimension {dim} of the weight", shape[dim], ranks * stride)
    if on_host:
        whole = torch.empty(shape, dtype=torch.float32, device="cpu")
        init_method(whole)
        whole = whole.to(dtype)
        values = torch.cat(whole.tensor_split(ranks * stride, dim)[TENSOR.rank() :: ranks], dim)
    else:
        values = torch.empty((*shape[:dim], size, *shape[dim + 1 :]), dtype=dtype, device=device())
        with get_cuda_rng_tracker().fork():
            init_method(values)
    shard = nn.Parameter(values)
    set_tensor_model_parallel_attributes(shard, True, dim, stride)
    return shard, whole
