"""torchao's fp8 matmuls with amp, fused layers and narrow state. The CPU emulates the matmul."""

import math

import pytest
import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear

from apex_adapt import amp, layers, optimizers
from tests.trainers.loops import ADAM, Run
from tests.training import assert_identical

IDS = (torch.arange(16) + 7 * torch.arange(2)[:, None]) % 32


def to_float8(model):
    config = Float8LinearConfig(emulate=True)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, x: x != "lm_head")


def fuse(model):
    assert len(layers.fuse_layers(model, loss=True).fused) > 3


def model_after(*changes):
    model = Run(None, None).model
    for change in changes:
        change(model)
    assert sum(isinstance(module, Float8Linear) for module in model.modules()) == 7
    return model


def under_amp(model, level, storage="fp32", half=torch.bfloat16):
    optimizer = optimizers.FusedAdamW(model.parameters(), **ADAM, storage=storage)
    options = {"half_dtype": half, "dynamic_init_scale": 128.0, "verbosity": 0}
    amp.initialize(model, optimizer, opt_level=level, **options)
    return optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    loss = model(IDS, labels=IDS).loss
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    return loss.item()


@pytest.fixture(scope="module")
def torchao_alone():
    model, losses = model_after(to_float8), []
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]
    return losses


@pytest.mark.parametrize(("level", "storage"), [("O1", "fp32"), ("O2", "fp32"), ("O2", "8bit")])
@pytest.mark.parametrize("order", [(to_float8, fuse), (fuse, to_float8)], ids=["fp8", "fuse"])
def test_training_follows_torchaos_own(order, level, storage, torchao_alone, monkeypatch):
    model, calls, forward = model_after(*order), [], Float8Linear.forward
    monkeypatch.setattr(Float8Linear, "forward", lambda *x: calls.append(1) or forward(*x))
    optimizer = under_amp(model, level, storage)
    assert [step(model, optimizer) for _ in range(5)] == pytest.approx(torchao_alone, rel=3e-2)
    assert len(calls) == 5 * 7


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("where", ["input", "gradient"])
def test_an_inf_skips_the_step_though_fp8_saturates(where, level, half):
    model = model_after(to_float8, fuse)
    optimizer = under_amp(model, level, half=half)
    step(model, optimizer)
    assert not amp.last_step_skipped(optimizer)
    before = {name: x.clone() for name, x in model.state_dict().items()}

    def with_an_inf(x):
        x = x.clone()
        x[0, 0, 0] = math.inf
        return x

    def spoil_gradient(module, inputs, output):
        output.register_hook(with_an_inf)

    layer = model.model.layers[0].self_attn.o_proj
    if where == "input":
        layer.register_forward_pre_hook(lambda _, inputs: with_an_inf(*inputs))
    else:
        layer.register_forward_hook(spoil_gradient)
    step(model, optimizer)
    assert amp.last_step_skipped(optimizer)
    assert_identical(model.state_dict(), before)
