"""What the layer kernels must do beyond the conformance suite."""

import subprocess
import sys

import pytest
import torch

from apex_adapt import layers
from apex_adapt.dispatch._registry import load_backend
from tests.backends.cuda.emulator.torch_ops import Costs
from tests.backends.cuda.layer_calls import CALLS, inputs, outputs
from tests.training import assert_identical

each_call = pytest.mark.parametrize("name", CALLS)
SUM_OVER_ROWS = ("norm", "add_norm", "bias_act")


@each_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_do_not_depend_on_alignment(gpu, name, dtype):
    aligned, offset = (outputs(name, 19, 264, dtype, gpu.device, offset) for offset in (0, 1))
    assert_identical(offset, aligned)


@each_call
def test_results_do_not_depend_on_the_order_of_blocks_and_threads(emulated_gpu, name):
    forwards = outputs(name, 21, 2100, torch.float16, "cpu")
    emulated_gpu.emulation.machine.reverse = True
    assert_identical(outputs(name, 21, 2100, torch.float16, "cpu"), forwards)


@each_call
@pytest.mark.parametrize(("rows", "width"), [(600, 40), (9, 4104), (5, 8200)])
def test_a_block_takes_many_rows_also_of_more_than_it_holds(gpu, name, rows, width):
    rows *= 100 if gpu.is_real else 1
    ours = outputs(name, rows, width, torch.float32, gpu.device)
    exact = outputs(name, rows, width, torch.float64, gpu.device, backend="reference")
    for actual, expected in zip(ours, exact):
        assert (actual - expected).abs().max() <= 2e-5 * expected.abs().max()


@each_call
def test_forward_and_backward_take_at_most_three_launches_and_no_sync(emulated_gpu, name):
    tensors, costs = inputs(3, 16, torch.float16, "cpu"), Costs(emulated_gpu.emulation)
    with costs.counted():
        CALLS[name](emulated_gpu.emulation.backend, tensors)
    assert (costs.launches, costs.host_syncs) == (3 if name in SUM_OVER_ROWS else 2, 0)


@pytest.mark.gpu
@each_call
def test_a_graph_replays_a_layer_on_new_input(real_gpu, name):
    call, tensors = CALLS[name], inputs(700, 264, torch.float16, real_gpu.device)
    backend, captured = load_backend("cuda"), []
    call(backend, tensors)
    graph = real_gpu.capture(lambda: captured.extend(call(backend, tensors)))
    fresh = torch.randn_like(tensors.x)
    tensors.x.copy_(fresh)
    graph.replay()
    tensors.x = fresh  # logit_loss has overwritten the other
    assert_identical(captured, call(backend, tensors))


def test_rows_beyond_2_to_the_31_elements(gpu):
    """The emulator runs only the last blocks, and memory that it never touches costs nothing."""
    if not gpu.is_real:
        gpu.emulation.machine.last_blocks = 17
    width = 2048
    x = torch.empty(2**31 // width + 4, width, dtype=torch.float16, device=gpu.device)
    last, bias = x[-1:].normal_(), torch.ones(width, dtype=x.dtype, device=gpu.device)
    angles = torch.ones(1, 1, 1, 128, device=gpu.device)
    for layer in (
        lambda x: layers.fused_layer_norm(x, width),
        lambda x: layers.scaled_softmax(x[None, None], 0.5)[0, 0],
        lambda x: layers.fused_apply_rotary_pos_emb(x.view(1, len(x), -1, 128), angles)[0],
        lambda x: layers.softmax_cross_entropy(x, x.new_ones(len(x), dtype=torch.int64)),
        lambda x: layers.fused_bias_activation(x, bias, "gelu"),
        layers.swiglu,
    ):
        assert_identical(layer(x)[-1:], layer(last))


def test_the_head_and_its_loss_wait_for_the_gpu_only_to_skip_ignored_rows(gpu):
    x = torch.randn(6, 8, device=gpu.device, requires_grad=True)
    labels = torch.tensor([0, -100, 2, 3, -100, 5], device=gpu.device)
    with gpu.without_syncs():
        loss = layers.linear_cross_entropy(x, x, labels, skip_ignored=False)
        loss.backward()
    torch.testing.assert_close(loss, layers.linear_cross_entropy(x, x, labels))


BAD_INDICES = [
    ("layers.softmax_cross_entropy(x, x.new_tensor([1, 8]).long())", "a label of the cross"),
    ("layers.softmax_cross_entropy(x, x.new_tensor([-3, 1]).long())", "a label of the cross"),
    (
        "layers.fused_apply_rotary_pos_emb_thd("
        "x[:, None], x.new_tensor([0, 2]).int(), x[:1, None, None])",
        "longer than the rotary table",
    ),
    (
        "layers.fused_apply_rotary_pos_emb_thd("
        "x[:, None], x.new_tensor([1, 1]).int(), x[:, None, None])",
        "cu_seqlens must rise from 0",
    ),
    ("layers.linear_cross_entropy(x, x, x.new_tensor([1, 2]).long())", "a label of the cross"),
]


@pytest.mark.parametrize(("call", "message"), BAD_INDICES)
def test_an_index_out_of_range_fails_the_launch(emulated_gpu, capfd, call, message):
    with pytest.raises(RuntimeError, match="cudaErrorAssert"):
        eval(call, {"layers": layers, "x": torch.ones(2, 8)})
    assert message in capfd.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(("call", "message"), BAD_INDICES[1:])
def test_an_index_out_of_range_is_a_device_side_assertion(real_gpu, call, message):
    """It spoils the GPU for the rest of the process."""
    setup = "import torch; from apex_adapt import layers; x = torch.ones(2, 8).cuda()"
    command = [sys.executable, "-c", f"{setup}; {call}.cpu()"]
    errors = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    assert message in errors
    assert "device-side assert triggered" in errors
