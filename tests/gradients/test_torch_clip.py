"""torch's clip under amp: the fused one where that is the same, and torch's own elsewhere."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_  # as scripts do, before amp.initialize

from apex_adapt import amp, optimizers
from tests.training import Dot, Twins, backward, initialize

SHAPES = [(70,), (5, 7), (33,)]


def twins(**options):
    return Twins(make=lambda: Dot(SHAPES), **options)


def bytes_taken_by(action):
    with torch.profiler.profile(profile_memory=True) as trace:
        action()
    return sum(max(event.self_cpu_memory_usage, 0) for event in trace.events())


@pytest.mark.parametrize("side", ["model", "masters"])
def test_it_makes_no_fp32_gradient(side, combine_grad):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128).requires_grad_(False))
    optimizer = optimizers.FusedAdam(model[0].parameters())
    initialize(model, optimizer, opt_level="O2", combine_grad=combine_grad)
    backward(model(torch.ones(1, 128)).sum(), optimizer)
    params = model.parameters() if side == "model" else amp.master_params(optimizer)
    assert bytes_taken_by(lambda: clip_grad_norm_(params, 0.1)) < 1024
    norm = torch.cat([x.grad.flatten() for x in model[0].parameters()]).norm()
    assert norm.item() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("norm_type", [2, 1.5, "inf", 0, -1])
@pytest.mark.parametrize(
    "choose",
    [list, lambda x: x[:2], lambda x: x[0], lambda x: [*x, x[0]]],
    ids=["all", "some", "one", "one twice"],
)
def test_it_clips_what_it_is_given(level, norm_type, choose):
    run = twins(opt_level=level)
    run.backward(0)
    sides = [list(model.parameters()) for model in (run.model, run.plain)]
    norms = [clip_grad_norm_(choose(params), 0.5, norm_type).float() for params in sides]
    torch.testing.assert_close(*norms, rtol=2e-3, atol=0)
    grads = [[param.grad.float() for param in params] for params in sides]
    torch.testing.assert_close(*grads, rtol=2e-3, atol=1e-7)


def test_it_counts_a_gradient_from_outside_the_optimizer():
    run, extra = twins(opt_level="O2"), nn.Parameter(torch.zeros(1))
    run.backward(0)
    extra.grad = torch.tensor([100.0])
    expected = math.hypot(100, clip_grad_norm_(run.plain.parameters(), math.inf))
    assert clip_grad_norm_([*run.model.parameters(), extra], 1).item() == pytest.approx(expected)
    assert extra.grad.item() == pytest.approx(100 / expected)


def test_after_an_overflow_it_returns_or_raises_and_the_step_is_skipped():
    run = twins(opt_level="O2")
    backward(run.model(0) * 1e6, run.optimizer)
    assert not clip_grad_norm_(run.model.parameters(), 1).isfinite()
    run.optimizer.step()
    run.check()
    run.zero_grad()
    backward(run.model(0) * 1e6, run.optimizer)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(run.model.parameters(), 1, error_if_nonfinite=True)
