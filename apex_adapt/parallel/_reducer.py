"""Averaging by hand, at a moment of the script's choice."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Sequence

import torch.distributed as dist
from torch import Tensor, nn

from ..combine._ranks import average_grads, call_flat, require_group, require_same, talking
from ..reduce._torch_ddp import broadcast_weights, note_manual_averaging


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Runs the collective `call(flat, *extra_args)` on the joined tensors, in place.

    The result of `torch.distributed.all_reduce` is divided by the world size.
    """
    require_group("flat_dist_call")

    def run(flat: Tensor) -> None:
        with talking("tensors"):
            call(flat, *(extra_args or ()))
        if call is dist.all_reduce:
            flat /= dist.get_world_size()

    call_flat(list(tensors), run)


class Reducer:
    """Averages over the ranks when `reduce` is called, and at no other time.

    Given a module, it broadcasts rank 0's parameters now, and later averages their gradients.
    Given tensors, in any nest of iterables, it averages those.
    """

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Any]) -> None:
        require_group("Reducer")
        self.module = module_or_grads_list if isinstance(module_or_grads_list, nn.Module) else None
        self.grads = list(_leaves(module_or_grads_list)) if self.module is None else []
        if self.module is None:
            require_same(self.grads, "the tensors")
        else:
            weights: list[Tensor] = list(self.module.parameters())
            broadcast_weights(weights)
            note_manual_averaging(self, weights)

    def reduce(self) -> None:
        if self.module is None:
            flat_dist_call(self.grads, dist.all_reduce)
        else:
            average_grads(list(self.module.parameters()))


def _leaves(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, Iterable) and not isinstance(nest, str):
        for item in nest:
            yield from _leaves(item)
    else:
        raise TypeError(f"Reducer takes a module or tensors; got {type(nest).__name__}")
