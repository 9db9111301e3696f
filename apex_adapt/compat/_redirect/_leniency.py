"""Lets torch take on the target what it takes on the script's own device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import _torch
from ._arguments import patch, replace
from ._target import Target

_COMPARISONS = "eq ge gt le lt ne"
_THEIR_ALIASES = "greater greater_equal less less_equal not_equal"


def redirect(target: Target) -> None:
    if "npu" in target.foreign:
        # The bindings are patched, not F's functions, which TorchScript and tensor subclasses know.
        for loss in ("cross_entropy_loss", "nll_loss_nd"):
            patch(_torch.nn_bindings, loss, target=(1, _int64_labels))
        patch(F, "one_hot", input=(0, _int64_labels))
        for name in f"{_COMPARISONS} {_THEIR_ALIASES}".split():
            replace(torch, name, _contiguous)
            replace(Tensor, name, _contiguous)
        for name in _COMPARISONS.split():
            replace(Tensor, f"__{name}__", _contiguous)
    if target.is_cpu:
        nn.SyncBatchNorm.forward = _sync_batch_norm  # type: ignore[method-assign]
        # All that this method does is refuse a SyncBatchNorm on the CPU.
        wrapper: Any = nn.parallel.DistributedDataParallel
        wrapper._passing_sync_batchnorm_handle = lambda self, module: None


def _int64_labels(labels: Any) -> Any:
    """An NPU takes int32 labels, and is faster with them."""
    return labels.long() if isinstance(labels, Tensor) and labels.dtype is torch.int32 else labels


def _contiguous(comparison: Any) -> Any:
    """On an NPU, as in early torch, the result is contiguous, and scripts `view` slices of it."""

    @functools.wraps(comparison, updated=())
    def compare(*args: Any, **kwargs: Any) -> Any:
        result = comparison(*args, **kwargs)
        is_new = type(result) is Tensor and kwargs.get("out") is None
        return result.contiguous() if is_new and result.layout is torch.strided else result

    return compare


def _sync_batch_norm(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Runs our SyncBatchNorm on the same parameters and statistics."""
    from ...parallel._sync_batchnorm import _synced  # Few scripts need that package.

    synced = _synced(self, self.process_group, channel_last=False)
    return type(synced).forward(synced, input)  # Any `forward` on the instance is this module's.
