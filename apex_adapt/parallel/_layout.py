"""The methods with which a trainer lays out `DistributedFusedAdam`'s state and buffers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterable

import torch
from torch import Tensor

from ..combine._flat import FlatBuffers
from ..optimizers._storage import HALVES, Form, Storage
from . import _sharded_state
from ._sharded import ShardedOptimizer

_FLOATS = (torch.float32, *HALVES)
_VALID = {
    "dtype": _FLOATS,
    "grad_sync_dtype": _FLOATS,
    "param_sync_dtype": (*_FLOATS, torch.uint8, torch.int32, torch.int64),
}


def check_dtypes(**given: torch.dtype | None) -> None:
    for name, dtype in given.items():
        if dtype is not None and dtype not in _VALID[name]:
            raise ValueError(f"{name} must be one of {_VALID[name]}; got {dtype}")


class LaidOut(ShardedOptimizer):
    contiguous_grad_buffer = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._moment_bits: dict[Tensor, int | None] = {}  # of the weights that are laid out
        super().__init__(*args, **kwargs)

    def parameter(self, group_index: int, index: int) -> Tensor:
        return self.param_groups[group_index]["params"][index]

    def init_params(
        self,
        params: Tensor | Iterable[Tensor] | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Gives these parameters, or all, dtypes of their own in place of the constructor's.

        It skips those that are laid out already, by such a call or by a step, and others' too.
        """
        self._init(params, False, dtype, grad_sync_dtype, param_sync_dtype)

    def init_params_bucket(
        self,
        params: Tensor | Iterable[Tensor],
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """`init_params`, and those of the parameters that share a dtype travel together."""
        self._init(params, True, dtype, grad_sync_dtype, param_sync_dtype)

    def init_param_buffer(self) -> None:
        """Makes the weights views of one flat buffer for each dtype."""
        weights = list(self.parameters())
        FlatBuffers(weights, range(len(weights))).move_in(weights)

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """Where to add a gradient of `param`, which the next sync, clip or step sends."""
        if not self.contiguous_grad_buffer:
            raise RuntimeError("grad_buffer_view needs contiguous_grad_buffer=True")
        if self._gradients.policy.device is not None:
            raise RuntimeError(
                "amp cannot know the scale of what is added to the gradient buffer. Leave the "
                "gradients in .grad, or scale the loss with a GradScaler."
            )
        sharding = self._exchange.sharding
        if param not in sharding.buffer:
            new = [x for x in self.parameters() if x not in sharding.buffer]
            if not any(x is param for x in new):
                raise ValueError("this parameter is in none of the optimizer's groups")
            sharding.buffer.add(new, list(map(sharding.grad_dtype_of, new)))
        return sharding.buffer.view(param)

    def _init(
        self,
        params: Tensor | Iterable[Tensor] | None,
        together: bool,
        dtype: torch.dtype | None,
        grad_dtype: torch.dtype | None,
        weight_dtype: torch.dtype | None,
    ) -> None:
        check_dtypes(dtype=dtype, grad_sync_dtype=grad_dtype, param_sync_dtype=weight_dtype)
        if dtype is not None and self.storage and self.storage.moment_bits < 16:
            raise ValueError(f"{self.storage} decides the state's dtype. Leave dtype out.")
        shards, routes = self._exchange.shards, self._exchange.sharding.routes
        given = self.parameters() if params is None else params
        wanted = {given} if isinstance(given, Tensor) else set(given)
        wanted -= {x for x, piece in zip(shards.weights, shards.pieces) if self.state.get(piece)}
        new = [x for x in self.parameters() if x in wanted and x not in self._moment_bits]
        if new and dtype in HALVES and self.storage is None:
            self.storage = Storage(master_bits=32 if self.master_weights else 16)
        bucket, usual = len(self._moment_bits) if together else None, self._exchange.sharding.route
        self._moment_bits.update(dict.fromkeys(new, 8 * dtype.itemsize if dtype else None))
        if new and (together or grad_dtype or weight_dtype):
            route = usual._replace(
                grad_dtype=grad_dtype or usual.grad_dtype,
                weight_dtype=weight_dtype or usual.weight_dtype,
                bucket=bucket,
            )
            routes.update(dict.fromkeys(new, route))
            self._trainable = None  # The next use lays all these calls' buckets out at once.
        self._plans = {}

    def _form(self, index: int, param: Tensor) -> Form:
        shards, storage = self._exchange.shards, self.storage
        if storage and (bits := self._moment_bits.get(shards.weights[index])):
            storage = replace(storage, moment_bits=bits)
        return _sharded_state.form_of_piece(storage, shards, index)
