"""A call of each portable op, with its result by a formula of plain torch or the vendor's docs.

The arguments are made by a function, so that a test can have them on any device.
"""

import math
from typing import Any, Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import randn, tensor


class Case(NamedTuple):
    op: str
    arguments: Callable[[], tuple]
    formula: Callable[..., Any]
    """Takes the arguments, and gives the op's result. None stands for one that is not compared."""


def _hidden(*shape):
    mask = torch.rand(shape) < 0.3
    mask[..., 1, :] = True  # a row that hides every key
    return mask


def _rms(x, gamma, eps):
    axes = tuple(range(-gamma.dim(), 0))
    return x * (x.square().mean(axes, keepdim=True) + eps).rsqrt() * gamma


def _rotary(x, cos, sin, mode="half"):
    """As a product with the matrix that takes each pair (a, b) to (-b, a)."""
    quarter_turn, pairs = tensor([[0.0, 1], [-1, 0]]), torch.eye(x.shape[-1] // 2)
    turn = quarter_turn.kron(pairs) if mode == "half" else pairs.kron(quarter_turn)
    return x * cos + x @ turn * sin


def _rotary_case(table_shape, *mode):
    return Case(
        "npu_rotary_mul", lambda: (randn(2, 3, 5, 8), *randn(2, *table_shape), *mode), _rotary
    )


def _one_hot(labels, axis, depth, on, off):
    rows = [[on if label == k else off for k in range(depth)] for label in labels.tolist()]
    return tensor(rows)


def _padded(x, paddings):
    result = x.new_zeros(3, 7, 4)
    result[1:, 3:6] = x
    return result


def _keeps(mask, shape):
    bits = [byte >> bit & 1 for byte in mask.tolist() for bit in range(8)]
    return tensor(bits[: math.prod(shape)]).view(shape)


def _boxes(*rows):
    return tensor(rows, dtype=torch.float32)


ROTARY_TABLES = [(1, 1, 5, 8), (2, 1, 5, 8), (1, 3, 1, 8), (2, 3, 1, 8), (2, 1, 1, 8)]
_ROIS = ((1, 2, 3, 4), (3, 4, 5, 6))

CASES = [
    Case("fast_gelu", lambda: (randn(3, 4),), lambda x: x / (1 + (-1.702 * x).exp())),
    Case("npu_fast_gelu", lambda: (torch.ones(1),), lambda x: tensor([0.845796])),
    Case("npu_gelu", lambda: (randn(5),), lambda x: x * (1 + (x / 2**0.5).erf()) / 2),
    Case("npu_mish", lambda: (randn(5),), lambda x: x * x.exp().log1p().tanh()),
    Case("npu_silu", lambda: (randn(5),), lambda x: x * x.sigmoid()),
    Case("npu_linear", lambda: (randn(4, 6), randn(3, 6), randn(3)), lambda x, w, b: x @ w.T + b),
    Case("npu_bmmV2", lambda: (randn(2, 3, 4), randn(2, 4, 5), []), lambda a, b, _: a.bmm(b)),
    Case(
        "npu_bmmV2",
        lambda: (randn(2, 3, 4), randn(2, 4, 5), [3, 5]),
        lambda a, b, _: torch.einsum("bik,bkj->ij", a, b),
    ),
    Case("npu_transpose", lambda: (randn(2, 3, 4), (2, 0, 1)), lambda x, _: x.movedim(2, 0)),
    Case(
        "npu_confusion_transpose",
        lambda: (randn(2, 3, 4), (0, 2, 1, 3), (2, 3, 2, 2), False),
        lambda x, *_: x.view(2, 3, 2, 2).transpose(1, 2),
    ),
    Case(
        "npu_confusion_transpose",
        lambda: (randn(2, 3, 4), (1, 0, 2), (3, 8), True),
        lambda x, *_: torch.cat(list(x), 1),
    ),
    Case("npu_one_hot", lambda: (tensor([5, 3, 0, -1]).int(), -1, 5, 0.9, 0.02), _one_hot),
    Case(
        "npu_softmax_cross_entropy_with_logits",
        lambda: (randn(4, 6), torch.rand(4, 6)),
        lambda x, labels: F.cross_entropy(x, labels, reduction="none"),
    ),
    Case("npu_max", lambda: (randn(3, 4), 1), lambda x, _: (x.amax(1), x.argmax(1).int())),
    Case(
        "npu_min",
        lambda: (randn(3, 4), 0, True),
        lambda x, *_: (x.amin(0)[None], x.argmin(0)[None].int()),
    ),
    Case("npu_pad", lambda: (randn(2, 3, 4), [1, 0, 3, 1]), _padded),
    Case("npu_indexing", lambda: (randn(5, 6), [1, 0], [4, 6], [1, 2]), lambda x, *_: x[1:4, ::2]),
    Case("npu_dtype_cast", lambda: (randn(3), torch.float16), lambda x, _: x.half()),
    Case("npu_format_cast", lambda: (randn(3, 2), 2), lambda x, _: x),
    Case("get_npu_format", lambda: (randn(3, 2),), lambda x: 2),
    Case("get_storage_size", lambda: (randn(3, 2),), lambda x: 6),
    Case(
        "npu_dropout_do_mask",
        lambda: (randn(3, 7), torch.randint(256, (16,), dtype=torch.uint8), 0.2),
        lambda x, mask, p: (x * _keeps(mask, x.shape) / 0.8, mask),
    ),
    Case(
        "npu_dropout_with_add_softmax",
        lambda: (randn(1, 2, 3, 4), randn(1, 2, 3, 4), 0.5, 0.0, -1),
        lambda x, bias, *_: (None, *[(x / 2 + bias).softmax(-1)] * 2),
    ),
    Case(
        "npu_rms_norm",
        lambda: (randn(2, 3, 8), randn(3, 8), 0.1),
        lambda *arguments: (_rms(*arguments), None),
    ),
    Case(
        "npu_gemma_rms_norm",
        lambda: (randn(3, 8), randn(8), 0.1),
        lambda x, gamma, eps: (_rms(x, 1 + gamma, eps), None),
    ),
    Case(
        "npu_add_rms_norm",
        lambda: (randn(2, 3, 8), randn(2, 3, 8), randn(8), 0.1),
        lambda a, b, gamma, eps: (_rms(a + b, gamma, eps), None, a + b),
    ),
    Case(
        "npu_add_layer_norm",
        lambda: (randn(3, 8), randn(3, 8), randn(8), randn(8), 0.1, True),
        lambda a, b, *rest: (F.layer_norm(a + b, [8], *rest[:3]), None, None, a + b),
    ),
    Case("npu_swiglu", lambda: (randn(3, 8),), lambda x: F.silu(x[:, :4]) * x[:, 4:]),
    Case("npu_swiglu", lambda: (randn(4, 3), 0), lambda x, _: F.silu(x[:2]) * x[2:]),
    Case(
        "npu_geglu",
        lambda: (randn(3, 8),),
        lambda x: (x[:, :4] * F.gelu(x[:, 4:], approximate="tanh"), None),
    ),
    Case(
        "npu_geglu", lambda: (randn(4, 3), 0, 0, True), lambda x, *_: (F.gelu(x[:2]) * x[2:], None)
    ),
    *map(_rotary_case, ROTARY_TABLES),
    _rotary_case((2, 3, 5, 8)),
    _rotary_case((1, 3, 1, 8), "interleave"),
    Case(
        "npu_scaled_masked_softmax",
        lambda: (randn(2, 3, 32, 32), _hidden(32, 32), 0.5),
        lambda x, mask, scale: (x * scale).masked_fill(mask, -10000).softmax(-1),
    ),
    Case(
        "npu_scaled_masked_softmax",
        lambda: (randn(2, 3, 32, 32), _hidden(32, 32), 2, True),
        lambda x, *_: (2 * x - 10000 * torch.ones(32, 32).triu(1)).softmax(-1),
    ),
    # The values of the box ops are those of torch_npu's documentation and tests.
    Case(
        "npu_ptiou",
        lambda: (_boxes((1, 2, 3, 4), (5, 6, 7, 8), (0, 0, 9, 9)), _boxes((1, 2, 3, 4)), 1),
        lambda *_: tensor([[0.9901, 0, 0.9901]]),
    ),
    Case(
        "npu_iou",
        lambda: (_boxes((0, 0, 10, 10), (1, 2, 3, 4)), _boxes((0, 0, 10, 20), (1, 2, 3, 4))),
        lambda *_: tensor([[0.49875, 0.01997], [0.0399, 0.9803]]),
    ),
    Case(
        "npu_bounding_box_encode",
        lambda: (
            _boxes(*_ROIS),
            _boxes((5, 6, 7, 8), (7, 6, 9, 6)),
            0,
            0,
            0,
            0,
            0.1,
            0.1,
            0.2,
            0.2,
        ),
        lambda *_: tensor([[13.3333, 13.3333, 0, 0], [13.3333, 3.3333, 0, 5 * math.log(1 / 3)]]),
    ),
    Case(
        "npu_bounding_box_decode",
        lambda: (
            _boxes(*_ROIS),
            _boxes((5, 6, 7, 8), (7, 8, 9, 6)),
            *[0] * 4,
            *[1] * 4,
            (10, 10),
            0.1,
        ),
        lambda *_: tensor([[2.5, 6.5, 9, 9], [9, 9, 9, 9]]),
    ),
]
