"""Moves a tensor between the tensor-parallel ranks. Each move has another as its gradient.

The last dimension holds the features, and the first the sequence. No move writes to its input.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from .parallel_state import TENSOR
from .sizes import share

_Move = Callable[[Tensor], Tensor]


def start_gather(x: Tensor) -> tuple[Tensor, Any]:
    """Every rank's `x`, joined along the first dimension, and the work to wait for."""
    joined = x.new_empty((TENSOR.size() * len(x), *x.shape[1:]))
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return joined, collective(joined, x.contiguous(), group=TENSOR.group(), async_op=True)


def start_reduce_scatter(x: Tensor) -> tuple[Tensor, Any]:
    """This rank's rows of the ranks' sum, and the work to wait for."""
    own = x.new_empty((share("the sequence's length", len(x), TENSOR.size()), *x.shape[1:]))
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return own, collective(own, x.contiguous(), group=TENSOR.group(), async_op=True)


def _keep(x: Tensor) -> Tensor:
    return x


def _sum(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=TENSOR.group())
    return total


def _slice(x: Tensor, dim: int) -> Tensor:
    size = share(f"the size of dimension {dim}", x.shape[dim], TENSOR.size())
    return x.narrow(dim, TENSOR.rank() * size, size).clone(memory_format=torch.contiguous_format)


def _gather(x: Tensor, dim: int) -> Tensor:
    joined, work = start_gather(x)
    work.wait()
    return joined if dim == 0 else torch.cat(joined.tensor_split(TENSOR.size()), dim)


def _reduce_scatter(x: Tensor) -> Tensor:
    own, work = start_reduce_scatter(x)
    work.wait()
    return own


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: _Move, gradient: _Move) -> Tensor:
        ctx.moves = gradient, move
        return move(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Mapping.apply(grad, *ctx.moves), None, None


def _map(x: Tensor, move: _Move, gradient: _Move) -> Tensor:
    return x if TENSOR.size() == 1 else _Mapping.apply(x, move, gradient)


def copy_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, _keep, _sum)


def reduce_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, _sum, _keep)


def scatter_to_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, partial(_slice, dim=-1), partial(_gather, dim=-1))


def gather_from_tensor_model_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, partial(_gather, dim=-1), partial(_slice, dim=-1))


def scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, partial(_slice, dim=0), partial(_gather, dim=0))


def reduce_scatter_to_sequence_parallel_region(input_: Tensor) -> Tensor:
    return _map(input_, _reduce_scatter, partial(_gather, dim=0))


def gather_from_sequence_parallel_region(input_: Tensor, to_model_parallel: bool = True) -> Tensor:
    """`to_model_parallel` says that each rank will compute a different part from the result."""
    gradient = _reduce_scatter if to_model_parallel else partial(_slice, dim=0)
    return _map(input_, partial(_gather, dim=0), gradient)


def split_tensor_into_1d_equal_chunks(tensor: Tensor) -> Tensor:
    return scatter_to_sequence_parallel_region(tensor.reshape(-1))


def gather_split_1d_tensor(tensor: Tensor) -> Tensor:
    return gather_from_sequence_parallel_region(tensor.reshape(-1), to_model_parallel=False)
