"""amp on other libraries' wrappers of an optimizer, with no integration, against fp32."""

import copy
import math

import accelerate
import lightning
import pytest
import torch
from schedulefree import AdamWScheduleFree, ScheduleFreeWrapper
from torch import nn

from apex_adapt import amp, optimizers
from tests.training import Dot, assert_identical, backward, initialize


def accelerated(model, optimizer):
    accelerate.state.GradientState._reset_state()
    return accelerate.Accelerator(cpu=True).prepare(optimizer)


def in_fabric(model, optimizer):
    return lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer)


def schedule_free(model, optimizer):
    return training(ScheduleFreeWrapper(optimizer, weight_decay_at_y=0.1, momentum=0.8))


def schedule_free_adamw(model, optimizer):
    return training(AdamWScheduleFree(model.parameters(), lr=0.1))


def training(optimizer):
    optimizer.train()
    return optimizer


def build(wrap, make):
    model = Dot(shapes=[(70,), (5, 7)])
    return model, wrap(model, make(model.parameters(), lr=0.1, weight_decay=0.1))


def step(model, optimizer, seed, factor=1.0):
    optimizer.zero_grad()
    backward(model(seed) * factor, optimizer)
    nn.utils.clip_grad_norm_(amp.master_params(optimizer), 2.0)
    optimizer.step()


def plain_step(model, optimizer, seed):
    optimizer.zero_grad()
    model(seed).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 2.0)
    optimizer.step()


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("make", [optimizers.FusedSGD, torch.optim.SGD])
@pytest.mark.parametrize("wrap", [accelerated, in_fabric, schedule_free, schedule_free_adamw])
def test_a_wrapper_trains_skips_and_outlives_amp(wrap, make, level):
    (model, optimizer), (plain, oracle) = build(wrap, make), build(wrap, torch.optim.SGD)
    assert initialize(model, optimizer, opt_level=level)[1] is optimizer
    for seed in range(3):
        step(model, optimizer, seed)
        plain_step(plain, oracle, seed)
        step(model, optimizer, seed, factor=math.inf)
        assert amp.last_step_skipped(optimizer)
    assert amp.get_loss_scale(optimizer) == 16
    torch.testing.assert_close(model.state_dict(), plain.state_dict())

    amp.reset()
    plain_step(model, optimizer, 3)
    plain_step(plain, oracle, 3)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_accelerate_may_wrap_after_initialize():
    model, optimizer = build(lambda _, optimizer: optimizer, optimizers.FusedAdamW)
    optimizer = accelerated(*initialize(model, optimizer, opt_level="O2", defer_unscale=True))
    plain, oracle = build(accelerated, torch.optim.AdamW)
    step(model, optimizer, 0)
    plain_step(plain, oracle, 0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_schedule_free_evaluates_at_its_average_and_resumes():
    runs = [build(schedule_free, optimizers.FusedAdamW) for _ in range(2)]
    (model, optimizer), (resumed, resumed_optimizer) = runs
    plain, oracle = build(schedule_free, optimizers.FusedAdamW)  # torch's fails in there
    initialize([model, resumed], [optimizer, resumed_optimizer], opt_level="O2")
    for seed in range(3):
        step(model, optimizer, seed)
        plain_step(plain, oracle, seed)
    resumed.load_state_dict(model.state_dict())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for run in runs:
        step(*run, 3)
    assert_identical(resumed.state_dict(), model.state_dict())

    plain_step(plain, oracle, 3)
    optimizer.eval()
    oracle.eval()
    torch.testing.assert_close(model(0), plain.half()(0), rtol=1e-3, atol=0)


def test_schedule_free_round_an_optimizer_under_amp_is_refused():
    model, optimizer = build(lambda _, optimizer: optimizer, optimizers.FusedAdamW)
    wrapper = schedule_free(*initialize(model, optimizer, opt_level="O2"))
    with pytest.raises(ValueError, match="pass the wrapper to amp"):
        backward(model(0), wrapper)
