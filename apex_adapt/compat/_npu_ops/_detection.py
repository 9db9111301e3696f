"""The ops of object detection. A box is (x0, y0, x1, y1).

RoIAlign, NMS and deformable convolution are torchvision's, which is imported when they are called.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.autograd.functional import vjp
from torch.nn import functional as F

from ._refusal import refuse

__all__ = [
    "npu_batch_nms",
    "npu_bounding_box_decode",
    "npu_bounding_box_encode",
    "npu_deformable_conv2d",
    "npu_deformable_conv2dbk",
    "npu_iou",
    "npu_nms_with_mask",
    "npu_ptiou",
    "npu_random_choice_with_mask",
    "npu_roi_align",
    "npu_roi_alignbk",
]

_SIDE_EPS = 0.01  # CANN adds it to each side of a box, but not of an intersection.


def npu_iou(bboxes: Tensor, gtboxes: Tensor, mode: int = 0) -> Tensor:
    """[gtboxes, bboxes]: the intersection over the union, or in mode 1 over the gtbox's area."""
    boxes, truths = _wide(bboxes)[None], _wide(gtboxes)[:, None]
    starts = torch.maximum(boxes[..., :2], truths[..., :2])
    ends = torch.minimum(boxes[..., 2:], truths[..., 2:])
    intersection = (ends - starts).clamp(min=0).prod(-1)
    whole = _area(truths) if mode == 1 else _area(truths) + _area(boxes) - intersection
    return (intersection / whole).to(bboxes.dtype)


npu_ptiou = npu_iou


def npu_bounding_box_encode(
    anchor_box: Tensor,
    ground_truth_box: Tensor,
    means0: float,
    means1: float,
    means2: float,
    means3: float,
    stds0: float,
    stds1: float,
    stds2: float,
    stds3: float,
) -> Tensor:
    """R-CNN's deltas: the centre's shift over the size, and the log of the sizes' ratio."""
    (centre, size), (true_centre, true_size) = map(_centre_and_size, (anchor_box, ground_truth_box))
    deltas = torch.cat([(true_centre - centre) / size, (true_size / size).log()], -1)
    means = deltas.new_tensor([means0, means1, means2, means3])
    stds = deltas.new_tensor([stds0, stds1, stds2, stds3])
    return ((deltas - means) / stds).to(anchor_box.dtype)


def npu_bounding_box_decode(
    rois: Tensor,
    deltas: Tensor,
    means0: float,
    means1: float,
    means2: float,
    means3: float,
    stds0: float,
    stds1: float,
    stds2: float,
    stds3: float,
    max_shape: Sequence[int],
    wh_ratio_clip: float,
) -> Tensor:
    """The inverse of the encoding, clamped to an image whose (height, width) is `max_shape`."""
    centre, size = _centre_and_size(rois)
    means = centre.new_tensor([means0, means1, means2, means3])
    stds = centre.new_tensor([stds0, stds1, stds2, stds3])
    shift, log_ratio = (deltas * stds + means).chunk(2, -1)
    limit = abs(math.log(wh_ratio_clip))
    centre = centre + shift * size
    reach = (size * log_ratio.clamp(-limit, limit).exp() - 1) / 2
    height, width = max_shape[:2]
    last_pixel = centre.new_tensor([width - 1, height - 1] * 2)
    boxes = torch.cat([centre - reach, centre + reach], -1)
    return boxes.clamp(min=0).minimum(last_pixel).to(rois.dtype)


def npu_random_choice_with_mask(
    x: Tensor, count: int = 256, seed: int = 0, seed2: int = 0
) -> tuple[Tensor, Tensor]:
    """`count` shuffled indices of True elements, and which of those rows are not padding."""
    indices = x.nonzero().int()
    count = count or len(indices)
    generator = _seeded_generator(seed, seed2) if seed or seed2 else None
    order = torch.randperm(len(indices), generator=generator, device="cpu")
    chosen = indices[order[:count].to(x.device)]
    return _padded(chosen, count), torch.arange(count, device=x.device) < len(chosen)


def npu_nms_with_mask(input: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Takes boxes with their score last. Returns them, their indices, and 1 for each survivor."""
    boxes, scores = _wide(input[:, :4]), _wide(input[:, 4])
    survivors = _torchvision("npu_nms_with_mask").nms(boxes, scores, iou_threshold)
    mask = input.new_zeros(len(input), dtype=torch.uint8).index_fill_(0, survivors, 1)
    indices = torch.arange(len(input), dtype=torch.int32, device=input.device)
    return input[:, :5].clone(), indices, mask


def npu_batch_nms(
    input: Tensor,
    scores: Tensor,
    score_threshold: float,
    iou_threshold: float,
    max_size_per_class: int,
    max_total_size: int,
    change_coordinate_frame: bool = False,
    transpose_box: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """NMS within each class of each image, of boxes [B, N, 1 or C, 4] with scores [B, N, C].

    Returns each image's best boxes, their scores and classes, padded with zeros, and their count.
    """
    if change_coordinate_frame or transpose_box:
        raise refuse(
            "npu_batch_nms",
            "change_coordinate_frame or transpose_box",
            "Pass boxes as [batch, boxes, 1 or classes, 4], and normalize the result yourself.",
        )
    batched_nms = _torchvision("npu_batch_nms").batched_nms
    detections, counts = [], []
    for image_boxes, image_scores in zip(_wide(input).expand(*scores.shape, 4), _wide(scores)):
        anchors, classes = (image_scores > score_threshold).nonzero(as_tuple=True)
        boxes, confidences = image_boxes[anchors, classes], image_scores[anchors, classes]
        # The boxes move to the positive quadrant, since torchvision parts classes by an offset.
        origin = boxes.min() if len(boxes) else 0
        best = batched_nms(boxes - origin, confidences, classes, iou_threshold)
        best = best[_rank_in_class(classes[best]) < max_size_per_class][:max_total_size]
        found = torch.column_stack([boxes[best], confidences[best], classes[best]])
        detections.append(_padded(found, max_total_size))
        counts.append(len(best))
    table = torch.stack(detections).to(input.dtype)
    columns = (table[..., part].contiguous() for part in (slice(4), 4, 5))
    return (*columns, input.new_tensor(counts, dtype=torch.int32))  # type: ignore[return-value]


def npu_roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sample_num: int,
    roi_end_mode: int,
) -> Tensor:
    """Each row of `rois` is an image's index and a box.

    Mode 0 takes the boxes as they are, mode 1 includes their last pixel, and modes 2 and 3 are
    torchvision's `aligned`.
    """
    if roi_end_mode not in range(4):
        raise ValueError(f"roi_end_mode must be 0, 1, 2 or 3; got {roi_end_mode}")
    features = _wide(input)
    rois = rois.to(features.dtype)
    if roi_end_mode == 1:
        rois = torch.cat([rois[:, :3], rois[:, 3:] + 1], 1)
    pooled = _torchvision("npu_roi_align").roi_align(
        features, rois, (pooled_height, pooled_width), spatial_scale, sample_num, roi_end_mode > 1
    )
    return pooled.to(input.dtype)


def npu_roi_alignbk(
    input: Tensor,
    rois: Tensor,
    xdiff_shape: Sequence[int],
    pooled_width: int,
    pooled_height: int,
    spatial_scale: float,
    sample_num: int,
    roi_end_mode: int | None = None,
) -> Tensor:
    """The gradient of `npu_roi_align`'s features, given that of its result as `input`."""
    if input.shape[2:] != (pooled_height, pooled_width):
        raise ValueError(
            f"the gradient has shape {tuple(input.shape)}, but pooled_width is {pooled_width} and "
            f"pooled_height is {pooled_height}. Unlike npu_roi_align, this takes the width first."
        )
    mode = 1 if roi_end_mode is None else roi_end_mode

    def pool(x: Tensor) -> Tensor:
        return npu_roi_align(x, rois, spatial_scale, pooled_height, pooled_width, sample_num, mode)

    return vjp(pool, input.new_zeros(tuple(xdiff_shape)), input)[1]


def npu_deformable_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> tuple[Tensor, None]:
    """The channels of `offset` are every x shift, then every y shift, then every mask value.

    `stride` and `dilation` are per axis of NCHW, and `padding` is top, bottom, left, right.
    """
    if not modulated:
        raise ValueError("modulated must be True, as on the NPU. Pass a mask of ones instead.")
    taps = deformable_groups * math.prod(kernel_size)
    if offset.shape[1] != 3 * taps or input.shape[1] != groups * weight.shape[1]:
        raise ValueError(
            f"offset must have 3 * deformable_groups * kernel area = {3 * taps} channels, and "
            f"input {groups * weight.shape[1]}; got {offset.shape[1]} and {input.shape[1]}"
        )
    x_shift, y_shift, mask = offset.chunk(3, 1)
    top, bottom, left, right = padding
    output = _torchvision("npu_deformable_conv2d").deform_conv2d(
        F.pad(input, (left, right, top, bottom)),
        torch.stack([y_shift, x_shift], 2).flatten(1, 2),
        weight,
        bias,
        stride=tuple(stride[2:]),
        dilation=tuple(dilation[2:]),
        mask=mask,
    )
    return output, None


def npu_deformable_conv2dbk(
    input: Tensor,
    grad_output: Tensor,
    offset_out: Tensor | None,
    weight: Tensor,
    offset: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> tuple[Tensor, ...]:
    """The gradients of input, weight, offset and bias. The samples, `offset_out`, are redone."""
    options = (kernel_size, stride, padding, dilation, groups, deformable_groups, modulated)

    def convolve(input: Tensor, weight: Tensor, offset: Tensor, bias: Tensor) -> Tensor:
        return npu_deformable_conv2d(input, weight, offset, bias, *options)[0]

    return tuple(
        vjp(convolve, (input, weight, offset, weight.new_zeros(len(weight))), grad_output)[1]
    )


def _torchvision(op: str) -> Any:
    try:
        from torchvision import ops
    except (ImportError, RuntimeError) as error:  # One built for another torch raises the latter.
        raise ImportError(
            f"off an NPU, torch_npu.{op} needs torchvision, which does not import ({error}). "
            f"Install the torchvision that matches torch {torch.__version__}."
        ) from error
    return ops


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2] + _SIDE_EPS).prod(-1)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """A size counts both the first pixel and the last."""
    start, end = _wide(boxes).chunk(2, -1)
    return (start + end) / 2, end - start + 1


def _rank_in_class(classes: Tensor) -> Tensor:
    """For each entry, how many earlier ones have its class."""
    grouped, order = classes.sort(stable=True)
    ranks = torch.arange(len(classes), device=classes.device) - torch.searchsorted(grouped, grouped)
    return ranks[order.argsort()]


def _padded(rows: Tensor, count: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, count - len(rows)))


@lru_cache(maxsize=None)
def _seeded_generator(seed: int, seed2: int) -> torch.Generator:
    """Calls with the same seeds continue one sequence, which is the same in every run."""
    return torch.Generator().manual_seed(hash((seed, seed2)))
