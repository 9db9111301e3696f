"""The portable ops that call torchvision, against loops and plain convolutions."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from apex_adapt.compat._npu_ops import OPS, contrib


def random_boxes(*shape):
    starts = torch.rand(*shape, 2) * 10 - 8
    return torch.cat([starts, starts + 3 + torch.rand(*shape, 2) * 5], -1)


def iou(a, b):
    common = (a[2:].minimum(b[2:]) - a[:2].maximum(b[:2])).clamp(min=0).prod()
    return common / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - common)


def greedy_nms(boxes, scores, threshold):
    kept = []
    for index in scores.argsort(descending=True).tolist():
        if all(iou(boxes[index], boxes[other]) <= threshold for other in kept):
            kept.append(index)
    return kept


def test_nms_marks_the_survivors_in_any_order_of_scores():
    rows = torch.cat([random_boxes(30), torch.rand(30, 4)], 1)
    boxes, indices, mask = OPS["npu_nms_with_mask"](rows, 0.3)
    assert (boxes.equal(rows[:, :5]), indices.tolist()) == (True, list(range(30)))
    assert mask.nonzero().flatten().tolist() == sorted(greedy_nms(rows[:, :4], rows[:, 4], 0.3))


@pytest.mark.parametrize(("boxes_per_anchor", "total"), [(1, 5), (3, 12)])
def test_batch_nms_keeps_the_best_of_each_class_and_then_of_the_image(boxes_per_anchor, total):
    boxes, scores = random_boxes(3, 20, boxes_per_anchor), torch.rand(3, 20, 3)
    scores[2] = 0  # an image without a detection
    results = OPS["npu_batch_nms"](boxes, scores, 0.4, 0.2, 3, total)
    for image, (found, confidences, classes, count) in enumerate(zip(*results)):
        rows = []
        for kind in range(3):
            of_class, rated = boxes[image, :, kind % boxes_per_anchor], scores[image, :, kind]
            kept = [index for index in greedy_nms(of_class, rated, 0.2) if rated[index] > 0.4]
            rows += [[rated[index].item(), kind, *of_class[index].tolist()] for index in kept[:3]]
        rows = sorted(rows, reverse=True)[:total]
        assert count == len(rows)
        expected = torch.tensor(rows + [[0.0] * 6] * (total - len(rows)))
        assert_close(torch.column_stack([confidences, classes, found]), expected)


@pytest.mark.parametrize(
    ("mode", "box"),
    [(0, [-2, -2, 22, 22]), (1, [-2, -2, 21, 21]), (2, [0, 0, 24, 24]), (3, [0, 0, 24, 24])],
)
def test_roi_align_gives_the_documented_values_in_each_mode(mode, box):
    """Each box is the whole image, in its mode's convention."""
    x = torch.arange(1.0, 37).view(1, 1, 6, 6).half()
    pooled = OPS["npu_roi_align"](x, torch.tensor([[0, *box]]), 0.25, 3, 3, 2, mode)
    expected = [[4.5, 6.5, 8.5], [16.5, 18.5, 20.5], [28.5, 30.5, 32.5]]
    assert (pooled.dtype, pooled[0, 0].tolist()) == (torch.float16, expected)
    if mode != 1:
        module = contrib.ROIAlign((3, 3), 0.25, 2, aligned=mode > 0)
        assert module(x, torch.tensor([[0, *box]]))[0, 0].tolist() == expected


@pytest.mark.parametrize("mode", [0, None, 2])
def test_roi_aligns_backward_op_is_its_gradient_and_takes_the_width_first(mode):
    x, rois = torch.randn(2, 3, 8, 9).requires_grad_(), torch.tensor([[1, 1, 2, 12, 9.0]])
    pooled = OPS["npu_roi_align"](x, rois, 0.5, 2, 3, 0, 1 if mode is None else mode)
    slope = torch.randn_like(pooled)
    with torch.no_grad():  # as in the backward of a script's own Function
        grad = OPS["npu_roi_alignbk"](slope, rois, x.shape, 3, 2, 0.5, 0, mode)
    assert_close(grad, torch.autograd.grad(pooled, x, slope)[0])
    with pytest.raises(ValueError, match="takes the width first"):
        OPS["npu_roi_alignbk"](slope, rois, x.shape, 2, 3, 0.5, 0, mode)


def test_a_deformable_convolution_takes_x_shifts_then_y_shifts_then_masks():
    x, weight, bias = (torch.randn(s).requires_grad_() for s in [(2, 4, 9, 8), (6, 2, 3, 2), 6])
    # The first deformable group looks one pixel right, and the second one pixel down, at half gain.
    x.data[..., 0], x.data[..., 0, :] = 0, 0  # so that rolling brings in zeros
    right, down = x[:, :2].roll(-1, 3), x[:, 2:].roll(-1, 2)
    seen = F.pad(torch.cat([right, down / 2], 1), (2, 0, 0, 1))
    expected = F.conv2d(seen, weight, bias, stride=(2, 1), dilation=(1, 2), groups=2)
    per_group = torch.tensor([1, 0, 0, 1, 1, 0.5]).repeat_interleave(6)
    offset = per_group[:, None, None].expand(2, -1, *expected.shape[2:]).clone().requires_grad_()

    options = ([3, 2], [1, 1, 2, 1], [0, 1, 2, 0], [1, 1, 1, 2], 2, 2)
    result, samples = OPS["npu_deformable_conv2d"](x, weight, offset, bias, *options)
    assert_close(result, expected)
    slope = torch.randn_like(result)
    with torch.no_grad():
        grads = OPS["npu_deformable_conv2dbk"](x, slope, samples, weight, offset, *options)
    assert_close(grads, torch.autograd.grad(result, [x, weight, offset, bias], slope))
