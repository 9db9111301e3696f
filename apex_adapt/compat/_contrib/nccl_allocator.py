"""Puts tensors in memory that the collective library has registered. Only speed changes."""

from __future__ import annotations

import os
import warnings
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.distributed as dist

from ...combine._ranks import Group, require_group
from ...dispatch import collectives
from ...dispatch import device as current_device
from .devices import driver

__all__ = ["create_nccl_mem_pool", "init", "nccl_mem"]


def init() -> None:
    """Call it before the process group starts."""
    os.environ.update(NCCL_NVLS_ENABLE="1", TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="0")


class _NoPool:
    """The pool of a device that has none."""


def create_nccl_mem_pool(symmetric: bool | None = None) -> Any:
    """A `MemPool` of torch. Only NCCL registers one, and `symmetric` is an option of that."""
    if not hasattr(driver(), "use_mem_pool"):
        return _NoPool()
    if collectives() != "nccl":
        return driver().MemPool()
    if symmetric and torch.__version__ < "2.9":
        raise ValueError(f"a symmetric pool needs torch 2.9 or later; this is {torch.__version__}")
    allocator = getattr(_backend(None, current_device()), "mem_allocator", None)
    if allocator is None:  # before torch 2.7
        return _NoPool()
    pool = driver().MemPool(allocator)
    pool.registration = {"symm": True} if symmetric else {}
    return pool


def _backend(group: Any, device: torch.device) -> Any:
    require_group("a pool of NCCL's memory")
    group = group or dist.group.WORLD
    return group._get_backend(device)


class nccl_mem:
    """Tensors made inside this context come from `pool`, which is then registered with `group`.

    It may be entered again. Without a `pool` it makes one, which lasts as long as this object.
    """

    def __init__(
        self, pool: Any = None, enabled: bool = True, device: Any = None, group: Group = None
    ) -> None:
        self.pool = create_nccl_mem_pool() if pool is None and enabled else pool
        self._is_idle = not enabled or isinstance(self.pool, _NoPool)
        self._device, self._group, self._entered = device, group, ExitStack()

    def __enter__(self) -> None:
        if self._is_idle:
            return
        card = current_device() if self._device is None else self._device
        card = torch.device(current_device().type, card) if isinstance(card, int) else card
        card = current_device() if torch.device(card).index is None else torch.device(card)
        if collectives() == "nccl":
            backend = _backend(self._group, card)
            with suppress(RuntimeError):  # It may not be registered yet.
                backend.deregister_mem_pool(self.pool)
            self._entered.callback(self._register, backend)
        self._entered.enter_context(driver().use_mem_pool(self.pool, card))

    def __exit__(self, *error: object) -> None:
        self._entered.close()

    def _register(self, backend: Any) -> None:
        try:
            backend.register_mem_pool(self.pool, **getattr(self.pool, "registration", {}))
        except RuntimeError as error:
            warnings.warn(f"NCCL will use the pool unregistered, and slower: {error}", stacklevel=2)
