"""Lets torch take on the target what it takes on the script's own device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ... import _torch
from ._arguments import patch
from ._target import Target


def redirect(target: Target) -> None:
    if "npu" in target.foreign:
        # The bindings are patched, not F's functions, which TorchScript and tensor subclasses know.
        for loss in ("cross_entropy_loss", "nll_loss_nd"):
            patch(_torch.nn_bindings, loss, target=(1, _int64_labels))
        patch(F, "one_hot", input=(0, _int64_labels))
    if target.is_cpu:
        nn.SyncBatchNorm.forward = _sync_batch_norm  # type: ignore[method-assign]
        # All that this method does is refuse a SyncBatchNorm on the CPU.
        wrapper: Any = nn.parallel.DistributedDataParallel
        wrapper._passing_sync_batchnorm_handle = lambda self, module: None


def _int64_labels(labels: Any) -> Any:
    """An NPU takes int32 labels, and is faster with them."""
    return labels.long() if isinstance(labels, Tensor) and labels.dtype is torch.int32 else labels


def _sync_batch_norm(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Runs our SyncBatchNorm on the same parameters and statistics."""
    from ...parallel._sync_batchnorm import _synced  # Few scripts need that package.

    return _synced(self, self.process_group, channel_last=False).forward(input)
