"""FLOPs against torch's own counter, and bytes against sums made by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import flop_counter

from apex_adapt import layers, optimizers, profiler
from apex_adapt.dispatch import op_names
from apex_adapt.dispatch._layer_contract import layer_ops
from apex_adapt.dispatch.rules import RULES
from apex_adapt.profiler import _fused
from tests.profiler.models import Run, distilgpt2, language_loss, resnet

aten = torch.ops.aten

# torch counts its GPU attention kernels, but not always the CPU's. These are the same formulas.
CPU_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda q, k, v, *_, **__: flop_counter.sdpa_flop_count(q, k, v)
    ),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda dy, q, k, v, *_, **__: flop_counter.sdpa_backward_flop_count(dy, q, k, v)
    ),
}


def count_both_ways(model, loss):
    with flop_counter.FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
        loss().backward()
    with profiler.profile(model) as report:
        loss().backward()
    assert matmul_flops(report) == counter.get_total_flops() > 0
    return report, counter.get_flop_counts()


def matmul_flops(report, module=""):
    inside = (op for op in report.ops if f"{op.module}.".startswith(module))
    return sum(op.flops for op in inside if op.kind == "matmul")


def test_distilgpt2_has_the_flops_that_torch_counts(device):
    model = distilgpt2().to(device).eval()
    report, expected = count_both_ways(model, lambda: language_loss(model, 0))
    assert any("attention" in op.name for op in report.ops)
    for module in ("transformer.h.4.mlp.c_fc", "transformer.h.2.mlp"):
        counted = sum(expected[f"GPT2LMHeadModel.{module}"].values())
        assert matmul_flops(report, f"{module}.") == counted


def test_resnet18_has_the_flops_that_torch_counts(device):
    model, x = resnet().to(device), torch.randn(2, 3, 45, 38, device=device)
    count_both_ways(model, lambda: model(x).logits.sum())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(3, 5, 4, stride=3, padding=2, dilation=2), (2, 3, 19)),
        (nn.Conv3d(2, 4, (1, 2, 3), stride=(1, 2, 1), padding=1), (2, 2, 4, 7, 6)),
        (nn.ConvTranspose2d(4, 3, (3, 2), stride=2, output_padding=1), (2, 4, 5, 6)),
        (nn.TransformerEncoderLayer(8, 2, 24, dropout=0.1), (5, 3, 8)),
    ],
    ids=lambda x: type(x).__name__,
)
@pytest.mark.parametrize("autocast", [False, True])
def test_other_layers_have_the_flops_that_torch_counts(layer, shape, autocast):
    x = torch.randn(shape, requires_grad=True)

    def loss():
        with torch.autocast("cpu", enabled=autocast):
            return layer(x).float().sum()

    count_both_ways(layer, loss)


def test_a_grouped_convolution_counts_each_product_once_per_gradient():
    layer, x = nn.Conv2d(6, 4, (3, 2), padding=(1, 0), groups=2), torch.randn(2, 6, 5, 7)
    with profiler.profile(layer) as report:
        layer(x.requires_grad_()).sum().backward()
    forward, backward = (op for op in report.ops if op.kind == "matmul")
    assert forward.flops == 2 * (2 * 4 * 5 * 6) * (3 * 3 * 2) == backward.flops / 2
    assert forward.sizes == "N=2,C=6,H=5,W=7,K=4,P=5,Q=6,R=3,S=2,ph=1,pw=0,U=1,V=1,dh=1,dw=1,g=2"


@pytest.mark.parametrize(
    ("compute", "kind", "flops", "moved"),
    [
        (lambda x, y: x @ x.T, "matmul", 2 * 6 * 6 * 10, 4 * (60 + 60 + 36)),
        (lambda x, y: x + y, "other", 60, 4 * (60 + 10 + 60)),
        (lambda x, y: x.half(), "cast", 0, 60 * (4 + 2)),
        (lambda x, y: x.T.contiguous(), "copy", 0, 60 * (4 + 4)),
        (lambda x, y: x.softmax(-1), "other", 5 * 60, 4 * (60 + 60)),
        (lambda x, y: x.zero_(), "other", 0, 4 * 60),
        (lambda x, y: F.gelu(x), "other", 60, 4 * (60 + 60)),
        (lambda x, y: y.sort(), "other", 0, 0),
    ],
)
def test_an_op_is_one_row_with_its_traffic(compute, kind, flops, moved):
    x, y = torch.randn(6, 10), torch.randn(10)
    with profiler.profile() as report:
        compute(x, y)
    assert [(op.kind, op.flops, op.bytes) for op in report.ops] == [(kind, flops, moved)]


def test_our_step_moves_the_bytes_that_the_manual_gives(device):
    run = Run(nn.Linear(100, 300), device)

    def loss(model, step):
        return model(torch.ones(2, 100, device=device)).mean()

    run.optimizer.register_step_pre_hook(lambda o, *_: o.clip_optimizer_grad_norm_fused(1) and None)
    with profiler.profile(run.model, skip=1) as report:
        run.train(2, loss)
    ours = [op for op in report.ops if op.kind == "fused"]
    assert all(op.time_ns > 0 and op.phase == "optimizer" for op in ours)
    assert "apex_adapt::adam" in [op.name for op in ours]
    assert sum(op.bytes for op in ours) / 30_300 == pytest.approx(32, abs=0.01)


def test_a_skipped_update_claims_no_traffic(device):
    run = Run(nn.Linear(4, 4), device)
    with profiler.profile(run.model) as report:
        run.train(2, lambda model, step: model(torch.ones(4, device=device)).sum() / step)
    assert sum(op.bytes for op in report.ops if op.name == "apex_adapt::adam") == 20 * 30


def test_a_rule_of_two_passes_counts_both(device):
    layer = nn.Linear(10, 10, bias=False).to(device)
    optimizer = optimizers.FusedLAMB(layer.parameters())
    layer(torch.ones(10, device=device)).sum().backward()
    with profiler.profile(layer) as report:
        optimizer.step()
    assert [op.bytes for op in report.ops if op.name == "apex_adapt::lamb"] == [100 * (16 + 28)]


def test_our_layers_show_with_their_backward(device):
    norm = layers.FusedRMSNorm(64, memory_efficient=True)  # which is never left to torch
    model = nn.Sequential(nn.Identity(), norm).to(device)
    x = torch.randn(5, 64, device=device, requires_grad=True)
    with profiler.profile(model) as report:
        model(x).sum().backward()
    forward, backward = (op for op in report.ops if op.kind == "fused")
    assert (forward.name, backward.name) == ("apex_adapt::norm", "apex_adapt::norm_backward")
    assert forward.bytes == 4 * (320 + 64 + 320 + 5)
    assert backward.bytes == 4 * (320 + 320 + 5 + 64 + 320 + 64)
    assert (backward.module, backward.phase) == ("1", "backward")
    assert report.ops[backward.forward] == forward
    assert min(forward.time_ns, backward.time_ns, forward.flops, backward.flops) > 0


def test_every_op_of_the_contract_is_shown():
    assert all(op.flops or op.matmul or op.composition for op in layer_ops().values())
    assert set(op_names()) - set(RULES) <= set(_fused.METHODS)
