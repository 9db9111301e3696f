import pytest
import torch

import apex_adapt
from apex_adapt import layers
from apex_adapt.dispatch._layer_contract import layer_ops
from apex_adapt.dispatch._registry import load_backend
from tests.layers.samples import result_and_gradients
from tests.training import assert_identical

CPU = load_backend("cpu")


def run(op, *args):
    return CPU.layer_kernel(layer_ops()[op])(*args)


def large_layers(x, weight, bias):
    x = layers.fused_layer_norm_affine(x, weight, bias, 1002)
    x = layers.fused_bias_activation(x, bias, "gelu").view(5, 2, 30, 1002)
    x = layers.fused_apply_rotary_pos_emb(x, torch.linspace(0, 9, 5 * 64).view(5, 1, 1, 64), True)
    x = layers.scaled_masked_softmax(x, x < 0, 3.0).view(300, 1002)
    return layers.softmax_cross_entropy(x * 50, torch.arange(300), 0.1)


def test_results_do_not_depend_on_the_thread_count(profile_keys):
    profile_keys(strict=True)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((300, 1002), 1002, 1002)]
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(result_and_gradients(large_layers, inputs))
    finally:
        torch.set_num_threads(threads)
    assert_identical(results[1:], results[:1] * 2)
    apex_adapt.use_profile("reference")
    torch.testing.assert_close(
        results[0], result_and_gradients(large_layers, inputs), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("has_dlpack", [True, False])
def test_a_kernel_itself_refuses_a_tensor_that_is_not_in_memory(has_dlpack, monkeypatch):
    if not has_dlpack:  # as with an older torch
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    x, short = torch.randn(4, 8)[1:], torch.ones(4, 8)[1:]
    short.untyped_storage().resize_(4 * 31)
    torch.testing.assert_close(run("gated", x, x, "silu"), x * x * x.sigmoid())
    for wrong in (short, torch._neg_view(x), torch._efficientzerotensor(3, 8)):
        with pytest.raises(ValueError, match="up is not in memory"):
            run("gated", x, wrong, "silu")


@pytest.mark.parametrize("isa", CPU.instruction_sets)
def test_the_exponential_is_within_4_ulps_over_its_range(isa, monkeypatch):
    monkeypatch.setattr(CPU, "instruction_set", isa)
    x, one = torch.linspace(-87, 88, 1_000_003)[None], torch.ones(1)
    exp = run("cross_entropy_backward", one, x, 0 * one, torch.tensor([-1]), 0.0, -100)
    torch.testing.assert_close(exp.double(), x.double().exp(), rtol=4 * 2.0**-24, atol=0)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (
            lambda x: run("norm", x, x[0, :3], None, 1.0, True, x.dtype, False),
            "weight must be 4 contiguous",
        ),
        (
            lambda x: run("norm", x.T, None, None, 1.0, True, x.dtype, False),
            "x must be 16 contiguous",
        ),
        (
            lambda x: run("norm", x, x[0].to("meta"), None, 1.0, True, x.dtype, False),
            "weight .* on meta",
        ),
        (lambda x: run("bias_act_backward", x[:2], x, x[0], "relu"), "dy must be 16"),
        (
            lambda x: run("softmax", x[None, None], x[None, None, :2] > 0, 1.0, False),
            "mask must be",
        ),
        (
            lambda x: run("softmax", x[None, None], x.T[None, None] > 0, 1.0, False),
            "contiguous rows",
        ),
        (lambda x: run("cross_entropy", x, x[0].int(), 0.0, 0), "labels must be .*int64"),
        (
            lambda x: run("rotary", x[:, None, None], x[:3], x[:3], None, 1, False, False),
            "3 positions",
        ),
        (
            lambda x: run("rotary", x[:, None, None, :2], x, x, None, 1, False, False),
            "4 of 2 channels",
        ),
    ],
)
def test_an_op_called_past_the_layers_still_cannot_read_out_of_bounds(call, problem):
    with pytest.raises(ValueError, match=problem):
        call(torch.ones(4, 4))
