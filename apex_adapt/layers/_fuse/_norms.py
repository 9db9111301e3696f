"""LayerNorm and RMSNorm: torch's own, and the forms that models write by hand."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, Callable, Hashable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._arguments import autocast_state
from .._guards import Guards, member
from .._norm import by_torch, is_left_to_torch, norm, normalize, normalize_rows
from .._norm_modules import FusedLayerNorm, FusedRMSNorm
from . import _recompute
from ._norm_proof import Form, likely_axes, prove_norm
from ._proofs import Unproven
from ._residual import join_residual
from ._swap import Fused, Swap, may_fuse, note_unfused
from ._trial import trial_conditions

_NAMED_AS_A_NORM = re.compile("(layer|rms)_?norm", re.IGNORECASE)


def find_norm(module: nn.Module) -> list[Swap]:
    original = type(module)
    is_norm = any(_NAMED_AS_A_NORM.search(base.__name__) for base in original.__mro__)
    if not is_norm or isinstance(module, (FusedLayerNorm, FusedRMSNorm)):
        return []
    if next(module.children(), None) is not None:
        raise Unproven("has submodules or parametrizations")
    if original.forward is nn.LayerNorm.forward:
        return [Swap(module, TorchLayerNorm, {})]
    if original.forward is nn.RMSNorm.forward:
        return [Swap(module, TorchRMSNorm, {})]
    return [Swap(module, WrittenNorm, {"_axes": likely_axes(module)})]


class _FusedNorm(Fused):
    _is_for_tracers = False

    def _fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        if len(given) != 1 or not may_fuse("norm", given[0]):
            return self._own_forward(*args, **kwargs)
        y = self._normalize(given[0])
        if not _recompute.is_small(given[0]):
            join_residual(given[0])
            if self._recomputes and _recompute.is_worth_freeing(y):
                _recompute.offer(y)
                _recompute.release(y)
        return y

    def _normalize(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _may_learn(self, x: Tensor) -> bool:
        """A shortcut offers no result for recomputation, and only small calls have need of one."""
        return self._shortcuts.is_due(x) and _recompute.is_small(x)

    def _learn(self, x: Tensor, form: Form, guards: Guards) -> None:
        names = [name for name in (form.weight_name, form.bias_name) if name]
        run = _specialized(form, x, *(member(self, name) for name in names))
        self._shortcuts.learn(run, guards, self, [x], names)


def _specialized(form: Form, x: Tensor, weight: Any = None, bias: Any = None) -> Any:
    """What a shortcut runs: `normalize_rows`, with its choices made for tensors like these."""
    centered, offset, eps, _, _, dtype, _ = form
    if offset or (bias is not None and bias.dtype is not weight.dtype):
        return lambda _, x, w, b=None: normalize_rows(x, w, b, eps, centered, False, dtype, offset)
    if is_left_to_torch(x, weight, centered, dtype):
        return lambda _, x, w=None, b=None: by_torch(x, w, b, eps, centered)
    op, rest = norm.way_of(x, weight, bias, eps, centered, dtype, False)
    options = (eps, centered, dtype, False, *rest)
    return lambda _, x, w=None, b=None: op(x, w, b, *options)[0]


class _TorchNorm(_FusedNorm):
    def _by_settings(self: Any, x: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Any:
        weight, shape = self.weight, self.normalized_shape
        dtype = _dtype_of(F.layer_norm if centered else F.rms_norm, x, weight)
        y = normalize(x, weight, bias, shape, eps, centered, False, dtype)
        is_usual = weight is not None and not self._modules  # which hold any parametrizations
        if is_usual and self._may_learn(x) and len(shape) == 1:
            guards = Guards()
            guards.values = {"__class__": type(self), "normalized_shape": shape, "eps": self.eps}
            if centered and bias is None:
                guards.values["bias"] = None
            bias_name = None if bias is None else "bias"
            self._learn(x, Form(centered, 0.0, eps, "weight", bias_name, dtype, True), guards)
        return y


class TorchLayerNorm(_TorchNorm):
    def _normalize(self: Any, x: Tensor) -> Tensor:
        return self._by_settings(x, self.bias, self.eps, True)


class TorchRMSNorm(_TorchNorm):
    def _normalize(self: Any, x: Tensor) -> Tensor:
        eps = self.eps
        if eps is None:
            widened = torch.promote_types(x.dtype, torch.float32)
            eps = torch.finfo(widened if _widens_default_eps() else _dtype_of(F.rms_norm, x)).eps
        return self._by_settings(x, None, eps, False)


@lru_cache(maxsize=None)
def _widens_default_eps() -> bool:
    """In older versions of torch it is a 16-bit input's own epsilon, which would swamp 0.01."""
    with trial_conditions(), torch.autocast("cpu", enabled=False):
        return bool(F.rms_norm(torch.tensor([0.01], device="cpu").bfloat16(), [1]) > 0.9)


def _dtype_of(op: Callable[..., Tensor], x: Tensor, weight: Tensor | None = None) -> torch.dtype:
    """What torch's norm makes of 16-bit tensors depends on the device, the version and amp."""
    dtype, weight_dtype = x.dtype, None if weight is None else weight.dtype
    if dtype.itemsize > 2 and (weight_dtype is None or weight_dtype.itemsize > 2):
        return dtype
    return _asked_of_torch(op, dtype, weight_dtype, x.device, autocast_state(x))


@lru_cache(maxsize=None)
def _asked_of_torch(
    op: Any, dtype: torch.dtype, weight_dtype: Any, device: torch.device, _: Hashable
) -> torch.dtype:
    with trial_conditions(), suppress(RuntimeError):  # The kernel takes pairs that torch refuses.
        weight = weight_dtype and torch.empty(1, dtype=weight_dtype, device=device)
        return op(torch.empty(0, 1, dtype=dtype, device=device), (1,), weight).dtype
    return dtype


class WrittenNorm(_FusedNorm):
    """Each kind of input has a proof of its own, made when the first one comes."""

    _facts = ("_axes",)
    _axes = (-1, 1)

    def _normalize(self: Any, x: Tensor) -> Tensor:
        shape, reason = x.shape, None
        kind = (len(shape), x.dtype, x.device, autocast_state(x), self.training)
        for axis in self._axes if len(shape) > 2 else (-1,) if shape else ():
            key = (axis, shape[axis], kind)
            form = self._proofs.outcome(self, key, prove_norm, self, self._original, x, axis)
            if type(form) is Form:
                break
            reason = reason or f"{type(self).__name__}, which {form},"
        else:
            note_unfused("norm", x, reason or "a scalar")
            return self._own_forward(x)
        centered, offset, eps, weight_name, bias_name, dtype, contiguous = form
        weight = member(self, weight_name) if weight_name else None
        bias = member(self, bias_name) if bias_name else None
        if axis == -1:
            y = normalize_rows(x, weight, bias, eps, centered, False, dtype, offset)
            if reason is None and self._may_learn(x):
                self._learn(x, form, self._proofs.guards(key))
            return y
        y = normalize_rows(x.movedim(axis, -1), weight, bias, eps, centered, False, dtype, offset)
        return y.movedim(-1, axis).contiguous() if contiguous else y.movedim(-1, axis)
