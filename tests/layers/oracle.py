"""Compares a layer, forward and backward, with other code that runs in float64."""

import pytest
import torch

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def doubles(tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def assert_near(actual, expected, dtype=torch.float32):
    """Within `dtype`'s tolerance, relative to each tensor's largest entry.

    A gradient whose terms cancel has only their rounding errors, so its neighbours set a floor.
    """
    sizes = [float(x.detach().abs().max()) if x.numel() else 0 for x in expected]
    assert len(actual) == len(expected)
    for ours, theirs, size in zip(actual, expected, sizes):
        allowed = TOLERANCES[dtype] * max(size, max(sizes) / 20)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=allowed)


def assert_same_maths(result, inputs, expected, expected_inputs, dtype=torch.float32):
    """The two results agree, and so do their gradients."""
    dy = torch.randn(result.shape).to(result.dtype)
    ours = torch.autograd.grad(result, inputs, dy)
    theirs = torch.autograd.grad(expected, expected_inputs, dy.to(expected), materialize_grads=True)
    assert_near([result, *ours], [expected, *theirs], dtype)


def assert_matches(layer, oracle, *inputs, dtype=None):
    wide = doubles(inputs)
    assert_same_maths(layer(*inputs), inputs, oracle(*wide), wide, dtype or inputs[0].dtype)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)
