"""Within CANN's limits a layer is one fused kernel each way. A strict profile is in force."""

import pytest
import torch
from torch.testing import assert_close

import apex_adapt
from apex_adapt import amp, layers, optimizers
from apex_adapt.dispatch import FallbackError
from tests.backends.npu.on_device.twins import SATURATES, later_generations_only
from tests.layers.samples import result_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")


def layer_norm(x, weight, mask, table):
    return layers.fused_layer_norm_affine(x, weight, weight, 128)


def rms_norm(x, weight, mask, table):
    return layers.fused_rms_norm_affine(x, weight, 128)


def softmax(x, weight, mask, table):
    return layers.scaled_masked_softmax(x, mask, 0.5)


def rotary(x, weight, mask, table):
    return layers.fused_apply_rotary_pos_emb_cached(x, table, table)


def add_rms_norm(x, weight, mask, table):
    return layers.fused_add_rms_norm(x, x.detach(), table[0, 0, 0])[0]


def add_layer_norm(x, weight, mask, table):
    return layers.fused_add_layer_norm(x, x.detach(), table[0, 0, 0], table[1, 0, 0])[0]


def swiglu(x, weight, mask, table):
    return layers.swiglu(x)


def geglu(x, weight, mask, table):
    return layers.geglu(x)


def rotary_qk(x, weight, mask, table):
    return layers.apply_rotary_pos_emb(x, x.detach(), x.detach()[0, 0], x.detach()[0, 1])[0]


def arguments(device):
    torch.manual_seed(0)
    x, weight, table = torch.randn(2, 3, 32, 128), torch.randn(128), torch.rand(2, 1, 1, 128)
    mask = torch.rand(2, 1, 32, 128) < torch.linspace(0, 1.2, 32)[:, None]
    return x.half().to(device), weight.to(device), mask.to(device), table.half().to(device)


@pytest.mark.parametrize(
    ("layer", "kernel", "fused", "most"),
    [
        (layer_norm, "LayerNorm", 2, 2),
        (rms_norm, "RmsNorm", 2, 2),
        (softmax, "ScaledMaskedSoftmax", 2, 7),
        (rotary, "Rotary", 2, 4),
        (add_rms_norm, "RmsNorm", 2, 2),
        (add_layer_norm, "LayerNorm", 2, 2),
        (swiglu, "SwiGlu", 2, 2),
        (geglu, "GeGlu", 3, 3),
        (rotary_qk, "Rotary", 4, 7),
    ],
)
@later_generations_only
def test_a_layer_runs_its_fused_kernel_each_way_without_a_sync(
    layer, kernel, fused, most, simulated
):
    x, *rest = arguments("npu")
    with simulated.recording() as log:
        y = layer(x.requires_grad_(), *rest)
        torch.autograd.grad(y, x, y)
    assert sum(kernel in name for name in log.launches) == fused, log.launches
    assert len(log.launches) <= most, log.launches
    assert not log.syncs


@pytest.mark.parametrize("layer", [layer_norm, rms_norm, softmax, rotary])
def test_a_fused_kernel_agrees_with_the_cpu(layer, use_profile):
    use_profile(f"strict: {not (SATURATES and layer is softmax)}")

    def run(device):
        x, *rest = arguments(device)
        return result_and_gradients(lambda x: layer(x, *rest), [x.requires_grad_()])

    assert_close(run("npu"), run("cpu"), check_device=False, rtol=2e-3, atol=4e-3)


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda x: layers.scaled_softmax(x[..., :33], 1.0), "multiples of 32"),
        (lambda x: layers.fused_apply_rotary_pos_emb(x, x[:, :, :1]), "rotates"),
        (lambda x: layers.fused_rms_norm(x[0, 0, 0], 896), "2 to 8 dimensions"),
        (lambda x: layers.fused_layer_norm(x[:0], 896), "empty"),
    ],
)
def test_outside_the_limits_a_layer_runs_in_plain_torch_and_says_so(call, limit, use_profile):
    x = torch.randn(1, 1, 32, 896)
    with pytest.raises(FallbackError, match=limit):
        call(x.to("npu"))
    use_profile("strict: false")
    assert_close(call(x.to("npu")).cpu(), call(x))
    assert limit in apex_adapt.explain()


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_masks_and_gelu_do_not_look_like_an_overflow(opt_level, use_profile):
    use_profile("strict: false")
    model = torch.nn.Sequential(layers.FusedLayerNorm(8), layers.FusedDenseGeluDense(8, 16, 8))
    optimizer = optimizers.FusedSGD(model.to("npu").parameters(), lr=0.1)
    amp.initialize(model, optimizer, opt_level=opt_level, loss_scale=8.0, verbosity=0)
    scores = model(torch.randn(1, 2, 8, 8).to("npu"))
    weights = layers.scaled_upper_triang_masked_softmax(scores, None, 1.0).view(16, 8)
    loss = layers.softmax_cross_entropy(weights, torch.zeros(16, dtype=torch.int64).to("npu"))
    with amp.scale_loss(loss.mean(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    assert not amp.last_step_skipped(optimizer)


@later_generations_only
def test_the_head_and_its_loss_take_one_sync_or_none_and_agree_with_the_cpu(simulated):
    def loss(device, **options):
        torch.manual_seed(0)
        inputs = [torch.randn(n, 16).bfloat16().to(device).requires_grad_() for n in (6, 40)]
        labels = torch.tensor([3, -100, 39, 0, -100, 7]).to(device)
        with simulated.recording() as log:
            value = layers.linear_cross_entropy(*inputs, labels, chunk_size=2, **options)
            gradients = torch.autograd.grad(value, inputs)
        return (value, gradients), log

    expected, _ = loss("cpu")
    for skip_ignored in (False, True):
        actual, log = loss("npu", skip_ignored=skip_ignored)
        assert_close(actual, expected, check_device=False, rtol=2e-2, atol=2e-2)
        assert log.count("copy to_host") == skip_ignored


def test_layer_norm_takes_16_bit_input_with_an_fp32_weight_and_no_bias():
    def run(device):
        x, weight, *_ = arguments(device)
        inputs = [x.requires_grad_(), weight.requires_grad_()]
        return result_and_gradients(
            lambda *t: layers.fused_layer_norm_affine(*t, None, 128), inputs
        )

    assert_close(run("npu"), run("cpu"), check_device=False, rtol=2e-3, atol=4e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_a_hidden_key_gets_nothing_however_low_the_visible_scores(causal, use_profile):
    use_profile(f"strict: {not SATURATES}")
    x, hidden = torch.randn(1, 1, 32, 32) - 20_000, torch.ones(1, 1, 32, 32).triu(1).bool()
    if causal:
        y = layers.scaled_upper_triang_masked_softmax(x.to("npu"), None, 1.0)
    else:
        y = layers.scaled_masked_softmax(x.to("npu"), hidden.to("npu"), 1.0)
    assert_close(y.cpu(), x.masked_fill(hidden, -torch.inf).softmax(-1))


def test_fp16_scores_are_scaled_in_fp32():
    x = (torch.randn(1, 1, 32, 32) * 10 + 3000).half()
    expected = (x.double() * 0.3).softmax(-1).half()
    assert_close(layers.scaled_softmax(x.to("npu"), 0.3).cpu(), expected)


@later_generations_only
def test_the_heads_plain_loss_is_the_vendors_op(simulated):
    x, labels = torch.randn(40, 16).bfloat16().to("npu"), torch.arange(40).to("npu")
    with simulated.recording() as log:
        layers.linear_cross_entropy(x.requires_grad_(), x.detach(), labels)
    vendors = [name for name in log.launches if "CrossEntropy" in name or "Exp" in name]
    assert vendors == ["aclnnCrossEntropyLoss", "aclnnCrossEntropyLossGrad"]


def test_a_chunk_too_long_for_the_vendors_gradient_takes_plain_ops(use_profile):
    use_profile("triton: false\nstrict: true")
    x, weight, labels = torch.randn(200_000, 2), torch.randn(3, 2), torch.arange(200_000) % 3
    ours = x.to("npu").requires_grad_()
    options = {"reduction": "sum", "chunk_size": len(x)}
    layers.linear_cross_entropy(ours, weight.to("npu"), labels.to("npu"), **options).backward()
    logits = x.requires_grad_() @ weight.T
    torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
    assert_close(ours.grad.cpu(), x.grad)


@later_generations_only
@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch_npu may lack the kernel")
def test_a_weight_gradient_is_one_matmul_with_no_widened_copy(simulated):
    x, out = torch.randn(8, 16).half().to("npu"), torch.ones(16, 16).to("npu")
    with simulated.recording() as log:
        layers.wgrad_gemm_accum_fp32(x, x, out)
    assert log.launches == ["aclnnAddmm"]
    assert_close(out.cpu(), 1 + x.cpu().float().T @ x.cpu().float())


def test_rotated_queries_can_be_written_to():
    x, *_ = arguments("npu")
    q, table = x.transpose(1, 2).requires_grad_(), x[0, :, 0]
    layers.apply_rotary_pos_emb(q, q, table, table)[0].mul_(2).sum().backward()
    assert q.grad.shape == q.shape
