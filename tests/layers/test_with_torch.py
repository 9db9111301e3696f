"""The layers under torch's own machinery: compiling, tracing, checkpointing and autograd."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import apex_adapt
from apex_adapt import amp, layers
from apex_adapt.dispatch import FallbackError
from apex_adapt.dispatch._registry import load_backend
from tests.layers.samples import SAMPLES, all_samples, each_sample, result_and_gradients


@each_sample
def test_first_and_second_derivatives_match_finite_differences(sample):
    function, inputs = sample(torch.float64)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@each_sample
def test_a_gradient_penalty_through_the_kernels_matches_float64(sample, profile_keys):
    profile_keys(ops={"norm": "cpu"})

    def penalty(function, inputs):
        first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    function, inputs = sample(torch.float32)
    expected = penalty(function, [x.double() for x in inputs])
    assert_close(penalty(function, inputs), expected, check_dtype=False, rtol=1e-3, atol=1e-3)


def test_every_layer_compiles_into_one_graph_of_registered_ops(profile_keys):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def record(graph, inputs):
        seen.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph.forward)

    profile_keys(strict=True)
    (run, inputs), seen = all_samples(), set()
    compiled = torch.compile(run, backend=aot_autograd(fw_compiler=record), fullgraph=True)
    assert_close(result_and_gradients(compiled, inputs), result_and_gradients(run, inputs))
    assert {name.split(".")[1] for name in seen if name.startswith("apex_adapt.")} == {
        *("norm", "softmax", "cross_entropy", "bias_act", "rotary"),
        *("norm_backward", "softmax_backward", "cross_entropy_backward", "bias_act_backward"),
        *("add_norm", "gated", "rotary_qk", "head_loss"),
        *("add_norm_backward", "gated_backward", "head_loss_backward"),
        *("head_log_probs", "head_log_probs_backward", "mixture", "mixture_backward"),
        *("focal_loss", "group_norm", "transducer_loss"),
        *("focal_loss_backward", "group_norm_backward", "transducer_loss_backward"),
    }


def test_a_compiled_model_takes_other_batch_sizes_under_autocast():
    model = torch.nn.Sequential(layers.FusedRMSNorm(8), layers.MLP([8, 6]), layers.FastLayerNorm(6))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (3, 5):
        x = [torch.randn(rows, 8, requires_grad=True)]
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(result_and_gradients(compiled, x), result_and_gradients(model, x))


def test_a_compiled_softmax_takes_its_scale_as_a_tensor():
    compiled = torch.compile(layers.scaled_softmax, backend="aot_eager", fullgraph=True)
    x = torch.randn(1, 2, 3, 4).bfloat16()
    for scale in (0.3, 2.0):
        assert_close(compiled(x, torch.tensor(scale)), (x.float() * scale).softmax(-1).bfloat16())


def test_a_width_may_be_numpys_or_symbolic():
    class AnyWidth(torch.nn.Module):
        def forward(self, x):
            return layers.fused_rms_norm(x, x.shape[-1], 0.1)

    x, sizes = torch.randn(3, 7), [{1: torch.export.Dim("width")}]
    exported = torch.export.export(AnyWidth(), (torch.randn(3, 5),), dynamic_shapes=sizes)
    expected = torch.rms_norm(x, [7], eps=0.1)
    assert_close(exported.module()(x), expected)
    assert_close(layers.fused_rms_norm(x, np.int64(7), 0.1), expected)


def test_a_compiled_weight_gradient_still_writes_to_its_accumulator():
    x, dy, out = torch.randn(5, 3).bfloat16(), torch.randn(5, 4).bfloat16(), torch.ones(4, 3)
    torch.compile(layers.wgrad_gemm_accum_fp32, backend="aot_eager", fullgraph=True)(x, dy, out)
    assert_close(out, 1 + dy.float().T @ x.float())


@each_sample
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_meta_tensors_get_the_real_shapes_strides_and_dtypes(sample, dtype):
    def facts(inputs):
        y, gradients = result_and_gradients(function, inputs)
        return [(x.shape, x.stride(), x.dtype) for x in (y, *gradients)]

    function, inputs = sample(dtype)
    assert facts([x.detach().to("meta").requires_grad_() for x in inputs]) == facts(inputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant):
    run, inputs = all_samples()
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.autograd.grad(run(*inputs).square().sum(), inputs)
        y = checkpoint(run, *inputs, use_reentrant=reentrant)
    y.square().sum().backward()
    assert_close([x.grad for x in inputs], list(expected), rtol=0, atol=0)


@each_sample
def test_inputs_and_gradients_with_any_strides_give_the_same(sample, each_backend, profile_keys):
    profile_keys(strict=True)

    def scattered(x):
        reversed_dimensions = list(reversed(range(x.dim())))
        wide = torch.stack([x, x], -1)[..., 0].permute(reversed_dimensions)
        return torch.stack([wide, wide], -1)[..., 0].permute(reversed_dimensions)

    function, inputs = sample(torch.float32)
    y = function(*inputs)
    dy = torch.randn_like(y)
    expected = y, torch.autograd.grad(y, inputs, dy)
    y = function(*map(scattered, inputs))
    assert_close((y, torch.autograd.grad(y, inputs, scattered(dy))), expected)


@each_sample
def test_zeros_and_negations_that_torch_only_flags_are_read_as_such(sample, profile_keys):
    profile_keys(strict=True)
    function, inputs = sample(torch.float32)
    y = function(*inputs)
    assert_close(function(*(torch._neg_view(-x) for x in inputs)), y)
    assert not any(g.any() for g in torch.autograd.grad(y.sgn().sum(), inputs))


@each_sample
def test_torch_func_and_inference_mode_give_the_same(sample):
    function, inputs = sample(torch.float32)
    y = function(*inputs)
    with torch.inference_mode():
        assert_close(function(*inputs), y.detach())
    batched = torch.func.vmap(torch.func.grad(lambda *x: function(*x).sin().sum()))
    (expected,) = torch.autograd.grad(y.sin().sum(), inputs[0])
    assert_close(batched(*(torch.stack([x, x]) for x in inputs))[1], expected, rtol=1e-4, atol=1e-4)


def test_forward_mode_and_batched_gradients_give_the_same():
    function, (x, weight) = SAMPLES["rms_norm"](torch.float32)
    jacobian = partial(
        torch.autograd.functional.jacobian, lambda x: function(x, weight.detach()), x
    )
    assert_close(jacobian(vectorize=True), jacobian())
    assert_close(jacobian(vectorize=True, strategy="forward-mode"), jacobian())


@pytest.mark.filterwarnings("ignore:At pre-dispatch tracing")
def test_an_exported_model_still_trains():
    model, x = layers.FusedRMSNorm(6), [torch.randn(3, 6, requires_grad=True)]
    exported = torch.export.export(model, (x[0].detach(),)).module()
    assert "apex_adapt.norm" in str(exported.graph)
    assert_close(result_and_gradients(exported, x), result_and_gradients(model, x))


def test_a_result_that_backward_does_not_read_can_be_written_to(each_backend, profile_keys):
    profile_keys(strict=True)
    for name in ("rms_norm", "rotary", "cross_entropy", "gelu"):
        function, inputs = SAMPLES[name](torch.float32)
        expected = torch.autograd.grad((function(*inputs) * 2).sum(), inputs)
        assert_close(torch.autograd.grad(function(*inputs).mul_(2).sum(), inputs), expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
def test_a_traced_model_holds_only_torchs_own_ops(profile_keys):
    profile_keys(ops={"norm": "cpu"})
    norm, x = layers.FusedLayerNorm(6), torch.randn(4, 6)
    traced = torch.jit.trace(norm, torch.randn(3, 6))
    assert "apex_adapt::" not in str(traced.graph)
    assert_close(traced(x), norm(x))


def is_ours(y):
    return type(y.grad_fn).__name__.startswith("Fused")


def test_a_small_layer_norm_is_left_to_torch_unless_the_profile_insists(profile_keys):
    norm, small, large = layers.FusedLayerNorm(128), torch.randn(2047, 128), torch.randn(2048, 128)
    profile_keys(strict=False)
    assert is_ours(norm(large))
    assert "for some tensors" not in apex_adapt.explain()
    assert not is_ours(norm(small))
    assert "torch's own op is faster" in apex_adapt.explain()
    assert is_ours(norm(small.half()))
    assert is_ours(layers.FusedLayerNorm(128, memory_efficient=True)(small))
    for keys in ({"strict": True}, {"strict": False, "ops": {"norm": "cpu"}}):
        profile_keys(**keys)
        assert is_ours(norm(small))


@each_sample
@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_is_left_to_torch_comes_out_the_same(sample, casts, dtype, profile_keys, monkeypatch):
    monkeypatch.setattr(load_backend("cpu"), "torch_is_faster_below", lambda *_: 1000)
    (function, inputs), results = sample(dtype), []
    if casts:
        amp.initialize(torch.nn.Linear(1, 1), opt_level="O1", verbosity=0)
    for strict in (False, True):
        profile_keys(strict=strict)
        results.append(result_and_gradients(function, inputs))
    assert_close(*results, rtol=1e-2, atol=1e-2)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: layers.fused_rms_norm(x.double(), 4), "has no kernel for torch.float64"),
        (lambda x: layers.fused_rms_norm(x.as_subclass(Tagged), 4), "tensor subclass"),
        (torch.func.vmap(lambda x: layers.fused_rms_norm(x, 4)), "a transform"),
        (
            lambda x: torch.autograd.grad(layers.fused_rms_norm(x, 4).sum(), x, create_graph=True),
            "being differentiated",
        ),
    ],
)
def test_a_fallback_shows_in_explain_and_a_strict_profile_refuses_it(call, reason, profile_keys):
    x = torch.randn(3, 4, requires_grad=True)
    profile_keys(strict=False)
    call(x)
    assert reason in apex_adapt.explain()
    profile_keys(strict=True)
    with pytest.raises(FallbackError, match=f"norm: .*{reason}"):
        call(x)
    profile_keys(ops={"norm": "reference"})
    call(x)
