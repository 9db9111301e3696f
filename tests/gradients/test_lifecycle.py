"""Gradients between one backward and the next, where the random sequences found faults."""

import math
import sys

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers
from apex_adapt.dispatch._walk import is_native
from benchmarks.update import python_calls
from tests.training import Twins, backward, initialize

levels = pytest.mark.parametrize("opt_level", ["O1", "O2"])


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))

    def forward(self, a=1.0, b=1.0):
        """The arguments are the gradients, and None leaves a parameter idle."""
        slopes = {self.a: a, self.b: b}
        return sum((x.float() * slope).sum() for x, slope in slopes.items() if slope is not None)


def start(momentum=0, **options):
    model = Pair()
    optimizer = optimizers.FusedSGD(model.parameters(), lr=1.0, momentum=momentum)
    return initialize(model, optimizer, **options)


@levels
def test_dropping_a_deferred_gradient_before_the_clip_changes_the_norm(opt_level):
    model, optimizer = start(opt_level=opt_level, defer_unscale=True)
    backward(model(3.0, 4.0), optimizer)
    model.b.grad = None
    assert optimizer.clip_optimizer_grad_norm_fused(100).item() == pytest.approx(math.hypot(3, 3))


def test_gradients_read_after_a_deferred_step_are_unscaled():
    model, optimizer = start(defer_unscale=True)
    backward(model(), optimizer)
    optimizer.step()
    assert [x.grad.tolist() for x in amp.master_params(optimizer)] == [[1, 1], [1, 1]]


@pytest.mark.parametrize("defer", [False, True])
def test_a_second_step_applies_the_same_clipped_gradients(defer):
    model, optimizer = start(opt_level="O2", defer_unscale=defer)
    backward(model(8.0, None), optimizer)
    optimizer.clip_optimizer_grad_norm_fused(1.0, math.inf)
    optimizer.step()
    optimizer.step()
    assert model.a.tolist() == [-2, -2]


def test_a_skipped_step_is_skipped_again_although_a_later_block_wiped_the_inf():
    model, optimizer = start()
    backward(model(math.inf), optimizer)
    backward(model(), optimizer)
    optimizer.step()
    optimizer.step()
    assert model.a.tolist() == [0, 0]


def test_an_optimizer_that_sat_out_an_overflowed_block_skips_with_the_other():
    model = Pair()
    both = [torch.optim.SGD([param], lr=1.0) for param in model.parameters()]
    initialize(model, both)
    backward(model(math.inf, None), both)
    backward(model(), both)
    both[1].step()
    assert amp.last_step_skipped(both[1])


@pytest.mark.usefixtures("each_backend")
def test_combining_keeps_a_gradient_that_first_comes_in_a_later_block():
    model, optimizer = start(combine_grad=True, defer_unscale=True)
    backward(model(b=None), optimizer)
    backward(model(), optimizer)
    optimizer.step()
    assert (model.a.tolist(), model.b.tolist()) == ([-2, -2], [-1, -1])


def test_a_dropped_gradient_leaves_the_flat_buffer():
    model, optimizer = start(combine_grad=True)
    backward(model(), optimizer)
    model.b.grad = None
    assert optimizer.get_optimizer_combined_grads()[0].sum() == 2


def test_clearing_the_model_after_a_delayed_block_clears_the_masters():
    model, optimizer = start(opt_level="O2")
    backward(model(), optimizer)
    backward(model(), optimizer, delay_unscale=True)
    model.zero_grad()
    assert [x.grad for x in amp.master_params(optimizer)] == [None, None]


def test_looking_at_zeroed_gradients_keeps_them_zero_rather_than_none():
    model, optimizer = start(momentum=0.5, opt_level="O2")
    backward(model(), optimizer)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    list(amp.master_params(optimizer))
    backward(model(b=None), optimizer)
    optimizer.step()
    assert model.b.tolist() == [-1.5, -1.5]


@pytest.mark.parametrize("fused_clip", [False, True])
def test_gradients_that_overlap_from_different_addresses_are_scaled_once(fused_clip):
    token, positions = nn.Parameter(torch.zeros(1, 1, 2)), nn.Parameter(torch.zeros(3, 2))
    x = torch.cat([torch.zeros(1, 2, 2), token], 1) + positions.unsqueeze(0)
    loss = (x * torch.ones(1, 3, 2)).sum()
    if fused_clip:
        (loss * 2).backward()
        assert token.grad.data_ptr() == positions.grad[2].data_ptr()
        optimizers.clip_grad_norm_([token, positions], 1.0, math.inf)
    else:
        model = nn.ParameterList([token, positions])
        backward(loss, initialize(model, optimizers.FusedSGD([token, positions], lr=1.0))[1])
    for param in (token, positions):
        torch.testing.assert_close(param.grad, torch.ones_like(param))


@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler_leaves_the_gradients_unscaled(unscales_first):
    model, scaler = Pair(), torch.amp.GradScaler("cpu")
    optimizer = optimizers.FusedSGD(model.parameters(), lr=1.0)
    scaler.scale(model(3.0)).backward()
    if unscales_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert (model.a.grad.tolist(), model.a.tolist()) == ([3, 3], [-3, -3])


def test_amp_wraps_no_method_of_our_own_optimizers():
    assert not {"step", "zero_grad", "add_param_group"} & set(vars(start(opt_level="O2")[1]))


def test_step_hooks_run_without_the_casts_and_a_closure_with_them():
    (_, optimizer), seen = start(opt_level="O1"), []
    optimizer.register_step_post_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    optimizer.step(lambda: seen.append(torch.is_autocast_enabled("cpu")))
    assert seen == [True, False]


def test_reset_takes_the_masters_type_off_torchs_lists():
    def listed():
        modules = torch.optim.Optimizer.__module__, "torch.utils._foreach_utils"
        return [list(sys.modules[name]._foreach_supported_types) for name in modules]

    before = listed()
    Twins("AdamW", opt_level="O2")
    assert all(len(now) == len(old) + 2 for now, old in zip(listed(), before))
    amp.reset()
    assert listed() == before


@pytest.mark.skipif(not is_native(), reason="Python walks the lists of tensors with this torch")
def test_an_update_at_o2_makes_at_most_150_python_calls(profile_keys):
    profile_keys(extends="cpu")
    assert max(dict(python_calls())["O2"].values()) <= 150
