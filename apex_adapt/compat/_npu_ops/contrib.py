"""The modules and functions of `torch_npu.contrib` that Ascend's models use."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor, nn

from . import _detection


def npu_iou(
    boxes1: Tensor,
    boxes2: Tensor,
    mode: str = "ptiou",
    is_normalized: bool = False,
    normalized_scale: float = 100.0,
) -> Tensor:
    """[boxes1, boxes2], which is the transpose of the op's result. The two modes are one op."""
    if mode not in ("iou", "ptiou"):
        raise ValueError(f"mode must be 'iou' or 'ptiou'; got {mode!r}")
    scale = normalized_scale if is_normalized else 1
    return _detection.npu_iou(boxes2.float() * scale, boxes1.float() * scale)


def npu_fast_condition_index_put(x: Tensor, condition: Tensor, value: float) -> Tensor:
    return torch.where(condition, value, x).to(x.dtype)


class ROIAlign(nn.Module):
    """Unlike torchvision's, it is aligned by default."""

    def __init__(
        self,
        output_size: tuple[int, int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = True,
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input_tensor: Tensor, rois: Tensor) -> Tensor:
        height, width = self.output_size
        mode = 2 if self.aligned else 0
        return _detection.npu_roi_align(
            input_tensor.float(), rois, self.spatial_scale, height, width, self.sampling_ratio, mode
        )


class NpuPreGenDropout(nn.Dropout):
    """On an NPU its masks are drawn ahead, on another stream. Here it is torch's dropout."""

    def __init__(self, p: float, module_name: str | None = None) -> None:
        super().__init__(p)
        self.module_name = module_name

    @classmethod
    def enable_dropout_ensemble(cls, model: nn.Module) -> None:
        """There are no masks to draw ahead."""


class Prefetcher:
    """Moves each (input, target) of `loader` to the device, on the current stream."""

    def __init__(self, loader: Iterable[Any], stream: Any = None) -> None:
        self.loader = iter(loader)

    def next(self) -> tuple[Any, ...]:
        """Returns (None, None) after the last batch."""
        batch = next(self.loader, None)
        if batch is None:
            return None, None
        return tuple(tensor.npu(non_blocking=True) for tensor in batch)


_FUNCTIONS = {"npu_iou": npu_iou, "npu_ptiou": npu_iou}
_INDEXING = {"npu_fast_condition_index_put": npu_fast_condition_index_put}
_MODULES = {
    "NpuPreGenDropout": NpuPreGenDropout,
    "Prefetcher": Prefetcher,
    "ROIAlign": ROIAlign,
    # They differ from torch's only in counting their batches in int32.
    **{f"FastBatchNorm{n}d": getattr(nn, f"BatchNorm{n}d") for n in (1, 2, 3)},
}

CONTENTS: dict[str, dict[str, Any]] = {
    "torch_npu.contrib": {**_FUNCTIONS, **_INDEXING, **_MODULES},
    "torch_npu.contrib.function": {**_FUNCTIONS, **_INDEXING},
    "torch_npu.contrib.function.index_op": _INDEXING,
    "torch_npu.contrib.module": _MODULES,
    "torch_npu.contrib.module.prefetcher": {"Prefetcher": Prefetcher},
}
