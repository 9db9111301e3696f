"""The head's layers on a GPU: in a captured graph, and where a matmul cannot widen its result."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from apex_adapt import layers
from apex_adapt.dispatch._registry import load_backend
from apex_adapt_backends.cuda import _layers


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_the_head_can_be_captured_with_ignored_rows(gpu, chunk_size):
    inputs = [torch.randn(n, 8, device=gpu.device, requires_grad=True) for n in (6, 13)]
    labels = torch.tensor([0, -100, 2, 3, -100, 12], device=gpu.device)
    results = []

    def step():
        scores = layers.linear_log_probs(*inputs, labels, chunk_size=chunk_size).log_probs
        loss = layers.linear_cross_entropy(*inputs, labels, chunk_size=chunk_size) - scores.sum()
        results[:] = loss.detach(), *torch.autograd.grad(loss, inputs)

    step()
    graph = gpu.capture(step)
    if gpu.is_real:  # The emulator refuses a wait, but cannot replay the matmuls inside an op.
        labels.copy_(labels.roll(1))
        graph.replay()
        loss = F.cross_entropy(F.linear(*inputs), labels) * 5
        assert_close(results, [loss, *torch.autograd.grad(loss, inputs)])


@pytest.mark.parametrize(
    ("capability", "dtype", "refuses", "is_used"),
    [
        ((8, 0), torch.bfloat16, False, True),
        ((7, 5), torch.bfloat16, False, False),
        ((7, 5), torch.float16, False, True),
        ((9, 0), torch.float16, True, False),
    ],
)
def test_the_widening_matmul_is_used_only_where_it_works(
    emulation, monkeypatch, capability, dtype, refuses, is_used
):
    def wide_matmul(a, b, out, beta):
        if refuses:
            raise RuntimeError("self and mat2 must have the same dtype")
        calls.append(out)
        out.addmm_(a.float(), b.float(), beta=beta)

    calls, emulation.cuda.capability = [], capability
    monkeypatch.setattr(_layers, "_wide_matmul", wide_matmul)
    monkeypatch.setattr(_layers, "_has_wide_matmul", _layers._has_wide_matmul.__wrapped__)
    x, out = torch.randn(5, 3).to(dtype), torch.ones(3, 3)
    layers.wgrad_gemm_accum_fp32(x, x, out)
    assert_close(out, 1 + x.float().T @ x.float())
    assert any(call is out for call in calls) == is_used
    assert bool(load_backend("cuda").wide_matmul(dtype, x.device)) == is_used
