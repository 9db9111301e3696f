"""What the modules and functions add to the ops, whose numbers the conformance suite checks."""

import copy
import enum
import math
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from apex_adapt import amp, layers, optimizers
from apex_adapt.layers import AttnMaskType
from tests.layers.samples import result_and_gradients
from tests.training import backward

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@pytest.mark.parametrize(
    ("module", "shapes"),
    [
        (layers.FusedLayerNorm((2, 3)), {"weight": (2, 3), "bias": (2, 3)}),
        (layers.FusedLayerNorm(3, 1e-5, False), {}),
        (layers.FusedRMSNorm(3), {"weight": (3,)}),
        (layers.MixedFusedLayerNorm(3), {"weight": (3,), "bias": (3,)}),
        (layers.MixedFusedRMSNorm(3), {"weight": (3,)}),
        (layers.FastLayerNorm(3), {"weight": (3,), "bias": (3,)}),
        (layers.FusedDense(2, 3), {"weight": (3, 2), "bias": (3,)}),
        (
            layers.FusedDenseGeluDense(2, 3, 4),
            {"weight1": (3, 2), "bias1": (3,), "weight2": (4, 3), "bias2": (4,)},
        ),
        (
            layers.MLP([2, 3, 4]),
            {"weight_0": (3, 2), "bias_0": (3,), "weight_1": (4, 3), "bias_1": (4,)},
        ),
        (layers.MLP([2, 3], bias=False), {"weight_0": (3, 2)}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_state_has_apexs_keys_in_apexs_order(module, shapes):
    assert [(key, value.shape) for key, value in module.state_dict().items()] == [*shapes.items()]


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (lambda: layers.FusedLayerNorm((3, 5), 0.1), lambda: nn.LayerNorm((3, 5), 0.1)),
        (lambda: layers.FusedLayerNorm(5, 0.1, False, True), lambda: nn.LayerNorm(5, 0.1, False)),
        (lambda: layers.MixedFusedLayerNorm(5, 0.1), lambda: nn.LayerNorm(5, 0.1)),
        (lambda: layers.FastLayerNorm(5, 0.1, True), lambda: nn.LayerNorm(5, 0.1)),
        (lambda: layers.FusedRMSNorm([3, 5], 0.1), lambda: nn.RMSNorm([3, 5], 0.1)),
        (lambda: layers.MixedFusedRMSNorm(5, 0.1), lambda: nn.RMSNorm(5, 0.1)),
        (lambda: layers.FusedDense(5, 4), lambda: nn.Linear(5, 4)),
        (
            lambda: layers.FusedDenseGeluDense(5, 7, 4),
            lambda: nn.Sequential(nn.Linear(5, 7), nn.GELU("tanh"), nn.Linear(7, 4)),
        ),
        (
            lambda: layers.FusedDenseGeluDense(5, 7, 4, bias=False),
            lambda: nn.Sequential(nn.Linear(5, 7, False), nn.GELU("tanh"), nn.Linear(7, 4, False)),
        ),
        (
            lambda: layers.MLP([5, 7, 4]),
            lambda: nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 4), nn.ReLU()),
        ),
        (
            lambda: layers.MLP([5, 4], False, "sigmoid"),
            lambda: nn.Sequential(nn.Linear(5, 4, False), nn.Sigmoid()),
        ),
        (lambda: layers.MLP([5, 4], activation="none"), lambda: nn.Linear(5, 4)),
    ],
)
@pytest.mark.parametrize("batch", [2, 0])
def test_a_module_matches_torchs_in_float64(ours, stock, batch, each_backend, profile_keys):
    profile_keys(strict=True)
    ours, stock, x = ours(), stock().double(), torch.randn(batch, 3, 5, requires_grad=True)
    for mine, theirs in zip(ours.parameters(), stock.parameters()):
        theirs.data.copy_(nn.init.normal_(mine))
    assert_close(
        result_and_gradients(lambda x, *_: ours(x), [x, *ours.parameters()]),
        result_and_gradients(lambda x, *_: stock(x.double()), [x, *stock.parameters()]),
        check_dtype=False,
        rtol=1e-4,
        atol=1e-4,
    )


def test_parameters_start_as_documented():
    norm, mlp = layers.FusedLayerNorm(3), layers.MLP([300, 500])
    assert (norm.weight.tolist(), norm.bias.tolist()) == ([1] * 3, [0] * 3)
    assert mlp.weights[0].std().item() == pytest.approx(math.sqrt(2 / 800), rel=0.02)
    assert mlp.biases[0].std().item() == pytest.approx(math.sqrt(1 / 500), rel=0.1)
    block = layers.FusedDenseGeluDense(100, 400, 300)
    assert [x.abs().max().item() for x in block.parameters()] == pytest.approx(
        [0.1, 0.1, 0.05, 0.05], rel=0.03
    )


def test_attributes_have_apexs_names():
    fast, mlp = layers.FastLayerNorm(2), layers.MLP([2, 3, 4], activation="sigmoid")
    fast.epsilon = 3.0
    assert_close(fast(torch.tensor([-1.0, 1.0])), torch.tensor([-0.5, 0.5]))
    assert (mlp.num_layers, mlp.bias, mlp.activation, len(mlp.weights)) == (2, 1, 2, 2)
    rms = layers.FusedRMSNorm(4)
    assert repr(rms) == "FusedRMSNorm(torch.Size([4]), eps=1e-05, elementwise_affine=True)"
    assert not hasattr(rms, "bias")


def test_a_mixed_norm_takes_only_the_keywords_that_change_nothing():
    norm = layers.MixedFusedLayerNorm(4, bias=True, no_persist_layer_norm=True, dtype=torch.half)
    assert norm.bias.dtype is torch.half
    assert not hasattr(layers.MixedFusedRMSNorm(4, bias=False, sequence_parallel=False), "bias")
    for key, value in {"bias": False, "sequence_parallel": True, "offset": 1}.items():
        with pytest.raises(TypeError, match=f"cannot do what {key}={value} asks"):
            layers.MixedFusedLayerNorm(4, **{key: value})


@pytest.mark.parametrize("make", [layers.FusedRMSNorm, lambda n: layers.MLP([n, n])])
@pytest.mark.parametrize(("given", "stored"), list(product(FLOATS, FLOATS)))
def test_the_result_has_autocasts_dtype_or_a_narrow_weights_or_the_inputs(make, given, stored):
    module, x = make(4).to(stored), torch.randn(3, 4).to(given).requires_grad_()
    assert module(x).dtype is (given if stored is torch.float32 else stored)
    with torch.autocast("cpu", torch.bfloat16):
        y = module(x)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, given)
    assert {parameter.grad.dtype for parameter in module.parameters()} == {stored}


def test_autocast_narrows_the_softmax_and_leaves_float64_alone():
    x = torch.randn(1, 1, 2, 2)
    with torch.autocast("cpu", torch.float16):
        assert layers.scaled_softmax(x, 1.0).dtype is torch.float16
        assert layers.scaled_softmax(x.double(), 1.0).dtype is torch.float64
        assert layers.fused_layer_norm(x.double(), 2).dtype is torch.float64


def test_o1_narrows_the_dense_layers_alone():
    norm, x = layers.FusedLayerNorm(2), torch.randn(1, 1, 2, 2)
    amp.initialize(norm, opt_level="O1", verbosity=0)
    assert (norm(x).dtype, norm(x.half()).dtype) == (torch.float32, torch.float16)
    assert amp.float_function(norm.forward)(x.half()).dtype is torch.float32
    assert layers.scaled_softmax(x, 1.0).dtype is torch.float32
    assert layers.MLP([2, 2])(x).dtype is torch.float16
    assert torch.compile(norm, backend="eager", fullgraph=True)(x).dtype is torch.float32


def test_layer_norm_takes_either_order_and_any_parameter_missing_or_of_another_dtype():
    x, weight, bias = torch.randn(2, 5, 3).mT, torch.randn(5), torch.randn(5)
    expected = F.layer_norm(x, [5], weight, bias, 0.1)
    assert_close(layers.fused_layer_norm_affine(x, x.shape[-1:], weight, bias, 0.1), expected)
    for w, b in [(None, None), (weight, None), (None, bias), (weight, bias.half())]:
        expected = F.layer_norm(x, [5], w, None if b is None else b.float(), 0.1)
        assert_close(layers.fused_layer_norm_affine(x, w, b, [5], 0.1), expected)


def saved_for_backward(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(*inputs), {x.data_ptr() for x in saved if x.numel() > 50}


def test_backward_keeps_one_large_tensor_and_memory_efficient_makes_it_the_result():
    x = torch.randn(20, 30, requires_grad=True)
    assert saved_for_backward(layers.FusedLayerNorm(30), x)[1] == {x.data_ptr()}
    y, saved = saved_for_backward(layers.FusedLayerNorm(30, memory_efficient=True), x)
    assert saved == {y.data_ptr()}
    _, saved = saved_for_backward(layers.softmax_cross_entropy, x, torch.arange(20), 0.1)
    assert saved == {x.data_ptr()}


def test_memory_efficient_survives_a_weight_of_zero(each_backend):
    norm, x = layers.FusedLayerNorm(4, memory_efficient=True), torch.randn(3, 4)
    norm.weight.data[1], norm.weight.data[2] = 0, -1e-30
    gradients = result_and_gradients(lambda x, *_: norm(x), [x.requires_grad_(), norm.weight])[1]
    assert all(gradient.isfinite().all() for gradient in gradients)


def fill(scores, mask):
    return scores.masked_fill(mask.bool(), -10000.0)


@pytest.mark.parametrize("kind", AttnMaskType)
@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize("queries", [5, 2])
@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.uint8])
def test_both_paths_of_the_softmax_module_give_the_same(kind, fusion, queries, mask_dtype):
    x, hidden = torch.randn(2, 3, queries, 5).half(), torch.zeros(2, 1, queries, 5, dtype=bool)
    if mask_dtype:
        hidden[0, 0, :, 0] = hidden[1, 0, 1] = True
    mask = hidden.to(mask_dtype) if mask_dtype else None
    if kind is AttnMaskType.causal:
        hidden = hidden | (torch.arange(5) > torch.arange(5)[-queries:, None])
    expected = (x.double() * 0.3).masked_fill(hidden, -math.inf).softmax(-1).nan_to_num(0)
    megatrons = enum.Enum("AttnMaskType", ["other", kind.name])[kind.name]
    softmax = layers.FusedScaleMaskSoftmax(True, False, megatrons, fusion, fill, True, 0.3)
    assert softmax.is_kernel_available(mask, *x.shape) is fusion
    assert_close(softmax(x, mask), expected.half())


def test_an_additive_mask_goes_to_the_mask_func():
    x, mask = torch.randn(2, 1, 3, 4), torch.randn(1, 1, 3, 4)
    softmax = layers.GenericFusedScaleMaskSoftmax(False, False, True, torch.add, False, None)
    assert_close(softmax(x, mask), (x + mask).softmax(-1))


def test_a_scale_may_be_a_tensor():
    x = torch.randn(1, 1, 3, 4)
    assert_close(layers.scaled_softmax(x, torch.tensor([0.5])), (x / 2).softmax(-1))


def test_apexs_loss_ignores_class_zero_by_default_and_leaves_its_gradient_alone():
    logits, labels = torch.randn(3, 5).half().requires_grad_(), torch.tensor([2, 0, 4])
    loss, dloss = layers.SoftmaxCrossEntropyLoss.apply(logits, labels), torch.ones(3)
    assert_close(loss, F.cross_entropy(logits.float(), labels, ignore_index=0, reduction="none"))
    loss.backward(dloss)
    assert dloss.tolist() == [1, 1, 1]


def test_a_padding_row_may_hold_anything(each_backend):
    logits = torch.tensor([[math.nan, math.inf], [0, 0]], requires_grad=True)
    loss = layers.softmax_cross_entropy(logits, torch.tensor([-100, 1]))
    loss.sum().backward()
    assert_close(loss, torch.tensor([0, math.log(2)]))
    assert_close(logits.grad, torch.tensor([[0, 0], [0.5, -0.5]]))


def test_the_weight_gradient_takes_any_strides_and_ignores_autocast():
    x, dy = torch.randn(3, 2, 50).half().permute(2, 1, 0), torch.randn(100, 4).half()
    out = torch.ones(3, 4).T
    with torch.autocast("cpu", torch.float16):
        layers.wgrad_gemm_accum_fp32(x.requires_grad_(), dy, out)
    assert_close(out, 1 + dy.float().T @ x.detach().float().flatten(0, 1))
    assert not out.requires_grad


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_training_under_amp_follows_fp32(opt_level, profile_keys):
    def losses(model, opt_level):
        optimizer = optimizers.FusedSGD(model.parameters(), lr=0.3)
        amp.initialize(model, optimizer, opt_level=opt_level, loss_scale=128.0, verbosity=0)
        for _ in range(10):
            optimizer.zero_grad()
            loss = layers.softmax_cross_entropy(model(x), labels, 0.1).mean()
            backward(loss, optimizer)
            optimizer.step()
            yield loss.item()

    profile_keys(strict=True)
    x, labels = torch.randn(16, 8), torch.arange(16) % 8
    blocks = [layers.MLP([8, 8]), layers.FusedLayerNorm(8), layers.FusedDenseGeluDense(8, 16, 8)]
    model = nn.Sequential(*blocks, layers.FusedRMSNorm(8, memory_efficient=True))
    expected = list(losses(copy.deepcopy(model), "O0"))
    assert list(losses(model, opt_level)) == pytest.approx(expected, rel=1e-2)
    assert expected[-1] < 0.8 * expected[0]


def test_an_rms_norm_with_an_offset_starts_as_one_without_and_has_gemmas_weights():
    norm, x = layers.FusedRMSNorm(8, offset=1.0), torch.randn(3, 8)
    assert not norm.weight.any()
    assert_close(norm(x), layers.FusedRMSNorm(8)(x))
    nn.init.normal_(norm.weight)
    assert_close(norm(x), F.rms_norm(x, [8], 1 + norm.weight, 1e-5))


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("name", ["add_rms_norm", "rotary"])
def test_either_of_two_results_may_go_unused(name, used, each_backend):
    def stock(a, b):
        if name == "add_rms_norm":
            return F.rms_norm(a + b, [4], eps=1e-6), a + b
        return [x * table + torch.cat([-x[..., 2:], x[..., :2]], -1) * table for x in (a, b)]

    def ours(a, b):
        if name == "add_rms_norm":
            return layers.fused_add_rms_norm(a, b, None)
        return layers.apply_rotary_pos_emb(a, b, table, table)

    both, table = torch.randn(2, 1, 2, 3, 4, requires_grad=True), torch.randn(3, 4)
    assert_close(*(result_and_gradients(lambda x, f=f: f(*x)[used], [both]) for f in (ours, stock)))
