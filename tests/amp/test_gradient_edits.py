"""What users do to gradients between backward and step."""

import warnings
import weakref

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers
from tests.training import OPTIMIZERS, Dot, Twins, backward, initialize

levels = pytest.mark.parametrize("opt_level", ["O1", "O2"])
setups = pytest.mark.parametrize(
    ("name", "defer"), [*((name, False) for name in OPTIMIZERS), ("FusedSGD", True)]
)


@levels
@setups
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_either_zero_grad_matches_torch(opt_level, name, defer, set_to_none, owner, combine_grad):
    twins = Twins(name, opt_level=opt_level, combine_grad=combine_grad, defer_unscale=defer)

    def clear():
        getattr(twins, owner).zero_grad(set_to_none=set_to_none)
        twins.plain.zero_grad(set_to_none=set_to_none)

    for step in range(4):
        twins.backward(step, idle=[0] if step == 1 else [])
        if step == 2:  # thrown away without a step, as in a GAN
            clear()
            twins.backward(9, idle=[1])
        twins.step()
        clear()
    twins.step()
    twins.check()


@levels
@setups
@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_clearing_the_model_reaches_a_parameter_that_sat_the_last_block_out(
    opt_level, name, defer, delay, set_to_none, combine_grad
):
    twins = Twins(name, opt_level=opt_level, combine_grad=combine_grad, defer_unscale=defer)
    twins.backward(0)
    twins.backward(1, idle=[0], delay_unscale=delay)
    for model in (twins.model, twins.plain):
        model.zero_grad(set_to_none)
    twins.backward(2)
    twins.step()
    twins.check()


@levels
@setups
def test_a_step_before_any_backward_does_nothing(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    assert twins.optimizer.clip_optimizer_grad_norm_fused(1.0) == 0
    twins.step()
    twins.check()
    assert not twins.optimizer.state


@levels
@setups
@pytest.mark.parametrize("edit", ["clip", "data", "replace", "replace_data", "drop", "transpose"])
def test_edits_of_the_master_gradients_count(opt_level, name, defer, edit, combine_grad):
    twins = Twins(name, opt_level=opt_level, combine_grad=combine_grad, defer_unscale=defer)
    for step in range(3):
        twins.zero_grad()
        twins.backward(step)
        for params in (list(amp.master_params(twins.optimizer)), list(twins.plain.parameters())):
            param = params[1]
            if edit == "clip":
                nn.utils.clip_grad_norm_(params, 0.5)
            elif edit == "data":
                param.grad.data.mul_(3)
            elif edit == "replace":
                param.grad = param.grad * 3
            elif edit == "replace_data":
                param.grad.data = param.grad * 3
            elif edit == "transpose":
                param.grad = (param.grad * 3).t().contiguous().t()
            else:
                param.grad = None
        twins.clip(2.0)
        twins.step()
    twins.check()


@levels
@setups
def test_dropping_a_model_gradient_after_the_clip_leaves_it_alone(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.backward(0)
    twins.clip(0.5)
    twins.model.weights[0].grad = twins.plain.weights[0].grad = None
    twins.step()
    twins.check()


@levels
@setups
def test_clips_compose_with_each_other_and_with_more_backward(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer, half_dtype=torch.float16)
    twins.backward(0)
    twins.clip(0.5, torch.inf)
    twins.clip(2.0)
    twins.backward(1)
    twins.step()
    twins.check()


def assert_true_gradients(twins):
    masters = amp.master_params(twins.optimizer)
    for weight, master, plain in zip(twins.model.parameters(), masters, twins.plain.parameters()):
        assert weight.grad is master.grad
        torch.testing.assert_close(weight.grad, plain.grad)


@levels
@setups
def test_a_read_after_the_fused_clip_finds_clipped_gradients(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.backward(0)
    twins.clip(0.5)
    assert_true_gradients(twins)


@levels
@setups
@pytest.mark.parametrize("clips_first", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model: model.weights[0].grad.data.clamp_(-0.01, 0.01),
        lambda model: setattr(model.weights[0], "grad", model.weights[0].grad + 2),
        lambda model: setattr(model.weights[0].grad, "data", model.weights[0].grad + 2),
        lambda model: model(5).backward(),
    ],
)
def test_edits_of_the_models_gradients_count(opt_level, name, defer, clips_first, edit):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.backward(0)
    if clips_first:
        twins.clip(0.5)
    edit(twins.model), edit(twins.plain)
    twins.step()
    twins.check()


@levels
@setups
def test_a_plain_backward_before_a_block_counts(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.model(5).backward(), twins.plain(5).backward()
    twins.backward(0)
    assert_true_gradients(twins)


@levels
@setups
def test_a_gradient_that_a_script_keeps_stays_as_it_was(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.backward(0)
    kept = twins.model.weights[0].grad
    twins.iterate(1)
    assert torch.equal(kept, twins.model.coefficients(0)[0])


@levels
@setups
def test_a_gradient_that_is_zeroed_in_place_stays_the_same_tensor(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.backward(0)
    kept = twins.model.weights[0].grad
    twins.zero_grad(set_to_none=False)
    twins.backward(1)
    assert torch.equal(kept, twins.model.coefficients(1)[0])


@pytest.mark.parametrize("clears", ["optimizer", "model", "each"])
def test_gradients_that_nobody_reads_are_never_widened(clears):
    twins = Twins(opt_level="O2")
    twins.iterate(0)
    twins.zero_grad()
    loss = twins.model(1)
    with amp.scale_loss(loss, twins.optimizer) as scaled:
        scaled.backward()
    with torch.profiler.profile(profile_memory=True) as trace:
        twins.optimizer.clip_optimizer_grad_norm_fused(1.0)
        twins.optimizer.step()
        for param in twins.model.parameters() if clears == "each" else ():
            param.grad = None
        getattr(twins, clears, twins.model).zero_grad()
    assert max(event.self_cpu_memory_usage for event in trace.events()) < 33 * 4


def test_gradients_outlive_their_optimizer():
    model = Dot()
    optimizer = optimizers.FusedSGD(model.parameters(), lr=1.0)
    initialize(model, optimizer, opt_level="O2")
    backward(model(0), optimizer)
    del optimizer
    torch.testing.assert_close([x.grad for x in model.parameters()], model.coefficients(0))


def test_a_gradient_that_does_not_fit_is_refused():
    twins = Twins(opt_level="O2")
    with pytest.raises(RuntimeError, match=r"shape \(3,\).*shape \(70,\)"):
        twins.model.weights[0].grad = torch.ones(3)


@levels
@setups
def test_cleared_gradients_are_freed(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.iterate(0)
    storage = weakref.ref(twins.model.weights[0].grad.untyped_storage())
    twins.model.zero_grad()
    assert storage() is None


@levels
@setups
def test_backward_may_create_a_graph(opt_level, name, defer, combine_grad):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer, combine_grad=combine_grad)
    for step in range(3):
        twins.zero_grad(set_to_none=False)
        loss = twins.model(step) + 0 * (twins.model.weights[0].float() ** 2).sum()
        with amp.scale_loss(loss, twins.optimizer) as scaled, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using backward")
            scaled.backward(create_graph=True)
        twins.plain(step).backward()
        twins.step()
    twins.check()
