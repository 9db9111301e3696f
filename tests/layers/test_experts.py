"""What `experts` adds to its numbers, which the conformance suite checks."""

import pytest
import torch
from torch.testing import assert_close

from apex_adapt import amp, layers, profiler
from apex_adapt.layers import _experts, _grouped_matmul
from tests.layers.test_memory import kept_for_backward


def mixture(tokens=12, features=16, width=8, count=5, k=2):
    shapes = (tokens, features), (tokens, k), (count, 2 * width, features), (count, features, width)
    x, weights, gate_up, down = (torch.randn(shape, requires_grad=True) for shape in shapes)
    return [x, torch.randint(1, count, (tokens, k)), weights, gate_up, down]


def floats(inputs):
    return [x for x in inputs if x.requires_grad]


def test_backward_keeps_the_input_the_first_product_and_the_routing():
    inputs = mixture()
    matrices = inputs[3].nbytes + inputs[4].nbytes
    per_token = 4 * (16 + 2 * 2 * 8) + 2 * (8 + 4 + 8)
    assert kept_for_backward(lambda: layers.experts(*inputs)) == matrices + 12 * per_token + 5 * 8


@pytest.mark.parametrize(("frozen", "products"), [((), 9), ((3, 4), 6), ((0, 3, 4), 4)])
def test_no_matmul_is_repeated_or_made_for_a_frozen_input(frozen, products):
    inputs = mixture()
    for place in frozen:
        inputs[place].requires_grad_(False)
    with profiler.profile(torch.nn.Identity()) as report:
        layers.experts(*inputs).sum().backward()
    flops = sum(op.flops for op in report.ops if "grouped_matmul" in op.name)
    assert flops == products * 2 * 12 * 2 * 16 * 8


@pytest.mark.parametrize("by_torch", [False, True])
def test_an_expert_with_no_tokens_gets_a_gradient_of_exactly_zero(by_torch, monkeypatch):
    if not by_torch:
        monkeypatch.setattr(_grouped_matmul, "_torch_has_it", lambda *_: False)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    inputs = mixture()
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        layers.experts(*inputs).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    for matrices in inputs[3:]:
        assert not matrices.grad[0].any()
        assert matrices.grad[1:].isfinite().all()


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"k": 0}, {"width": 0}])
def test_nothing_to_compute_gives_zeros_that_stay_in_the_graph(sizes):
    inputs = mixture(**sizes)
    y = layers.experts(*inputs)
    gradients = torch.autograd.grad(y.sum(), floats(inputs))
    assert_close([y, *gradients], [torch.zeros_like(x) for x in (inputs[0], *floats(inputs))])


def test_leading_dimensions_int32_indices_and_transposed_matrices_give_the_same():
    x, index, weights, *matrices = inputs = mixture()
    batched = [tensor.unflatten(0, (3, 4)) for tensor in (x, index.int(), weights)]
    y = layers.experts(*batched, *(matrix.mT.contiguous().mT for matrix in matrices))
    results = y.flatten(0, 1), layers.experts(*inputs)
    outcomes = [(y, *torch.autograd.grad(y.square().sum(), floats(inputs))) for y in results]
    for actual, expected in zip(*outcomes):  # A transposed matmul may sum in another order.
        assert_close(actual, expected, rtol=0, atol=2e-6 * expected.abs().max().item())


def test_at_o1_the_matmuls_are_16_bit_and_the_gradients_fp32(monkeypatch):
    def noting_dtypes(a, b, ends):
        dtypes.extend([a.dtype, b.dtype])
        return _grouped_matmul.grouped_matmul(a, b, ends)

    inputs, dtypes = mixture(), []
    expected = layers.experts(*inputs)
    amp.initialize(torch.nn.Linear(1, 1), opt_level="O1", half_dtype=torch.bfloat16, verbosity=0)
    monkeypatch.setattr(_experts, "grouped_matmul", noting_dtypes)
    y = layers.experts(*inputs)
    y.sum().backward()
    assert y.dtype is torch.bfloat16
    assert (y - expected).norm() < 0.02 * expected.norm()
    assert {x.grad.dtype for x in floats(inputs)} == {torch.float32}
    assert dtypes == [torch.bfloat16] * 12


@pytest.mark.parametrize(
    ("place", "spoil", "error", "message"),
    [
        (1, lambda x: x * 0 + 5, IndexError, r"top_k_index\[0, 0\] is 5, but must be from 0 to 4"),
        (1, lambda x: -x, IndexError, "top_k_index"),
        (1, lambda x: x.float(), TypeError, "top_k_index must be an int32 or int64"),
        (1, lambda x: x[:, :1], ValueError, r"top_k_index must have shape \(12, 2\)"),
        (2, lambda x: x[1:], ValueError, "hidden and top_k_weights must be"),
        (3, lambda x: x[:, :8], ValueError, r"gate_up and down must be .* \(5, 8, 16\)"),
        (4, lambda x: x[0], ValueError, r"down must be \[experts, features, width\]"),
        (5, lambda x: "relu", ValueError, "activation is 'relu'"),
    ],
)
def test_a_bad_argument_is_named(place, spoil, error, message):
    inputs = [*mixture(), "silu"]
    inputs[place] = spoil(inputs[place])
    with pytest.raises(error, match=message):
        layers.experts(*inputs)
