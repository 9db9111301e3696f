import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import apex_adapt
from apex_adapt import layers
from tests.layers.samples import result_and_gradients


class MLP(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.down, self.up, self.gate = nn.Linear(5, 4), nn.Linear(4, 5), nn.Linear(4, 5)
        self.act, self.drop, self.body = nn.SiLU(), nn.Dropout(0.5), body

    def forward(self, x):
        return self.body(self, x)


class PackedMLP(MLP):
    def __init__(self, body):
        super().__init__(body)
        del self.gate
        self.up = nn.Linear(4, 10)


def swiglu(m, x):
    return m.down(m.act(m.gate(x)) * m.up(x))


def sigmoid_weighted(x):
    return x * torch.sigmoid(x)


def halves(m, x):
    gate, up = m.up(x).chunk(2, -1)
    return m.down(up * m.act(gate))


def halves_with_the_gate_last(m, x):
    up, gate = m.up(x).split(5, -1)
    return m.down(up * F.gelu(gate))


FUSED = {
    "swiglu": MLP(swiglu),
    "up first": MLP(lambda m, x: m.down(m.up(x) * F.silu(m.gate(x)))),
    "geglu": MLP(lambda m, x: m.down(F.gelu(m.gate(x)) * m.up(x))),
    "tanh geglu": MLP(lambda m, x: m.down(F.gelu(m.gate(x), approximate="tanh") * m.up(x))),
    "dropout": MLP(lambda m, x: m.drop(m.down(m.drop(m.act(m.gate(x)) * m.up(x))))),
    "in place": MLP(lambda m, x: m.down(F.silu(m.gate(x), inplace=True).mul_(m.up(x)))),
    "written out": MLP(lambda m, x: m.down(sigmoid_weighted(m.gate(x)) * m.up(x))),
    "halves": PackedMLP(halves),
    "gate last": PackedMLP(halves_with_the_gate_last),
}
LEFT = {
    "relu": lambda m, x: m.down(F.relu(m.gate(x)) * m.up(x)),
    "clamped": lambda m, x: m.down(m.act(m.gate(x)) * m.up(x).clamp(-1000, 1000)),
    "detached": lambda m, x: m.down(m.act(m.gate(x)).detach() * m.up(x)),
    "scaled": lambda m, x: swiglu(m, x) * 1.001,
    "scaled in place": lambda m, x: swiglu(m, x).mul_(2),
    "residual": lambda m, x: swiglu(m, x) + x,
    "dropout in training": lambda m, x: F.dropout(swiglu(m, x), 0.5, m.training),
    "reads a weight": lambda m, x: F.linear(m.act(m.gate(x)) * m.up(x), m.down.weight),
}


def outcome(mlp):
    torch.manual_seed(1)
    inputs = [(3 * torch.randn(2, 3, 4)).requires_grad_(), *mlp.parameters()]
    return result_and_gradients(lambda x, *_: mlp(x), inputs)


@pytest.mark.parametrize("mlp", FUSED.values(), ids=FUSED)
def test_a_gated_mlp_is_fused(mlp, profile_keys):
    profile_keys(strict=True)
    expected, gated = outcome(mlp), []
    mlp.down.register_forward_pre_hook(lambda _, args: gated.append(args[0]))
    assert layers.fuse_layers(mlp) == ({"": type(mlp).__name__}, {})
    assert not gated
    with torch.profiler.profile() as profiler:
        assert_close(outcome(mlp), expected)
    assert any(event.name.startswith("FusedGated") for event in profiler.events())
    assert len(gated) == 1


@pytest.mark.parametrize("body", LEFT.values(), ids=LEFT)
def test_an_mlp_that_differs_is_left_and_reported(body):
    mlp = MLP(body).eval()
    report = layers.fuse_layers(mlp)
    assert (report.fused, list(report.skipped), type(mlp)) == ({}, [""], MLP)


def test_an_mlp_with_a_parameter_of_its_own_is_left():
    mlp = MLP(lambda m, x: swiglu(m, x) * m.scale)
    mlp.scale = nn.Parameter(torch.ones(()))
    assert "does more than the formula" in layers.fuse_layers(mlp).skipped[""]


@pytest.mark.parametrize("change", ["hook", "replacement"])
def test_a_later_change_to_the_activation_takes_effect(change, profile_keys):
    profile_keys(strict=False, ops={"gated": "cpu"})
    mlp, x = MLP(swiglu), torch.randn(3, 4)
    layers.fuse_layers(mlp)
    if change == "hook":
        mlp.act.register_forward_hook(lambda _, args, output: args[0].tanh())
    else:
        mlp.act = nn.Tanh()
    assert_close(mlp(x), mlp.down(mlp.gate(x).tanh() * mlp.up(x)))
    assert re.search("MLP, which .* needs the unfused module", apex_adapt.explain())


def test_projections_of_two_dtypes_are_promoted_as_before(profile_keys):
    profile_keys(strict=True)
    mlp = MLP(swiglu)
    mlp.up.register_forward_hook(lambda _, args, output: output.bfloat16())
    expected = outcome(mlp)
    assert layers.fuse_layers(mlp).fused
    assert_close(outcome(mlp), expected)


def test_a_gate_that_the_model_widens_does_not_overflow_in_float16(profile_keys):
    profile_keys(strict=True)
    mlp = MLP(lambda m, x: m.down(m.act(m.gate(x).float()) * m.up(x))).half()
    mlp.down.float()
    x = 2000 * torch.randn(3, 4).half()
    expected = mlp(x)
    assert layers.fuse_layers(mlp).fused
    assert expected.abs().max() > 1e5
    assert_close(mlp(x), expected, rtol=1e-4, atol=0)


def test_a_cast_to_the_last_weights_dtype_follows_that_weight(profile_keys):
    """As in T5, which keeps that weight in fp32."""
    profile_keys(strict=True)
    mlp = MLP(lambda m, x: m.down((m.act(m.gate(x)) * m.up(x)).to(m.down.weight.dtype))).bfloat16()
    x = torch.randn(3, 4).bfloat16()
    expected = mlp(x)
    assert layers.fuse_layers(mlp).fused
    assert_close(mlp(x), expected, rtol=0.02, atol=0.01)
    mlp.down.float()
    assert_close(mlp(x), expected.float(), rtol=0.02, atol=0.01)


def test_a_small_call_is_left_to_the_models_code():
    mlp, gated = MLP(swiglu), []
    mlp.down.register_forward_pre_hook(lambda _, args: gated.append(args[0].grad_fn.name()))
    layers.fuse_layers(mlp)
    for rows in (1023, 1024):
        mlp(torch.randn(rows, 4))
    assert gated == ["MulBackward0", "FusedGatedBackward"]
    assert "torch's own op is faster" in apex_adapt.explain()


class WrittenGELU(nn.Module):
    cube = 0.044715

    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + self.cube * x**3)))


def test_a_gelu_that_is_written_out_becomes_one_op_while_it_is_gelu():
    model = nn.Sequential(WrittenGELU(), nn.GELU("tanh"))
    x = (3 * torch.randn(5, 7)).requires_grad_()
    expected = result_and_gradients(model[0], [x])
    assert layers.fuse_layers(model) == ({"0": "WrittenGELU"}, {})
    assert_close(result_and_gradients(model[0], [x]), expected)
    assert model[0](x).grad_fn.name() == "GeluBackward0"
    model[0].cube = 1.0
    assert_close(model[0](x), WrittenGELU.forward(model[0], x))


def test_a_gate_takes_such_a_gelu_in(profile_keys):
    profile_keys(strict=True)
    mlp = MLP(swiglu)
    mlp.act = WrittenGELU()
    expected = outcome(mlp)
    assert list(layers.fuse_layers(mlp).fused) == ["", "act"]
    assert_close(outcome(mlp), expected)
