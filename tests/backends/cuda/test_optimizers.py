"""Every optimizer on the CUDA kernels."""

import math

import pytest
import torch
from torch import nn

from apex_adapt.optimizers import FusedMixedPrecisionLamb, clip_grad_norm_
from tests.backends.cuda.training_run import iterate, regression
from tests.optimizers import on_devices
from tests.optimizers.pairs import (
    KINDS,
    ONE_PER_RULE,
    Pair,
    step_half_parameters,
    train_beside_oracle,
)
from tests.training import assert_identical, initialize

rules = pytest.mark.parametrize("rule", [*ONE_PER_RULE, "lamb_as_adam"])


@pytest.mark.parametrize("rule", KINDS)
def test_it_matches_its_oracle_under_amp_across_overflows(gpu, rule):
    train_beside_oracle(rule, gpu.device, opt_level="O2")


@rules
def test_it_matches_its_oracle_in_fp32_and_on_bfloat16_gradients(gpu, rule):
    train_beside_oracle(rule, gpu.device, steps=4, opt_level="O1")
    options = {"cast_model_type": torch.bfloat16, "defer_unscale": True}
    train_beside_oracle(rule, gpu.device, steps=4, opt_level="O2", **options)
    step_half_parameters(rule, torch.bfloat16, gpu.device)


@rules
def test_no_iteration_syncs(gpu, rule):
    model, loss_of = regression(gpu.device)
    optimizer = KINDS[rule].ours(model.parameters())
    initialize(model, optimizer, opt_level="O2")
    with gpu.without_syncs():
        for factor in (1, 1e38, 1):
            iterate(model, optimizer, lambda model, factor=factor: loss_of(model) * factor)


@pytest.mark.parametrize("rule", ["lamb", "novograd_max", "adamp"])
def test_sums_over_many_blocks_are_right(gpu, rule):
    shapes = [(700, 30), (3, 9001), (600_000 if gpu.is_real else 9,), (16, 8, 3, 3)]
    values = [torch.randn(shape) for shape in shapes]
    values[-1] = values[-1].contiguous(memory_format=torch.channels_last)
    pair = Pair(rule, values, device=gpu.device)
    pair.step(
        2, layout=lambda g: g.contiguous(memory_format=torch.channels_last) if g.dim() == 4 else g
    )
    pair.check()


def test_a_captured_lamb_step_with_masters_follows_the_learning_rate(gpu):
    def run(captured):
        torch.manual_seed(0)
        param = nn.Parameter(torch.randn(300).half().to(gpu.device))
        param.grad = torch.randn(300).half().to(gpu.device)
        optimizer = FusedMixedPrecisionLamb([param], reduced_precision_dtype=torch.float16)
        optimizer.step()
        step = gpu.capture(optimizer.step).replay if captured else optimizer.step
        for lr in (0.1, 0.02):
            optimizer.param_groups[0]["lr"].fill_(lr)
            step()
        return param, optimizer.state[param]

    assert_identical(run(captured=True), run(captured=False))


def test_clip_grad_norm_needs_no_sync(gpu):
    param = nn.Parameter(torch.zeros(40_000, device=gpu.device))
    param.grad = torch.ones_like(param)
    with gpu.without_syncs():
        norm = clip_grad_norm_(param, 2.0)
    assert math.isclose(norm, 200)
    torch.testing.assert_close(param.grad, torch.full_like(param, 0.01))


def test_rules_written_in_torch_run_beside_the_kernels(gpu):
    on_devices.check_muon(gpu.device, torch.float32, 2e-5)
    on_devices.check_muon(gpu.device, None, 5e-3)
    on_devices.check_ademamix(gpu.device)


def test_the_weight_average_ignores_a_skipped_step_without_a_sync(gpu):
    def update(ema):
        with gpu.without_syncs():
            ema.update()

    on_devices.check_ema(gpu.device, update)
