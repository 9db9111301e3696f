"""The portable ops that need no torchvision, against formulas."""

import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from apex_adapt.compat._npu_ops import OPS
from tests.compat.npu_ops.cases import CASES, ROTARY_TABLES


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name())
        return op(*args, **kwargs or {})


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_an_op_and_its_gradients_follow_the_formula(case):
    arguments = case.arguments()
    leaves = [x.requires_grad_() for x in arguments if torch.is_tensor(x) and x.is_floating_point()]
    results, expected = as_tuple(OPS[case.op](*arguments)), as_tuple(case.formula(*arguments))
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected):
        if wanted is not None:
            assert_close(result, wanted, rtol=1e-4, atol=1e-4)
        if torch.is_tensor(wanted):
            assert result.is_contiguous()  # as on the NPU, since scripts call `view` on it
        if torch.is_tensor(wanted) and wanted.requires_grad:
            slope = torch.randn_like(wanted)
            options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
            grads = [torch.autograd.grad(y, leaves, slope, **options) for y in (result, wanted)]
            assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("op", "layer"),
    [
        ("npu_add_rms_norm", "add_norm"),
        ("npu_gemma_rms_norm", "norm"),
        ("npu_geglu", "gated"),
        ("npu_rms_norm", "norm"),
        ("npu_scaled_masked_softmax", "softmax"),
        ("npu_swiglu", "gated"),
    ],
)
def test_a_language_models_op_runs_our_fused_layer(op, layer):
    case = next(case for case in CASES if case.op == op)
    with Recorder() as recorder:
        OPS[op](*case.arguments())
    assert f"apex_adapt::{layer}" in recorder.names


@pytest.mark.parametrize("shape", ROTARY_TABLES)
def test_rotary_tables_that_the_heads_share_take_the_fused_layer(shape):
    x, (cos, sin) = torch.randn(2, 3, 5, 8).requires_grad_(), torch.randn(2, *shape)
    fused = OPS["npu_rotary_mul"](x, cos, sin)
    with Recorder() as recorder:
        OPS["npu_rotary_mul"](x, cos, sin)
    assert "apex_adapt::rotary_qk" in recorder.names
    plain, slope = OPS["npu_rotary_mul"](x, cos.requires_grad_(), sin), torch.randn_like(x)
    assert_close(*((y, *torch.autograd.grad(y, x, slope)) for y in (fused, plain)))


def test_each_mask_of_a_strided_slice_is_about_one_entry():
    x = torch.randn(3, 4, 5, 6)
    masks = dict(shrink_axis_mask=1, new_axis_mask=2, ellipsis_mask=4, begin_mask=8, end_mask=16)
    result = OPS["npu_indexing"](x, [1, 0, 0, 2, 1], [2, 0, 0, 4, 2], [1, 1, 1, 1, 2], **masks)
    assert_close(result, x[1, None, ..., :4, 1::2])
    assert result.data_ptr() != x[1].data_ptr()


def test_decoding_boxes_undoes_encoding_them():
    starts = torch.rand(2, 9, 2) * 20
    anchors, truths = torch.cat([starts, starts + 5 + torch.rand(2, 9, 2) * 20], -1)
    statistics = (0.1, -0.2, 0.3, 0.05, 0.1, 0.3, 0.2, 0.5)
    deltas = OPS["npu_bounding_box_encode"](anchors, truths, *statistics)
    decoded = OPS["npu_bounding_box_decode"](anchors, deltas, *statistics, (20, 30), 0.001)
    assert_close(decoded, truths.minimum(torch.tensor([29, 19, 29, 19])), rtol=0, atol=1e-4)


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_a_dropout_mask_has_a_bit_for_each_element(p):
    x = torch.ones(100, 101)
    mask = OPS["npu_dropout_gen_mask"](x.shape, p, dtype=torch.float16)
    assert (mask.dtype, mask.shape) == (torch.uint8, (10_112 // 8,))
    seeded = OPS["npu_dropoutV2"](x, torch.ones(1), p)[0]
    for dropped in (OPS["npu_dropout_do_mask"](x, mask, p)[0], seeded):
        assert (dropped == 0).float().mean().item() == pytest.approx(p, abs=0.02)
        assert dropped.max().item() == pytest.approx(1 / (1 - p) if p < 1 else 0)


def test_a_random_choice_is_among_the_true_elements():
    choose, x = OPS["npu_random_choice_with_mask"], torch.arange(60).view(6, 10) % 2 == 0
    everyone = x.nonzero().tolist()
    for count, valid in [(7, 7), (40, 30), (0, 30)]:
        rows, mask = choose(x, count, 1, 2)
        assert mask.tolist() == [True] * valid + [False] * (count - valid)
        chosen = rows[mask].tolist()
        assert len({tuple(row) for row in chosen if row in everyone}) == valid
        assert chosen != everyone[:valid]


@pytest.mark.parametrize(
    ("max_norm", "norm", "step_size", "mode", "clip", "rate"),
    [
        (2, 4, 9, 0, 0.25, 0.1),
        (2, 0.5, None, 0, 1, 0.1),
        (-1, 4, None, 0, 1, 0.1),
        (2, 4, 0.3, 1, 1, 0.3),
    ],
)
def test_berts_adam_follows_canns_formula(max_norm, norm, step_size, mode, clip, rate):
    weight, mean, variance, grad = torch.rand(4, 5).double()
    new_mean = 0.8 * mean + 0.2 * clip * grad
    new_variance = 0.9 * variance + 0.1 * (clip * grad) ** 2
    new_weight = weight - rate * new_mean / (new_variance.sqrt() + 0.01) - 0.1 * 0.5 * weight
    options = (max_norm, norm, 0.5, step_size, mode)
    OPS["npu_bert_apply_adam"](0.1, 0.8, 0.9, 0.01, grad, *options, out=(weight, mean, variance))
    assert_close([weight, mean, variance], [new_weight, new_mean, new_variance])


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("npu_one_hot", (10,), "number of classes as depth"),
        ("npu_pad", ([1] * 6,), "6 entries, but input has 2 axes"),
        ("npu_indexing", ([1], [0], [-1]), "negative stride runs only on an NPU. Use torch.flip"),
        ("npu_indexing", ([1], [0, 1], [1]), "differ in length"),
        ("npu_dropout_do_mask", (torch.ones(1, dtype=torch.uint8), 0.1), "each of the input's 16"),
        ("npu_dropoutV2", (None, 1.5), "between 0 and 1"),
        ("npu_batch_nms", (None, 0, 0, 1, 1, True), "change_coordinate_frame"),
        ("npu_roi_align", (None, 1, 2, 2, 0, 4), "0, 1, 2 or 3"),
    ],
)
def test_what_an_op_cannot_do_is_named(op, arguments, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        OPS[op](torch.ones(4, 4), *arguments)


def test_without_torchvision_its_ops_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ImportError, match="npu_nms_with_mask needs torchvision"):
        OPS["npu_nms_with_mask"](torch.ones(1, 5), 0.5)
