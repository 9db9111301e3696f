"""The private names of apex's amp that training code uses, as views of the engine's state."""

from __future__ import annotations

import warnings
from typing import Any, Collection

import torch
import torch.distributed as dist
from torch import Tensor

from ..amp import _optimizer, _state
from ..amp._options import Options
from ..combine._ranks import has_peers
from . import _own_optimizer  # noqa: F401  # Ascend's share of the names
from ._extend import extends_its_base
from ._handle import AmpHandle
from ._scaler import LossScalers
from ._view import View

__all__ = ["_amp_state", "maybe_print", "warn_or_err"]

_PROPERTIES = """
    enabled opt_level cast_model_type patch_torch_functions keep_batchnorm_fp32 master_weights
    loss_scale combine_grad check_combined_tensors
"""


def maybe_print(msg: str, rank0: bool = False) -> None:
    if _amp_state.verbosity and not (rank0 and has_peers() and dist.get_rank()):
        print(msg)


def warn_or_err(msg: str) -> None:
    if not _amp_state.hard_override:
        raise RuntimeError(msg)
    warnings.warn(msg, stacklevel=2)


class _State(View[_state.AmpState]):
    allow_incoming_model_not_fp32 = True  # a 16-bit model is never refused

    @property
    def loss_scalers(self) -> LossScalers:
        return LossScalers(self._viewed.loss_scalers)

    @property
    def min_loss_scale(self) -> float:
        return self.opt_properties.scale_policy.min_scale

    @property
    def max_loss_scale(self) -> float:
        return self.opt_properties.scale_policy.max_scale

    @property
    def handle(self) -> AmpHandle:
        if not any(setup.options.patch_torch_functions for setup in self.setups):
            raise AttributeError("amp has a handle only at O1")
        return AmpHandle()


_amp_state = _State(_state._amp_state)


@extends_its_base
class _Options(Options):
    enabled = True

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PROPERTIES.split()}


class _Tensors:
    """One of the stash's lists of tensors, made afresh at each read.

    Scripts that swap a parameter of `param_groups` edit or replace these lists to match. The engine
    follows `param_groups` by itself, so such an edit is not kept.
    """

    def __init__(self, kind: str, by_group: bool = False) -> None:
        self._kind, self._by_group = kind, by_group

    def __get__(self, stash: _optimizer.Stash, owner: type | None = None) -> list[Any]:
        rows = stash.gradients.refresh()
        if self._kind == "master" and stash.gradients.is_stepped:
            rows.masters.watch()
        tensors = rows.params if self._kind == "master" else rows.weights
        chosen: Collection[int] = rows.mastered
        if self._kind != "master":
            half = self._kind == "half"
            chosen = [row for row, x in enumerate(tensors) if (x.element_size() < 4) == half]
        if not self._by_group:
            return [tensors[row] for row in chosen]
        groups: list[list[Tensor]] = [[] for _ in rows.lists]
        for row in chosen:
            groups[rows.groups[row]].append(tensors[row])
        return groups

    def __set__(self, stash: _optimizer.Stash, value: Any) -> None:
        pass


@extends_its_base
class _Stash(_optimizer.Stash):
    lazy_init_called = True  # the masters exist from `initialize` on

    all_fp16_params = _Tensors("half")
    all_fp32_params = all_fp32_from_fp32_params = _Tensors("float")
    all_fp32_from_fp16_params = _Tensors("master")
    fp16_groups = _Tensors("half", by_group=True)
    fp32_from_fp32_groups = _Tensors("float", by_group=True)
    fp32_from_fp16_groups = _Tensors("master", by_group=True)

    @property
    def already_patched(self) -> bool:
        """Whether the next step will be skipped."""
        return bool(self.gradients.overflow.skip)

    @property
    def params_have_scaled_gradients(self) -> bool:
        return self.gradients.is_in_block


def _lazy_init_maybe_master_weights(self: Any) -> None:
    self._amp_stash.gradients.refresh()


def _amp_lazy_init(self: Any) -> None:
    self._amp_stash.gradients.refresh()


@torch.no_grad()
def _master_params_to_model_params(self: Any) -> None:
    self._amp_stash.gradients.refresh().masters.write_weights()


_optimizer._ADDED += (
    _lazy_init_maybe_master_weights,
    _amp_lazy_init,
    _master_params_to_model_params,
)
