"""Scripts that do unusual but ordinary things. Each must end as it does in plain fp32 torch."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers
from tests.training import initialize

FP16, BF16 = {"loss_scale": 1024.0}, {"half_dtype": torch.bfloat16}
WAYS = {
    "O1": ({"opt_level": "O1", **FP16}, None),
    "O1 fused": ({"opt_level": "O1", **FP16}, {}),
    "O2": ({"opt_level": "O2", **FP16}, None),
    "O2 fused": ({"opt_level": "O2", **FP16}, {}),
    "O2 flat": ({"opt_level": "O2", "combine_grad": True, **FP16}, {}),
    "O2 narrow": ({"opt_level": "O2", **BF16}, {"storage": "16bit"}),
    "O2 offloaded": ({"opt_level": "O2", **FP16}, {"offload": True}),
    "offloaded": (None, {"offload": True}),
    "fused": (None, {}),
}


class Script:
    """With no arguments it is plain torch."""

    def __init__(self, options=None, fused=None):
        torch.manual_seed(0)
        self.options, self.fused = options, fused
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.params, self.start = list(self.model.parameters()), self.values()

    def sgd(self, params):
        if self.fused is None:
            return torch.optim.SGD(params, lr=0.3, momentum=0.5)
        return optimizers.FusedSGD(params, lr=0.3, momentum=0.5, **self.fused)

    def set_up(self, optimizer=None, **options):
        optimizer = optimizer or self.sgd(self.params)
        if self.options:
            initialize(self.model, optimizer, **{**self.options, **options})
        return optimizer

    def step_in_backward(self, optimizer):
        if self.fused is not None:
            optimizer.step_in_backward(bucket_cap_mb=0)

    def loss(self):
        return (self.model(torch.randn(16, 8)).float() - 1).square().mean()

    def block(self, loss, optimizer):
        return amp.scale_loss(loss, optimizer) if self.options else nullcontext(loss)

    def backward(self, optimizer, factor=1.0, **options):
        with self.block(self.loss() * factor, optimizer) as scaled:
            scaled.backward(**options)

    def train(self, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            self.backward(optimizer)
            optimizer.step()

    def values(self):
        return torch.cat([x.float().flatten() for x in self.model.state_dict().values()])


def in_each(*ways, but=()):
    """Makes a test of a script, which returns its result, or None for the weights' movement."""

    def decorate(script):
        def result(*options):
            run = Script(*options)
            returned = script(run)
            return run.values() - run.start if returned is None else returned.detach().float()

        @pytest.mark.parametrize("way", [way for way in ways or WAYS if way not in but])
        def test(way):
            expected = result()
            assert (result(*WAYS[way]) - expected).norm() < 0.04 * expected.norm()

        return test

    return decorate


@pytest.mark.filterwarnings("ignore:Using backward")
class TestCreateGraph:
    @staticmethod
    @in_each(but=("O2 offloaded", "offloaded"))
    def test_hessian_vector_products_of_a_sum_of_gradients(run):
        optimizer = run.set_up()
        run.backward(optimizer, create_graph=True)
        run.backward(optimizer, create_graph=True)
        grads = [x.grad for x in run.params]
        products = torch.autograd.grad(grads, run.params, [torch.full_like(x, 0.01) for x in grads])
        return torch.cat([x.flatten() for x in products])


@in_each()
def test_a_second_optimizer_beside_the_first(run):
    first = run.set_up()
    run.train(first)
    run.train(run.sgd(run.params))
    run.train(run.sgd(run.params[2:]))
    run.train(first)


@in_each("O2", "O2 fused", "O2 narrow")
def test_a_new_stock_optimizer_that_no_block_names(run):
    run.train(run.set_up(loss_scale=1))
    optimizer = torch.optim.Adam(run.params, 0.01, eps=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        run.loss().backward()
        optimizer.step()


@in_each()
def test_a_plain_tensor_in_an_optimizer_of_its_own(run):
    optimizer, alpha = run.set_up(), torch.ones(1, requires_grad=True)
    its_own = torch.optim.SGD([alpha], lr=0.1)
    for _ in range(3):
        its_own.zero_grad()
        run.backward(optimizer, alpha.sum())
        nn.utils.clip_grad_norm_([alpha], 10.0)
        its_own.step()
    return alpha - 1


@in_each("O1", "O2 fused")
def test_a_plain_tensor_whose_optimizer_is_made_after_its_gradient(run):
    optimizer, alpha = run.set_up(), torch.ones(1, requires_grad=True)
    run.backward(optimizer, alpha.sum())
    its_own = torch.optim.SGD([alpha], lr=0.1)
    nn.utils.clip_grad_norm_([alpha], 10.0)
    its_own.step()
    return alpha - 1


def test_an_optimizer_is_refused_a_scaled_gradient_that_was_edited():
    run, alpha = Script(*WAYS["O2 fused"]), torch.ones(1, requires_grad=True)
    run.backward(run.set_up(), alpha.sum())
    alpha.grad.clamp_(max=10)
    with pytest.raises(RuntimeError, match="before it was in any optimizer"):
        torch.optim.SGD([alpha])
    alpha.grad.zero_()
    torch.optim.SGD([alpha])


@in_each()
def test_gradients_zeroed_by_hand_after_an_overflow(run):
    optimizer = run.set_up()
    for factor in (float("nan"), 1.0, 1.0):
        run.backward(optimizer, factor)
        if factor == 1:
            optimizer.step()
        for param in run.params:
            param.grad.data.zero_()


@in_each()
def test_gradients_zeroed_inside_the_block(run):
    optimizer = run.set_up()
    for _ in range(3):
        with run.block(run.loss(), optimizer) as scaled:
            for param in run.params:
                if param.grad is not None:
                    param.grad.zero_()
            scaled.backward()
        optimizer.step()


@in_each()
def test_a_hook_that_assigns_the_gradient(run):
    optimizer = run.set_up(loss_scale=1)
    for param in run.params:
        param.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", x.grad.clone()))
    for _ in range(3):
        run.loss().backward()
        assert all(x.grad is not None for x in run.params)
    optimizer.step()


def mask(param):
    param.grad[:4] = 0


@in_each()
def test_a_hook_that_masks_the_gradient(run):
    optimizer = run.set_up()
    for param in run.params:
        param.register_post_accumulate_grad_hook(mask)
    run.train(optimizer)


@in_each("fused", "O2 narrow")
def test_a_hook_that_masks_the_gradient_before_a_step_in_backward(run):
    optimizer = run.set_up()
    run.step_in_backward(optimizer)
    for param in run.params:
        param.register_post_accumulate_grad_hook(mask)
    run.train(optimizer)


@in_each("fused", "O2 narrow")
def test_a_group_added_to_a_step_in_backward(run):
    optimizer = run.set_up(run.sgd(run.params[2:]))
    run.step_in_backward(optimizer)
    run.train(optimizer)
    run.model.zero_grad()
    optimizer.add_param_group({"params": run.params[:2]})
    run.backward(optimizer)
    optimizer.step()


@in_each()
def test_deleting_a_gradient_in_the_optimizers_groups(run):
    optimizer = run.set_up()
    run.backward(optimizer)
    del optimizer.param_groups[0]["params"][0].grad
    optimizer.step()


@in_each("offloaded", "O2 offloaded")
def test_writes_that_leave_the_sum_of_a_weights_bits_alone(run):
    optimizer = run.set_up()
    run.train(optimizer)
    run.params[0].data.neg_()
    run.train(optimizer)


class Sam(torch.optim.Optimizer):
    def __init__(self, params, make):
        super().__init__(params, {})
        self.base = make(self.param_groups)
        self.param_groups = self.base.param_groups

    def second_step(self):
        self.base.step()
        self.zero_grad()


@in_each("O1", "O2", "O2 fused")
def test_a_wrapper_that_steps_from_another_method(run):
    optimizer = run.set_up(Sam(run.params, run.sgd))
    for overflows in (False, True, False):
        run.backward(optimizer, float("inf") if overflows else 1.0)
        if run.options or not overflows:
            optimizer.second_step()
        optimizer.zero_grad()


@in_each("O1", "O2", "O2 fused")
def test_nested_blocks_that_share_a_parameter_of_no_optimizer(run):
    first, second = run.sgd(run.params[:1]), run.sgd(run.params[1:2])
    run.set_up([first, second], loss_scale="dynamic", dynamic_init_scale=64, scale_window=1)
    with run.block(run.loss(), first) as one, run.block(run.loss(), second) as other:
        one.backward()
        other.backward()
    return torch.cat([x.grad.float().flatten() for x in run.params])


def test_a_write_to_a_16_bit_buffer_that_was_assigned_as_a_gradient_is_refused():
    run = Script(*WAYS["O2"])
    optimizer, weight = run.set_up(), run.params[0]
    flat = weight.new_zeros(100)
    weight.grad = flat[:64].view_as(weight)
    run.backward(optimizer)
    flat.mul_(0.5)
    with pytest.raises(RuntimeError, match=r"Assign a torch\.float32 tensor"):
        optimizer.step()


def test_a_step_pre_hook_is_refused_before_a_step_in_backward():
    run = Script(*WAYS["fused"])
    optimizer = run.set_up()
    run.step_in_backward(optimizer)
    optimizer.register_step_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match="a step pre-hook"):
        run.backward(optimizer)
    assert torch.equal(run.values(), run.start)
