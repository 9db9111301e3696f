"""`npu_fusion_attention`, against the formula of its documentation in float64."""

import pytest
import torch
from torch.testing import assert_close

from apex_adapt.compat._npu_ops import OPS

attention = OPS["npu_fusion_attention"]
TRIANGLE = torch.ones(64, 64, dtype=torch.bool).triu(1)  # it stands for the fixed 2048 by 2048
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


def inputs(queries=5, keys=7, key_heads=2, batch=2):
    shapes = [(batch, 4, queries, 8), (batch, key_heads, keys, 8), (batch, key_heads, keys, 6)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def formula(query, key, value, scale=1.0, hides=lambda i, j: False, bias=0):
    key, value = (x[:, torch.arange(4) // (4 // x.shape[1])] for x in (key, value))
    hidden = [[bool(hides(i, j)) for j in range(key.shape[2])] for i in range(query.shape[2])]
    scores = scale * (query @ key.mT + bias)
    return scores.masked_fill(torch.tensor(hidden), -torch.inf).softmax(-1) @ value


def assert_same_with_gradients(result, expected, leaves):
    slope = torch.randn_like(expected)
    assert_close(*([y, *torch.autograd.grad(y, leaves, slope)] for y in (result, expected)))


@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_attends_with_a_scale_of_one(layout, key_heads):
    leaves, laid_out = inputs(key_heads=key_heads), LAYOUTS[layout]
    result = attention(*map(laid_out, leaves), 4, layout)[0]
    assert result.is_contiguous()
    assert_same_with_gradients(result, laid_out(formula(*leaves)), leaves)


@pytest.mark.parametrize("queries", [5, 7])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(
    ("options", "hides"),
    [
        ({"sparse_mode": 2}, lambda i, j, extra: j > i),
        ({"sparse_mode": 3}, lambda i, j, extra: j > i + extra),
        ({"sparse_mode": 4, "next_tockens": 0}, lambda i, j, extra: j > i + extra),
        (
            {"sparse_mode": 4, "pre_tockens": 2, "next_tockens": 1},
            lambda i, j, extra: not -2 <= j - i - extra <= 1,
        ),
        ({"sparse_mode": 3, "atten_mask": None}, lambda i, j, extra: False),
    ],
)
def test_a_sparse_mode_hides_its_keys(options, hides, with_bias, queries):
    leaves, bias = inputs(queries), torch.randn(1, 4, queries, 7).double().requires_grad_()
    options = {"atten_mask": TRIANGLE, "pse": bias if with_bias else None, **options}
    result = attention(*leaves, 4, "BNSD", scale=0.3, **options)[0]
    expected = formula(*leaves, 0.3, lambda i, j: hides(i, j, 7 - queries), bias * with_bias)
    assert_same_with_gradients(result, expected, leaves + [bias] * with_bias)


@pytest.mark.parametrize(("mode", "dtype"), [(0, torch.bool), (1, torch.uint8), (5, torch.bool)])
def test_true_in_a_whole_mask_hides_a_key(mode, dtype):
    leaves, mask = inputs(), (torch.arange(35).view(5, 7) % 3 == 0).to(dtype)
    result = attention(*leaves, 4, "BNSD", atten_mask=mask, sparse_mode=mode)[0]
    assert_same_with_gradients(result, formula(*leaves, hides=lambda i, j: mask[i, j]), leaves)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="SDPA shares no heads")
@pytest.mark.parametrize(
    ("mode", "dtype", "is_flash"),
    [(2, torch.bfloat16, True), (2, torch.float32, False), (0, torch.bfloat16, False)],
)
def test_off_the_cpu_a_call_suits_one_of_the_fused_kernels(mode, dtype, is_flash, monkeypatch):
    """The flash kernel takes grouped heads, and the efficient one a mask or fp32."""
    calls = []

    def sdpa(query, key, value, mask, *options, scale, enable_gqa=False):
        calls.append((key.shape[1], enable_gqa, mask is None))
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
    leaves = (x.to("meta", dtype) for x in inputs())
    attention(*leaves, 4, "BNSD", atten_mask=TRIANGLE.to("meta"), sparse_mode=mode)
    assert calls == [(2 if is_flash else 4, is_flash, mode == 2)]


def test_packed_sequences_attend_apart():
    query, key, value = leaves = inputs(queries=8, keys=9, batch=1)
    ends = {"actual_seq_qlen": [2, 2, 7, 0], "actual_seq_kvlen": [3, 3, 9, 0]}
    packed = [x[0].transpose(0, 1) for x in leaves]
    result = attention(*packed, 4, "TND", atten_mask=TRIANGLE, sparse_mode=3, **ends)[0]
    parts = [
        formula(query[:, :, rows], key[:, :, keys], value[:, :, keys], 1, lambda i, j: j > i + 1)
        for rows, keys in [(slice(2), slice(3)), (slice(2, 7), slice(3, 9))]
    ]
    expected = torch.cat([*parts, query.new_zeros(1, 4, 1, 6)], 2)[0].transpose(0, 1)
    assert_same_with_gradients(result, expected, leaves)


def test_keep_prob_is_the_share_of_weights_that_dropout_keeps():
    zeros = torch.zeros(8, 4, 32, 32)
    weights = attention(zeros, zeros, torch.eye(32).expand_as(zeros), 4, "BNSD", keep_prob=0.8)[0]
    assert (weights != 0).float().mean().item() == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparse_mode": 6}, "sparse_mode=6 runs only on an NPU"),
        ({"sink": torch.ones(4)}, "sink"),
        ({"pse": torch.ones(1, 4, 2, 7)}, "a compressed pse"),
        ({"input_layout": "NBSD"}, "must be TND, BNSD"),
        ({"input_layout": "BSND"}, "head_num is 4, but in this layout the query has 5 heads"),
        ({"input_layout": "TND"}, "needs actual_seq_qlen"),
    ],
)
def test_what_has_no_portable_form_is_named(options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        attention(*inputs(), **{"head_num": 4, "input_layout": "BNSD", **options})
