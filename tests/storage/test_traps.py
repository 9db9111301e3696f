"""The ways in which narrow optimizers are known to go wrong."""

import math

import pytest
import torch
from torch import nn

from apex_adapt.optimizers import FusedAdamW, FusedLion, FusedSGD, Storage
from tests.storage.narrow import HALVES, name_of

NAMED = ["16bit", "8bit"]
each_backend = pytest.mark.usefixtures("each_backend")


def adamw(values, storage, **options):
    param = nn.Parameter(values)
    return param, FusedAdamW([param], **{"weight_decay": 0, **options}, storage=storage)


def step(optimizer, param, grad):
    param.grad = grad.to(param.dtype)
    optimizer.step()


def second_moment(optimizer):
    return optimizer.fp32_state_dict()["state"][0]["exp_avg_sq"]


@pytest.mark.parametrize(("storage", "spread"), [("16bit", 0.1), ("8bit", 0.5)])
def test_the_second_moment_follows_a_drop_at_beta2_of_0_999(storage, spread):
    """Rounded to nearest, its root ends 4 times too large."""
    param, optimizer = adamw(torch.zeros(16, 256, dtype=torch.bfloat16), storage)
    size, exact = 1e-3 * torch.randn(16, 256).exp(), torch.zeros(16, 256, dtype=torch.float64)
    for index in range(4000):
        if index == 1000:
            size[:, ::2] /= 10
        step(optimizer, param, size * torch.randn(16, 256))
        exact.lerp_(param.grad.double().square(), 0.001)
    ratio = (second_moment(optimizer) / exact)[:, ::2]
    assert ratio.mean() == pytest.approx(1, abs=spread / 10)
    low, high = ratio.sqrt().quantile(torch.tensor([0.05, 0.95], dtype=torch.float64))
    assert 1 - spread < low < 1 < high < 1 + spread


@pytest.mark.parametrize("kind", [FusedAdamW, FusedLion])
@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_spike_does_not_slow_its_neighbours(kind, is_lasting):
    """Each four rows have spikes of one size, from 1e5 to 1e15 times the other gradients."""
    spikes = 10.0 ** torch.tensor([1, 3, 7, 11]).repeat_interleave(4)[:, None]
    param, exact = (
        nn.Parameter(torch.zeros(16, 256, dtype=x)) for x in (torch.float32, torch.float64)
    )
    ours, oracle = kind([param], storage="8bit"), kind([exact])
    for index in range(300):
        grad = (torch.randn(16, 256) + 0.3) * 1e-4
        if is_lasting or index == 10:
            grad[:, :2] = spikes * torch.tensor([1, 0.1])
        step(ours, param, grad)
        step(oracle, exact, grad)
    moved, expected = (x.detach()[:, 2:].reshape(4, -1).double().mean(1) for x in (param, exact))
    torch.testing.assert_close(moved, expected, rtol=0.05, atol=0)


def test_a_rare_row_keeps_its_moments_while_it_idles():
    """With one scale its codes stay as they are. Row 8 has two, so it is rounded now and then."""
    param, optimizer = adamw(torch.zeros(64, 100, dtype=torch.bfloat16), "8bit")
    grad = torch.randn(64, 100)
    grad[7:9] = (torch.rand(2, 100) + 0.02) * 1e-7
    grad[8, 0] = 1e-12
    step(optimizer, param, grad)
    first = second_moment(optimizer)[7:9]
    torch.testing.assert_close(first, param.grad[7:9].float() ** 2 / 1000, rtol=0.13, atol=0)
    grad[7:9] = 0
    for _ in range(2000):
        step(optimizer, param, grad)
    errors = second_moment(optimizer)[7:9] / (first * 0.999**2000) - 1
    assert errors[0].abs().max() < 1e-3
    assert errors[1].mean().abs() < 0.02
    assert errors[1].std() < 0.1


@each_backend
@pytest.mark.parametrize("storage", NAMED)
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95)])
def test_no_step_exceeds_adams_own_bound(storage, betas):
    """Some gradients grow at the rate that reaches the bound, and some are lone and tiny."""
    beta1, beta2 = betas
    bound = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))
    param, optimizer = adamw(torch.zeros(16, 256), storage, lr=1, betas=betas, eps=1e-30)
    growing, largest = torch.rand(8, 256) + 1, 0
    for index in range(1, 81):
        grad = torch.randn(16, 256) * 10.0 ** torch.randint(-12, 0, (16, 256))
        grad *= torch.rand(16, 256) < 0.05
        grad[:8] = growing * (beta2 / beta1) ** index
        param.data.zero_()
        step(optimizer, param, grad)
        correction = math.sqrt(1 - beta2**index) / (1 - beta1**index)
        largest = max(largest, param.abs().max().item() / correction)
    assert 0.99 * bound < largest <= 1.00001 * bound


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("storage", [*NAMED, Storage(16, 8)], ids=name_of)
def test_decay_far_below_half_an_ulp_adds_up(storage, dtype):
    param, optimizer = adamw(torch.full((128, 256), 1.5, dtype=dtype), storage, weight_decay=1e-3)
    for _ in range(1000):
        step(optimizer, param, torch.zeros_like(param))
    lost = 1 - optimizer.fp32_weight(param).double().mean() / 1.5
    assert lost == pytest.approx(1e-3, rel=0.06)  # fp32 itself holds 1e-6 to about 5%


@each_backend
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("storage", NAMED)
def test_a_write_to_a_weight_is_adopted_and_a_zero_is_exact(storage, dtype):
    param, optimizer = adamw(torch.randn(16, 256).to(dtype), storage)
    step(optimizer, param, torch.randn(16, 256))
    param.data[:8], param.data[8:12], param.data[12:] = 0, -0.0, 3
    optimizer.param_groups[0]["lr"] = 0
    step(optimizer, param, torch.randn(16, 256))
    master = optimizer.fp32_weight(param)
    assert (master[:12] == 0).all()
    assert (param[12:] == 3).all()
    assert (master[12:] - 3).abs().max() <= torch.finfo(dtype).eps


@each_backend
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("storage", [*NAMED, Storage(16, 8)], ids=name_of)
def test_a_nan_shows_in_its_own_weight_and_in_no_other(storage, dtype):
    param, optimizer = adamw(torch.randn(16, 256).to(dtype), storage)
    grad = torch.randn(16, 256).to(dtype)
    grad.view(torch.int16)[3, 5], grad[4, 6] = 0x7FFF, math.inf
    step(optimizer, param, grad)
    for _ in range(2):
        step(optimizer, param, torch.randn(16, 256))
    assert torch.equal(param.isnan(), ~grad.isfinite())


@each_backend
def test_a_group_of_zeros_stays_zero_and_a_tiny_group_is_kept():
    param, optimizer = adamw(torch.ones(16, 256, dtype=torch.bfloat16), "8bit")
    grad = torch.zeros(16, 256)
    grad[1] = 2.0**-40
    step(optimizer, param, grad)
    step(optimizer, param, grad)
    entry = optimizer.fp32_state_dict()["state"][0]
    torch.testing.assert_close(entry["exp_avg"], grad * 0.19, rtol=1e-5, atol=0)
    torch.testing.assert_close(entry["exp_avg_sq"], grad**2 * 0.001999, rtol=1e-5, atol=0)
    assert (optimizer.fp32_weight(param)[2:] == 1).all()


def test_updates_below_half_an_ulp_move_a_weight_without_a_master():
    param = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    optimizer = FusedSGD([param], lr=1e-4, storage=Storage(master_bits=16))
    for _ in range(500):
        step(optimizer, param, torch.ones(4096))
    assert param.double().mean().item() == pytest.approx(0.95, abs=1e-3)
