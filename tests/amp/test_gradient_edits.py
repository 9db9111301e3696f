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


@levels
@pytest.mark.parametrize("name", ["FusedSGD", "AdamW"])
def test_only_a_fused_optimizer_leaves_its_clip_pending(opt_level, name):
    twins = Twins(name, opt_level=opt_level)
    twins.backward(0)
    twins.clip(0.5)
    expected = twins.model.coefficients(0)[0] if name == "FusedSGD" else twins.plain.weights[0].grad
    torch.testing.assert_close(next(amp.master_params(twins.optimizer)).grad, expected)


@levels
def test_an_edit_after_a_pending_clip_is_refused(opt_level):
    twins = Twins("FusedSGD", opt_level=opt_level)
    twins.backward(0)
    twins.optimizer.clip_optimizer_grad_norm_fused(0.5)
    next(amp.master_params(twins.optimizer)).grad.add_(1)
    with pytest.raises(RuntimeError, match="Clip after the last change"):
        twins.optimizer.step()
    twins.plain.weights[0].grad.add_(1)
    twins.clip(0.5)
    twins.step()
    twins.check()


@levels
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        lambda model: setattr(model.weights[0], "grad", model.weights[0].grad * 2),
        lambda model: setattr(model.weights[0].grad, "data", model.weights[0].grad * 2),
    ],
)
def test_defer_unscale_refuses_an_edit_of_scaled_gradients(opt_level, edit, combine_grad):
    twins = Twins(opt_level=opt_level, defer_unscale=True, combine_grad=combine_grad)
    backward(twins.model(0), twins.optimizer)
    assert torch.equal(twins.model.weights[0].grad.float(), twins.model.coefficients(0)[0] * 128)
    edit(twins.model)
    with pytest.raises(RuntimeError, match="defer_unscale"):
        twins.optimizer.step()
    twins.iterate(1)
    twins.check()


def test_fused_sgd_can_do_without_master_gradients():
    model = Dot()
    optimizer = optimizers.FusedSGD(model.parameters(), lr=1.0, materialize_master_grads=False)
    initialize(model, optimizer, opt_level="O2")
    expected = model.state_dict()["weights.0"] - model.coefficients(0)[0]
    backward(model(0), optimizer)
    assert optimizer.param_groups[0]["params"][0].grad is None
    optimizer.step()
    torch.testing.assert_close(model.state_dict()["weights.0"], expected)


def test_clipping_the_scaled_model_gradients_at_o2_warns():
    twins = Twins(opt_level="O2")
    twins.backward(0)
    nn.utils.clip_grad_norm_(twins.model.parameters(), 1.0)
    with pytest.warns(UserWarning, match=r"no effect on the update.*master_params"):
        twins.step()
    twins.check()


def test_gradients_of_unknown_scale_are_discarded_with_a_warning():
    twins = Twins(opt_level="O2")
    twins.model(5).backward()
    with pytest.warns(UserWarning, match="discarded"):
        twins.backward(0)
    twins.step()
    twins.check()


@levels
@setups
def test_cleared_gradients_are_freed_by_the_next_forward(opt_level, name, defer):
    twins = Twins(name, opt_level=opt_level, defer_unscale=defer)
    twins.iterate(0)
    storage = weakref.ref(twins.model.weights[0].grad.untyped_storage())
    twins.model.zero_grad()
    twins.model(1)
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
