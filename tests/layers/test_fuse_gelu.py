"""An MLP's bias goes into the GELU's kernel, where its projection is one product and no more."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex_adapt import amp, layers
from tests.layers.test_fuse_gates import WrittenGELU
from tests.layers.test_projections import MLP as GatedMLP
from tests.layers.test_projections import OBSERVERS, WIDTH, inputs, other_data, outcome, own_nodes
from tests.layers.test_recompute import watch_inputs
from tests.training import assert_identical


class Transposed(nn.Module):
    def __init__(self, product=None):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 8)
        self.bias, self.product = nn.Parameter(torch.randn(WIDTH)), product

    def forward(self, x):
        if self.product is not None:
            return self.product(self, x)
        return torch.addmm(self.bias, rows(x), self.weight).view(*x.size()[:-1], WIDTH)


def rows(x):
    return x.reshape(-1, x.size(-1))


class MLP(nn.Module):
    def __init__(self, act=nn.GELU, up=None, between=None):
        super().__init__()
        self.up, self.act = up or nn.Linear(WIDTH, WIDTH), act()
        self.down, self.between = nn.Linear(WIDTH, WIDTH), between

    def forward(self, x):
        z = self.up(x)
        return self.down(self.act(z) if self.between is None else self.between(self, z))


def both(model, **options):
    fused = copy.deepcopy(model)
    assert not layers.fuse_layers(fused, **options).skipped
    return fused, model


def is_fused(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return any(node.name() == "FusedBiasActBackward" for node in nodes)


def assert_alike(model, fuses, around=lambda _: nullcontext(), tolerance=2e-5):
    ours, stock = (outcome(each, partial(around, each)) for each in both(model))
    assert_close(ours, stock, rtol=tolerance, atol=tolerance)
    assert is_fused(ours[0]) is fuses


@pytest.mark.parametrize("up", [lambda: None, Transposed])
@pytest.mark.parametrize("act", [nn.GELU, partial(nn.GELU, "tanh"), WrittenGELU])
def test_each_form_has_the_unfused_results_and_gradients(act, up):
    assert_alike(MLP(act, up()), True)


def test_it_is_narrowed_by_autocast_and_by_amp():
    assert_alike(MLP(), True, lambda _: torch.autocast("cpu", torch.bfloat16), 0.03)
    options = {"opt_level": "O2", "half_dtype": torch.bfloat16, "verbosity": 0}
    ours, stock = (outcome(amp.initialize(each, **options)) for each in both(MLP()))
    assert_close(ours, stock, rtol=0.03, atol=0.03)
    assert is_fused(ours[0])


PRODUCTS = {
    "scaled": lambda m, x: torch.addmm(m.bias, rows(x), m.weight, beta=2).view(*x.shape),
    "twice": lambda m, x: F.linear(F.linear(x, m.weight, m.bias), m.weight, m.bias),
    "with the bias again": lambda m, x: F.linear(x, m.weight, m.bias) + m.bias,
    "left in rows": lambda m, x: torch.addmm(m.bias, rows(x), m.weight),
    "in another shape": lambda m, x: F.linear(x, m.weight, m.bias).view(
        x.size(1), x.size(0), WIDTH
    ),
    "of a detached weight": lambda m, x: F.linear(x, m.weight.detach(), m.bias),
    "with a branch on the length": lambda m, x: F.linear(
        x, m.weight, m.bias if x.size(0) > 9 else None
    ),
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_a_projection_that_does_more_is_called(product):
    assert_alike(MLP(up=Transposed(product)), False)


def test_a_parametrized_or_frozen_projection_is_called():
    assert_alike(MLP(up=parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))), False)
    assert_alike(MLP(up=nn.Linear(WIDTH, WIDTH).requires_grad_(False)), False)


BETWEEN = {
    "ReLU": lambda m, z: z.relu(),
    "a sigmoid's approximation": lambda m, z: z * (1.702 * z).sigmoid(),
    "a skip": lambda m, z: m.act(z) + z,
    "twice": lambda m, z: m.act(m.down(m.act(z))),
    "kept": lambda m, z: setattr(m, "kept", z) or m.act(z),
    "of the other projection": lambda m, z: m.act(m.down(z)),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_an_mlp_that_does_more_runs_its_own_code(between):
    assert_alike(MLP(between=between), False)


@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
def test_whatever_changes_the_projections_call_applies(observe):
    assert_alike(MLP(), False, lambda model: observe(model.up), 1e-4)


def test_changes_after_the_first_call_are_followed():
    models = both(MLP(up=Transposed()))
    for change in (
        lambda model: None,
        lambda model: setattr(model.act, "approximate", "tanh"),
        lambda model: setattr(model.up, "product", lambda m, x: F.linear(x, m.weight, m.bias)),
        lambda model: model.act.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    ):
        for model in models:
            change(model)
        assert_close(*map(outcome, models), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_may_be_checkpointed(reentrant):
    def checkpointed(model):
        x = inputs().requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).sin().mean(1).sum().backward()
        return x.grad, [p.grad for p in model.parameters()]

    assert_close(*map(checkpointed, both(MLP())))


def test_the_result_of_a_written_gelu_is_still_made_again_with_the_same_bits():
    def run(recompute):
        fused = nn.Sequential(copy.deepcopy(model), nn.LayerNorm(WIDTH))
        layers.fuse_layers(fused, recompute=recompute)
        seen = watch_inputs(fused[0].down)
        y = fused(inputs())
        assert is_fused(y)
        assert seen[0].expired() is recompute
        return torch.autograd.grad(y.sin().sum(), list(fused.parameters()))

    model = MLP(WrittenGELU)
    assert_identical(run(True), run(False))


@pytest.mark.parametrize("up", [lambda: None, Transposed])
def test_data_that_is_replaced_before_backward_gives_the_unfused_gradients(up):
    assert_alike(MLP(up=up()), True, other_data)


def test_a_patched_linear_does_not_reach_a_projection_that_never_calls_it():
    assert_alike(MLP(up=Transposed()), True, OBSERVERS["a patched function"])


@pytest.mark.parametrize("around", [other_data, OBSERVERS["a patched function"]])
def test_so_it_is_with_transposed_projections_around_a_gate(around):
    model = GatedMLP()
    for name in ("gate", "up", "down"):
        setattr(model, name, projection := Transposed())
        projection.in_features = projection.out_features = WIDTH
    ours, stock = (outcome(each, partial(around, each)) for each in both(model))
    assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    assert len(own_nodes(ours[0])) == 2
