"""The adapters of `apex.contrib` and three extension modules, against float64 torch."""

import copy
import math
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.layers.oracle import assert_matches, assert_near, compiled, doubles, each_dtype, randn
from tests.training import Dot, assert_identical

pytestmark = pytest.mark.usefixtures("apex")


@each_dtype
def test_the_convolutions_match_torch(dtype):
    from apex.contrib import conv_bias_relu as fused

    tensors = [randn(*shape, dtype=dtype) for shape in [(2, 3, 7, 5), (4, 3, 3, 3), (1, 4, 1, 1)]]
    mask, scale = (torch.rand(2, 4, 4, 3) < 0.5).to(torch.int8), randn(1, 4, 1, 1)

    def conv(x, weight):
        return F.conv2d(x, weight, padding=1, stride=2)

    assert_matches(lambda *x: fused.ConvBias(*x, 1, 2), lambda x, w, b: conv(x, w) + b, *tensors)
    assert_matches(
        lambda *x: fused.ConvBiasReLU(*x, 1, 2), lambda x, w, b: (conv(x, w) + b).relu(), *tensors
    )
    masked = compiled(fused.ConvBiasMaskReLU) if dtype is torch.float32 else fused.ConvBiasMaskReLU
    assert_matches(
        lambda *x: masked(*x, mask, 1, 2), lambda x, w, b: F.relu((conv(x, w) + b) * mask), *tensors
    )
    *learned, bias = tensors
    assert_matches(
        lambda *x: fused.ConvFrozenScaleBiasReLU(*x, scale, bias, 1, 2),
        lambda x, w: (conv(x, w) * scale + bias).relu(),
        *learned,
    )
    assert not fused.ConvFrozenScaleBiasReLU(
        *(x.detach() for x in learned), scale, bias, 1, 2
    ).grad_fn
    with pytest.raises(ValueError, match=r"bias must be \[1, 4, 1, 1\]"):
        fused.ConvBias(*learned, bias[:, :3], 1, 2)


def test_fmha_is_attention_within_each_sequence():
    from apex.contrib.fmha.fmha import FMHA

    config = SimpleNamespace(attention_probs_dropout_prob=1.0, num_attention_heads=2, hidden_size=6)
    module, offsets, qkv = FMHA(config), torch.tensor([0, 3, 6], dtype=torch.int32), randn(6, 18)

    def oracle(qkv):
        q, k, v = qkv.view(2, 3, 3, 2, 3).permute(2, 0, 3, 1, 4)
        return ((q @ k.mT / math.sqrt(3)).softmax(-1) @ v).transpose(1, 2).reshape(6, 6)

    assert_matches(lambda x: module(x, offsets, 4, is_training=False), oracle, qkv)
    assert not module(qkv, offsets, 4).any()


@each_dtype
@pytest.mark.parametrize("bias_shape", [(1, 1, 2, 5, 7), (1, 3, 2, 5, 7), None], ids=str)
def test_openfolds_attention_follows_its_formula_in_a_hidden_row_too(dtype, bias_shape):
    from apex.contrib.openfold_triton import AttnBiasJIT, AttnNoBiasJIT

    mask = (torch.rand(1, 3, 1, 1, 7) < 0.7).to(dtype)
    mask[:, 1] = 0
    inputs = [randn(1, 3, 2, length, 4, dtype=dtype) for length in (5, 7, 7)]
    inputs += [randn(*bias_shape, dtype=dtype)] if bias_shape else []

    def ours(q, k, v, *bias):
        return (AttnBiasJIT if bias else AttnNoBiasJIT)(q, k, v, mask, *bias, 1e9)

    def oracle(q, k, v, bias=0):
        return (q @ k.mT / 2 + (mask.double() - 1) * 1e9 + bias).softmax(-1) @ v

    plain = dtype is not torch.float32 or bias_shape
    assert_matches(ours if plain else compiled(ours), oracle, *inputs)


def test_openfolds_norm_and_set_up_code_run():
    from apex.contrib import openfold_triton as openfold
    from apex.contrib.openfold_triton._layer_norm_config_ampere import _auto_tuned_config_ampere

    x, weight, bias = randn(2, 3, 5, 7, dtype=torch.bfloat16), randn(7), randn(7)
    assert_matches(
        lambda x, *p: openfold.LayerNormSmallShapeOptImpl.apply(x.transpose(1, 2), (7,), *p, 0.1),
        lambda x, *p: F.layer_norm(x.transpose(1, 2), (7,), *p, 0.1),
        *(x, weight, bias),
    )
    assert _auto_tuned_config_ampere[8] == openfold._tuneable_triton_kernels == {}
    states = [openfold.mha.is_enabled()]
    for switch in (openfold.mha.enable, openfold.mha.disable):
        switch()
        states.append(openfold.mha.is_enabled())
    assert states == [False, True, False]


ADAM = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}


def step_swa(optimizer, *steps):
    for step in steps:
        optimizer.zero_grad()
        copies = optimizer.compute_param_groups[0]["params"]
        assert all(x.grad is None for x in copies)
        for working, grad in list(zip(copies, Dot().coefficients(step)))[1:]:
            working.grad = grad.bfloat16().to(working.dtype)
        optimizer.step(grad_clip_scale=torch.tensor(0.5) if step % 2 else 0.5)


def swa_lists(model):
    masters = list(model.parameters())
    copies = [
        x.detach().to([torch.bfloat16, torch.float32][i % 2], copy=True)
        for i, x in enumerate(masters)
    ]
    return masters, copies, [torch.zeros_like(x) for x in masters]


def step_torch(model, optimizer, *steps, average=None):
    for step in steps:
        for param, grad in list(zip(model.parameters(), Dot().coefficients(step)))[1:]:
            param.grad = 0.5 * grad.bfloat16().to(param.dtype)
        optimizer.step()
        if average:
            average.update_parameters(model)


@pytest.mark.parametrize("mode", ["ApexAdam", "ApexAdamW", "PyTorchAdam"])
def test_adam_swa_is_adam_and_a_moving_average_also_after_a_resume(mode):
    from apex.contrib.openfold_triton.fused_adam_swa import AdamMathType, FusedAdamSWA

    masters, copies, averages = lists = swa_lists(Dot())
    first = FusedAdamSWA(*lists, 0.7, adam_math_mode=AdamMathType[mode], **ADAM)
    step_swa(first, 1, 2)
    second = FusedAdamSWA(*lists, 0.7, adam_math_mode=AdamMathType[mode])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    step_swa(second, 3, 4)

    model = Dot().double()
    oracle = (torch.optim.AdamW if "W" in mode else torch.optim.Adam)(model.parameters(), **ADAM)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    step_torch(model, oracle, 1, 2, 3, 4, average=average)
    assert_near([*masters, *averages], [*model.parameters(), *average.parameters()])
    assert_identical(copies, [x.detach().to(y.dtype) for x, y in zip(masters, copies)])


@pytest.mark.parametrize("before", [(), (1, 2)], ids=["unused", "used"])
def test_adam_swa_goes_on_where_a_torch_adam_is(before):
    from apex.contrib.openfold_triton.fused_adam_swa import FusedAdamSWA

    model, twin = Dot(), Dot().double()
    adam = torch.optim.Adam(model.parameters(), **ADAM)
    step_torch(model, adam, *before)
    step_swa(FusedAdamSWA.from_optim(adam, *swa_lists(model), 0.7), 3)
    step_torch(twin, torch.optim.Adam(twin.parameters(), **ADAM), *before, 3)
    assert_near(list(model.parameters()), list(twin.parameters()))
    masters, copies, averages = swa_lists(model)
    with pytest.raises(ValueError, match="lengths are 5, 4 and 5"):
        FusedAdamSWA(masters, copies[1:], averages, 0.7)


@each_dtype
@pytest.mark.parametrize(
    "extra", [{"nesterov": True}, {"dampening": 0.3}, {"momentum": 0}], ids=str
)
def test_contribs_sgd_takes_scaled_gradients_and_writes_every_copy(dtype, extra):
    from apex.contrib.optimizers.fused_sgd import FusedSGD

    options = {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.2, **extra}
    model, twin, copies = Dot(), Dot().double(), list(Dot().to(dtype).parameters())
    ours, oracle = (
        FusedSGD(model.parameters(), **options),
        torch.optim.SGD(twin.parameters(), **options),
    )
    for step in (1, 2, 3):
        grads = [c.to(dtype) for c in model.coefficients(step)]
        ours.step(grads=(8 * g for g in grads), output_params=[iter(copies)], scale=8)
        for param, grad in zip(twin.parameters(), grads):
            param.grad = grad.double()
        oracle.step()
    assert_near(list(model.parameters()), list(twin.parameters()))
    assert_identical(copies, [x.to(dtype) for x in model.parameters()])


@each_dtype
def test_the_cross_entropy_extension_gives_both_passes(dtype):
    import xentropy_cuda

    logits, labels, dloss = randn(4, 7, dtype=dtype), torch.tensor([0, -100, 6, 3]), torch.randn(4)
    losses, lse = xentropy_cuda.forward(logits, labels, 0.1, True)
    dx = xentropy_cuda.backward(dloss, logits, lse, labels, 0.1)
    (x,) = doubles([logits])
    expected = F.cross_entropy(x, labels, reduction="none", label_smoothing=0.1)
    assert_near([losses, lse[2:]], [expected, x.logsumexp(1)[2:]])
    assert_near([dx], torch.autograd.grad(expected, x, dloss.double()), dtype)
    with pytest.raises(RuntimeError, match="one element for each of the 4 rows"):
        xentropy_cuda.backward(dloss, logits, lse[1:], labels, 0.1)


@pytest.mark.parametrize("efficient", [False, True])
def test_the_fast_norm_extension_gives_both_passes(efficient):
    import fast_layer_norm

    x, gamma, beta, dy = torch.randn(5, 7), torch.rand(7) + 1, torch.randn(7), torch.randn(5, 7)
    y, mean, rstd = fast_layer_norm.ln_fwd(x, gamma, beta, 0.1)
    saved = (y, None) if efficient else (x, mean)
    *grads, _, _ = fast_layer_norm.ln_bwd(dy, *saved, rstd, gamma, beta, efficient)
    wide = doubles([x, gamma, beta])
    expected = F.layer_norm(wide[0], [7], *wide[1:], 0.1)
    assert_near(
        [y, mean, *grads], [expected, x.mean(1), *torch.autograd.grad(expected, wide, dy.double())]
    )


def test_the_fast_norm_recovers_its_input_through_a_tiny_gamma():
    import fast_layer_norm

    x, dy = torch.randn(2, 5, 7)
    gamma, beta = torch.full([7], 2e-6), torch.zeros(7)
    y, _, rstd = fast_layer_norm.ln_fwd(x, gamma, beta, 0.1)
    dgamma = fast_layer_norm.ln_bwd(dy, y, None, rstd, gamma, beta, True)[1]
    assert_near([dgamma], [(dy * F.layer_norm(x.double(), [7], eps=0.1)).sum(0)])


def test_a_group_batch_norm_follows_autocast():
    from apex.contrib.cudnn_gbn import GroupBatchNorm2d

    norm, x = GroupBatchNorm2d(3, group_size=1), torch.randn(2, 3, 4, 4)
    with torch.autocast("cpu", torch.float16):
        y = norm(x)
    assert (y.dtype, norm(x).dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(y, nn.BatchNorm2d(3)(x.half().float()).half())


def test_a_permutation_keeps_more_and_changes_no_result():
    from apex.contrib.sparsity import create_mask
    from apex.contrib.sparsity.permutation_lib import Permutation

    model, x = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8)), torch.randn(3, 4)

    def kept():
        return (model[2].weight * create_mask(model[2].weight)).abs().sum()

    before, result = kept(), model(x)
    assert Permutation.permute_model(model)
    assert kept() > before
    torch.testing.assert_close(model(x), result)


def test_apexs_own_warnings_and_questions(apex):
    from apex.contrib.group_norm.group_norm import get_cc_and_sm_count

    with pytest.warns(apex.DeprecatedFeatureWarning, match="gone"):
        apex.deprecated_warning("gone")
    with pytest.warns(UserWarning, match="fusion needs cuDNN"):
        assert not apex.check_cudnn_version_and_warn("fusion", 10**9)
    assert get_cc_and_sm_count(0) == ((0, 0), 0)


@pytest.mark.parametrize("form", ["", "_c_last"])
def test_the_syncbn_extension_makes_a_batch_norm_of_two_parts(form):
    syncbn = import_module("syncbn")
    moments, forward, reduce, backward = (
        getattr(syncbn, name + form)
        for name in ("welford_mean_var", "batchnorm_forward", "reduce_bn", "batchnorm_backward")
    )
    (x, z, dy), (weight, bias) = torch.randn(3, 5, 3, 3) + 1, torch.randn(2, 3)
    wide, dim = doubles([x, weight, bias]), 2 if form else 1
    expected = F.batch_norm(wide[0].movedim(dim, 1), None, None, *wide[1:], True, eps=0.1).movedim(
        1, dim
    )
    expected = (expected + z).relu() if form else expected
    grads = torch.autograd.grad(expected, wide, dy.double())

    counts = torch.tensor([6, 9], dtype=torch.int32)
    means, variances = map(torch.stack, zip(*map(moments, x.split([2, 3]))))
    mean, variance, invstd = syncbn.welford_parallel(means, variances, counts, 0.1)
    if form:
        y = forward(x, z, mean, invstd, weight, bias, True)
        dy = syncbn.relu_bw_c_last(dy, x, z, mean, invstd, weight, bias)
    else:
        y = forward(x, mean, invstd, weight, bias)
    *sums, dweight, dbias = reduce(dy, x, mean, invstd, weight)
    dx = backward(dy, x, mean, invstd, weight, *sums, counts)
    assert_near([y, variance, dx, dweight, dbias], [expected, x.var((0, 3 - dim)), *grads])


def test_a_scripts_own_module_keeps_an_extensions_name(tmp_path, monkeypatch):
    (tmp_path / "syncbn.py").write_text("OWNER = 'the script'")
    monkeypatch.syspath_prepend(tmp_path)
    assert import_module("syncbn").OWNER == "the script"
    del sys.modules["syncbn"]


def test_a_pool_needs_no_process_group_and_no_comm_swaps(apex):
    pool = apex.contrib.peer_memory.PeerMemoryPool(1, 1)
    assert [x.tolist() for x in pool.allocate_peer_tensors([1], torch.half, 0, 0)] == [[0]]
    exchanger = apex.contrib.bottleneck.HaloExchangerNoComm([4, 7], 0)
    assert exchanger.left_right_halo_exchange(*torch.tensor([1, 2])) == (2, 1)
    assert (exchanger.left_rank, exchanger.right_rank) == (-1, 7)


def test_a_group_batch_norm_of_one_needs_no_process_group(apex):
    x = torch.randn(2, 3, 4, 5)
    y = apex.contrib.groupbn.BatchNorm2d_NHWC(5)(x)
    assert_near([y.movedim(3, 1)], [nn.BatchNorm2d(5)(x.movedim(3, 1))])
    with pytest.raises(RuntimeError, match="over 2 ranks needs a process group"):
        apex.contrib.cudnn_gbn.GroupBatchNorm2d(5, 2)


def test_the_levels_and_the_star_import_are_apexs(apex):
    frontend, names = apex.amp.frontend, {}
    assert frontend.opt_levels["O2"](frontend.Properties()).options == {
        "enabled": True,
        "opt_level": "O2",
        "cast_model_type": torch.float16,
        "patch_torch_functions": False,
        "keep_batchnorm_fp32": True,
        "master_weights": True,
        "loss_scale": "dynamic",
    }
    assert sorted(frontend.opt_levels) == ["O0", "O1", "O2", "O3"]
    exec("from apex import *", names)
    assert (names["amp"], names["optimizers"]) == (apex.amp, apex.optimizers)


def test_the_kernels_answer_to_apexs_names(apex):
    from apex.contrib.focal_loss import focal_loss
    from apex.contrib.group_norm import group_norm

    x, weight, bias = torch.randn(2, 4, 3), torch.randn(4), torch.randn(4)
    expected = F.silu(F.group_norm(x, 2, weight, bias, 0.1))
    for function in (group_norm.torch_group_norm, group_norm.cuda_group_norm_nhwc_one_pass):
        assert_near([function(x, 2, weight, bias, 0.1, "swish")], [expected])
    background = -torch.ones(2, 4, dtype=torch.int64)
    loss = focal_loss.FocalLoss.apply(x, background, torch.tensor([2.0]), 3, 0.5, 0.0, 0.0)
    assert_near([loss], [F.softplus(x).sum() / 4])


def test_fairseqs_call_once_xentropy_cuda_imports_gives_what_it_got_without(apex):
    logits, target = randn(4, 7, dtype=torch.float16), torch.tensor([0, 1, 6, -100])
    assert_matches(
        lambda x: apex.contrib.xentropy.SoftmaxCrossEntropyLoss.apply(x, target, 0.0, -100, True),
        lambda x: F.nll_loss(x.log_softmax(1), target, reduction="none"),
        logits,
    )
