"""A backward pass outside any `scale_loss` block, as every trainer makes."""

import math

import pytest
import torch
from torch import nn

from apex_adapt import amp
from tests.training import OPTIMIZERS, Twins, backward

levels = pytest.mark.parametrize("opt_level", ["O1", "O2"])
setups = pytest.mark.parametrize(
    ("name", "defer"), [*((name, False) for name in OPTIMIZERS), ("FusedSGD", True)]
)
NO_SCALE = {"half_dtype": torch.bfloat16, "loss_scale": 1}


def plain_backward(twins, step):
    for model in (twins.model, twins.plain):
        model(step).backward()


@levels
@setups
def test_it_counts_as_unscaled(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.iterate(0)
    for step in (1, 2):
        twins.model.zero_grad(), twins.plain.zero_grad()
        plain_backward(twins, step)
        twins.step()
    twins.check()


@levels
@setups
def test_fp16_training_that_never_opens_a_block_is_refused(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.model(0).backward()
    with pytest.raises(RuntimeError, match=r"outside amp.scale_loss.*loss_scale=1"):
        twins.optimizer.step()
    twins.check()


@levels
@setups
def test_its_overflow_is_skipped_even_without_a_loss_scale(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer, **NO_SCALE)
    (twins.model(0) * math.inf).backward()
    twins.optimizer.step()
    assert amp.last_step_skipped(twins.optimizer)
    twins.zero_grad()
    plain_backward(twins, 1)
    twins.step()
    assert not amp.last_step_skipped(twins.optimizer)
    twins.check()


@levels
@setups
def test_its_overflow_is_forgotten_once_the_gradients_are_cleared_by_hand(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer, **NO_SCALE)
    (twins.model(0) * math.inf).backward()
    twins.optimizer.clip_optimizer_grad_norm_fused(1.0)  # It finds the inf.
    for param in twins.model.parameters():
        param.grad = None
    plain_backward(twins, 1)
    twins.step()
    assert not amp.last_step_skipped(twins.optimizer)
    twins.check()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_its_overflow_is_skipped_when_it_adds_to_a_block(name):
    twins = Twins(name, opt_level="O1")
    backward(twins.model(0), twins.optimizer)
    (twins.model(1) * math.inf).backward()
    twins.optimizer.step()
    twins.check()


@levels
@setups
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_it_is_not_skipped_for_an_overflow_that_was_cleared(opt_level, name, defer, owner):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer, **NO_SCALE)
    backward(twins.model(0) * math.inf, twins.optimizer)
    getattr(twins, owner).zero_grad()
    plain_backward(twins, 1)
    twins.step()
    assert not amp.last_step_skipped(twins.optimizer)
    twins.check()


@setups
@pytest.mark.parametrize(
    "parameters",
    [
        lambda twins: twins.model.parameters(),
        lambda twins: amp.master_params(twins.optimizer),
        lambda twins: twins.optimizer.param_groups[0]["params"],
    ],
)
def test_every_way_of_clipping_finds_its_gradients_at_o2(name, defer, parameters):
    twins = Twins(name, opt_level="O2", defer_unscale=defer, **NO_SCALE)
    for step in range(3):
        twins.model.zero_grad(), twins.plain.zero_grad()
        plain_backward(twins, step)
        for params in (parameters(twins), twins.plain.parameters()):
            nn.utils.clip_grad_value_(params, 0.25)
        twins.step()
    twins.check()


def test_a_weight_that_is_unfrozen_later_is_watched_too():
    twins = Twins(make=lambda: nn.Linear(2, 2).requires_grad_(False))
    assert not twins.model.weight.requires_grad
    twins.model.requires_grad_()(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match=r"outside amp\.scale_loss"):
        twins.optimizer.step()


def test_reset_takes_the_hooks_off():
    twins = Twins()
    assert twins.model.weights[0]._backward_hooks
    amp.reset()
    assert not twins.model.weights[0]._backward_hooks
