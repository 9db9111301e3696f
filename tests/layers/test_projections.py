"""A gated MLP's bare projections have a backward of their own. Any other is called as a module."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from apex_adapt import amp, layers
from benchmarks.activations import layer_traffic

WIDTH, HIDDEN = 64, 96
NODES = {"TwoProjectionsBackward", "GateAndProjectionBackward"}


class MLP(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias), nn.Linear(WIDTH, HIDDEN, bias)
        self.down = nn.Linear(HIDDEN, WIDTH, bias)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class PackedMLP(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * HIDDEN, bias), nn.Linear(HIDDEN, WIDTH, bias)

    def forward(self, x):
        up, gate = self.up(x).chunk(2, -1)
        return self.down(up * F.gelu(gate))


def both(model, **options):
    fused = copy.deepcopy(model)
    assert layers.fuse_layers(fused, **options).fused
    return fused, model


def inputs():
    return torch.randn(64, 4, WIDTH, generator=torch.Generator().manual_seed(0)).transpose(0, 1)


def outcome(model, around=nullcontext):
    x = inputs().requires_grad_()
    with around():
        y = model(x)
    y.float().sin().mean(1).sum().backward()
    return y, x.grad, [p.grad for p in model.parameters()]


def own_nodes(y):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return {node.name() for node in nodes} & NODES


@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("kind", "nodes"), [(MLP, 2), (PackedMLP, 1)])
def test_they_have_the_unfused_results_and_gradients(kind, nodes, bias, recompute):
    ours, stock = map(outcome, both(kind(bias), recompute=recompute))
    assert_close(ours, stock)
    assert len(own_nodes(ours[0])) == nodes


def test_their_result_may_be_written_to():
    assert_close(*(outcome(nn.Sequential(m, nn.ReLU(inplace=True))) for m in both(MLP())))


@pytest.mark.parametrize(("keep_fp32", "nodes"), [([], 2), (["up"], 0), (["down"], 0)])
def test_at_o2_they_are_called_only_beside_an_fp32_weight(keep_fp32, nodes):
    options = {"half_dtype": torch.bfloat16, "keep_fp32": keep_fp32, "verbosity": 0}
    ours, stock = (outcome(amp.initialize(m, opt_level="O2", **options)) for m in both(MLP()))
    assert_close(ours, stock, rtol=0.05, atol=0.02)
    assert len(own_nodes(ours[0])) == nodes


@pytest.mark.parametrize("frozen", ["gate.weight", "up", "down.bias", "down.weight", "weight", ""])
def test_frozen_parameters_get_no_gradient(frozen):
    model = MLP()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_close(*map(outcome, both(model)))


def test_autocast_narrows_them_as_it_does_torchs():
    ours, stock = (outcome(m, lambda: torch.autocast("cpu", torch.bfloat16)) for m in both(MLP()))
    assert_close(ours, stock, rtol=0.05, atol=0.02)
    assert own_nodes(ours[0]) == NODES


def test_backward_may_run_under_autocast():
    def gradient(model, casts):
        x = inputs().requires_grad_()
        loss = model(x).square().sum()
        with casts:
            return torch.autograd.grad(loss, x)

    fused, model = both(MLP())
    assert_close(gradient(fused, torch.autocast("cpu")), gradient(model, nullcontext()))


@pytest.mark.parametrize("recompute", [True, False])
def test_second_and_batched_gradients_are_the_unfused_ones(recompute):
    def derivatives(model):
        wanted = [x := inputs().requires_grad_(), *model.parameters()]
        loss, weights = model(x).sin().mean(1).sum(), torch.tensor([1.0, -2.0])
        many = torch.autograd.grad(loss, wanted, weights, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(loss, wanted, create_graph=True)
        return many, torch.autograd.grad(sum(each.square().sum() for each in first), wanted)

    assert_close(*map(derivatives, both(MLP(), recompute=recompute)), rtol=1e-4, atol=1e-4)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func is F.linear else result


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@contextmanager
def in_fp32_at_o1(_):
    amp.register_float_function(F, "linear")
    amp.initialize(nn.Identity(), opt_level="O1", half_dtype=torch.bfloat16, verbosity=0)
    yield
    amp.reset()


def doubled(function):
    return lambda *args: 2 * function(*args)


def double_linears(module, _, y):
    return 2 * y if isinstance(module, nn.Linear) else y


OBSERVERS = {
    "a hook": lambda m: m.register_forward_hook(double_linears),
    "a hook before": lambda m: m.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "a backward hook": lambda m: m.register_full_backward_hook(lambda _, dx, dy: (2 * dx[0],)),
    "one before": lambda m: m.register_full_backward_pre_hook(lambda _, dy: (2 * dy[0],)),
    "a global hook": lambda _: nn.modules.module.register_module_forward_hook(double_linears),
    "a wrapper": lambda m: mock.patch.object(m, "forward", doubled(m.forward)),
    "a subclass": lambda m: nullcontext(setattr(m, "__class__", Doubled)),
    "a patched class": lambda _: mock.patch.object(
        nn.Linear, "forward", doubled(nn.Linear.forward)
    ),
    "a patched function": lambda _: mock.patch.object(F, "linear", doubled(F.linear)),
    "a function mode": lambda _: Doubling(),
    "a rule of amp's": in_fp32_at_o1,
}


@pytest.mark.parametrize("name", ["up", "down"])
@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
def test_whatever_changes_a_projections_call_applies(observe, name):
    ours, stock = (outcome(m, lambda m=m: observe(getattr(m, name))) for m in both(MLP()))
    assert_close(ours, stock, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("recompute", "most"), [(True, 133.5), (False, 118.5)])
def test_a_layer_of_llama_3_moves_so_many_widths_of_bytes_a_token(recompute, most, monkeypatch):
    """`torch.compile` moves 133.7."""
    pytest.importorskip("transformers")
    monkeypatch.setattr(amp._widen, "is_slow", lambda _: False)
    assert most - 1 < layer_traffic("fused", 128, recompute)[1] <= most


@contextmanager
def other_data(model):
    """As a quantizer does that gives the real values back before backward."""
    real = {parameter: parameter.data for parameter in model.parameters()}
    for parameter, data in real.items():
        parameter.data = data.sign() * data.abs().mean()
    yield
    for parameter, data in real.items():
        parameter.data = data


@pytest.mark.parametrize("kind", [MLP, PackedMLP])
def test_data_that_is_replaced_before_backward_gives_the_unfused_gradients(kind):
    ours, stock = (outcome(m, lambda m=m: other_data(m)) for m in both(kind()))
    assert_close(ours, stock)
    assert own_nodes(ours[0])
