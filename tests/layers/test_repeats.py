"""A call like an earlier one takes a shortcut, and anything that tells them apart is followed."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from apex_adapt import amp, layers, profiler
from apex_adapt.dispatch._runtime import Runtime
from apex_adapt.layers._fuse._proofs import Proofs
from apex_adapt.optimizers import FusedAdam
from apex_adapt.weights import Weight
from examples import tiny_llama
from examples.tiny_llama import MLP, TinyLlama

WIDTH = 8


class WrittenRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 0.1

    def forward(self, x):
        eps = self.eps if self.training else 2 * self.eps
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * self.weight


@pytest.fixture(autouse=True)
def native_kernels(profile_keys):
    profile_keys()


def warmed_up(model, *inputs):
    """The model, and a fused twin that has learned its shortcuts."""
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    twin = copy.deepcopy(model)
    assert not layers.fuse_layers(twin).skipped
    for _ in range(3):
        outcome(twin, *inputs)
    return model, twin


def outcome(model, *inputs):
    y = model(*inputs)
    y = getattr(y, "loss", y)
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return y, torch.autograd.grad(y.sin().sum(), leaves) if y.requires_grad else ()


def rows(*shape):
    return torch.randn(*shape or (3, WIDTH), requires_grad=True)


def test_a_repeated_step_looks_for_no_proof_and_no_kernel():
    tokens = torch.randint(19, (1, 4))
    model, twin = warmed_up(TinyLlama(19, 16, 24, layers=2, heads=2), tokens, tokens)
    with mock.patch.object(Proofs, "outcome", side_effect=AssertionError), mock.patch.object(
        Runtime, "leaves_to_torch", side_effect=AssertionError
    ), mock.patch.object(Runtime, "_layer_kernel", side_effect=AssertionError):
        actual = outcome(twin, tokens, tokens)
    assert_close(actual, outcome(model, tokens, tokens))


CHANGES = {
    "eps": lambda m: setattr(m, "eps", 0.7),
    "evaluation": lambda m: m.eval(),
    "a new weight": lambda m: setattr(m, "weight", nn.Parameter(torch.arange(8.0))),
    "a strided weight": lambda m: setattr(m.weight, "data", torch.arange(16.0)[::2]),
    "a frozen weight": lambda m: m.requires_grad_(False),
    "a parametrization": lambda m: nn.utils.parametrize.register_parametrization(
        m, "weight", nn.Tanh()
    ),
    "a bias": lambda m: setattr(m, "bias", nn.Parameter(torch.arange(8.0))),
}
NORMS = [WrittenRMSNorm, nn.RMSNorm, nn.LayerNorm, partial(nn.LayerNorm, bias=False)]


@pytest.mark.parametrize("norm", NORMS)
def test_a_change_to_one_of_the_modules_that_share_a_shortcut_is_followed(norm):
    for name, change in CHANGES.items():
        x = rows()
        models = warmed_up(nn.Sequential(norm(WIDTH), norm(WIDTH)), x)
        for model in models:
            if name != "a bias" or isinstance(model[1], nn.LayerNorm):
                change(model[1])
        for _ in range(3):
            assert_close(*(outcome(model, x) for model in models), msg=name)


@pytest.mark.parametrize("norm", NORMS)
def test_another_input_or_state_of_the_thread_is_followed(norm):
    models = warmed_up(norm(WIDTH), rows())
    negated = torch.randn(3, WIDTH, dtype=torch.cfloat).conj().imag
    for x in (rows(5, WIDTH), rows(WIDTH, 3).T, rows().detach(), negated):
        assert_close(*(outcome(model, x) for model in models))
    x = rows()
    for state in (torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")):
        with state():
            assert_close(*(outcome(model, x) for model in models))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        assert_close(*(tuple(forward_ad.unpack_dual(model(dual))) for model in models))
    batch = rows(2, 3, WIDTH)
    assert_close(*(torch.vmap(model)(batch) for model in models))


def test_calls_without_gradients_do_not_lose_those_of_a_later_call():
    x, model = rows(), WrittenRMSNorm(WIDTH)
    with torch.no_grad():
        models = warmed_up(model, x)
    assert_close(*(outcome(model, x) for model in models))


def test_another_dtype_of_autocast_is_followed():
    class NarrowingRMSNorm(WrittenRMSNorm):
        def forward(self, x):
            y = super().forward(x)
            return y.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else y

    x, twin = rows(), NarrowingRMSNorm(WIDTH)
    assert layers.fuse_layers(twin).fused
    for dtype in [torch.bfloat16] * 3 + [torch.float16] * 3:
        with torch.autocast("cpu", dtype):
            y = twin(x)
        assert (y.dtype, y.grad_fn.name()) == (dtype, "FusedNormBackward")


def test_a_repeated_backward_can_still_be_differentiated():
    def second(model):
        (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    x = rows()
    assert_close(*map(second, warmed_up(WrittenRMSNorm(WIDTH), x)))


def test_another_profile_is_followed(profile_keys):
    x = rows()
    _, twin = warmed_up(MLP(WIDTH, WIDTH), x)
    profile_keys(strict=True)
    with profiler.profile(nn.Identity()) as report:
        twin(x)
    assert "apex_adapt::gated" in [op.name for op in report.ops]


def test_the_profiler_and_a_mode_see_a_repeated_call():
    x = rows()
    _, twin = warmed_up(WrittenRMSNorm(WIDTH), x)
    with profiler.profile(nn.Identity()) as report:
        outcome(twin, x)
    assert {"apex_adapt::norm", "apex_adapt::norm_backward"} <= {op.name for op in report.ops}
    with FlopCounterMode(display=False):
        assert "apex_adapt_norm" in twin(x).grad_fn.name()


def test_a_freed_weight_is_refused_in_a_repeated_call():
    x = rows()
    _, twin = warmed_up(WrittenRMSNorm(WIDTH), x)
    twin.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="weight needs 32 bytes"):
        twin(x)


def test_a_replaced_rotary_is_followed(monkeypatch):
    tokens = torch.randint(19, (1, 4))
    models = warmed_up(TinyLlama(19, 16, 24, layers=2, heads=2), tokens, tokens)
    monkeypatch.setattr(tiny_llama, "apply_rotary_pos_emb", lambda q, k, *_: (3 * q, k))
    assert_close(*(outcome(model, tokens, tokens) for model in models))


def test_a_shortcut_keeps_nothing_alive_and_is_gone_from_an_unfused_module():
    x = rows()
    _, twin = warmed_up(WrittenRMSNorm(WIDTH), x)
    other, references = copy.deepcopy(twin), [weakref.ref(each) for each in (x, twin, twin.weight)]
    forward = other.forward
    for _ in range(3):
        forward(x)
    layers.unfuse_layers(other)
    assert forward(x).grad_fn.name() == "MulBackward0"
    gc.collect()  # The trial has left cycles.
    del x, twin
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("tokens", [4, 256])
def test_the_parameters_of_amp_take_the_kernels_and_are_recomputed_from(level, tokens):
    def step(model):
        loss = model(batch, batch).loss
        with profiler.profile(nn.Identity()) as report, amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        return [op.name for op in report.ops]

    model, batch = TinyLlama(19, 64, 96, layers=2, heads=2), torch.randint(19, (1, tokens))
    layers.fuse_layers(model)
    optimizer = FusedAdam(model.parameters())
    options = {"opt_level": level, "half_dtype": torch.bfloat16, "verbosity": 0}
    model, optimizer = amp.initialize(model, optimizer, **options)
    assert level == "O1" or {type(parameter) for parameter in model.parameters()} == {Weight}
    wanted = ("norm_backward", "add_norm_backward", "rotary_qk", "norm", "gated", "gated_backward")
    remade_apart = 2 if level == "O1" else 0
    for _ in range(3):
        names = step(model)
        counts = [names.count(f"apex_adapt::{name}") for name in wanted]
        assert counts == ([1, 4, 2, 4, remade_apart, 2] if tokens == 256 else [5, 0, 2, 0, 0, 0])
