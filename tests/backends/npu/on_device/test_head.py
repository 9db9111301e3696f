"""A fused language model, and per-token log-probabilities, on the NPU."""

import copy

import pytest
import torch
from torch.testing import assert_close

from apex_adapt import layers
from examples.tiny_llama import TinyLlama


@pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")
def test_a_model_with_a_fused_loss_agrees_with_the_unfused_one_on_the_cpu(use_profile):
    use_profile("strict: false")
    model, tokens = TinyLlama(23, width=16, hidden=24, layers=1, heads=2), torch.arange(6)[None]
    fused = copy.deepcopy(model).to("npu")
    layers.fuse_layers(fused, loss=True)
    actual, expected = fused(tokens.to("npu"), tokens.to("npu")), model(tokens, tokens)
    assert actual.logits is None
    gradients = [
        torch.autograd.grad(output.loss, each.lm_head.weight)
        for output, each in ((actual, fused), (expected, model))
    ]
    assert_close(*gradients, check_device=False, rtol=1e-3, atol=1e-4)


def test_log_probabilities_take_one_sync(simulated):
    inputs = [torch.randn(n, 16).half().to("npu").requires_grad_() for n in (6, 40)]
    labels = torch.tensor([3, -100, 39, 0, -100, 7]).to("npu")
    with simulated.recording() as log:
        result = layers.linear_log_probs(*inputs, labels, entropy=True, chunk_size=2)
        (result.log_probs + result.entropy).sum().backward()
    assert log.syncs == 1


def test_a_wrong_label_spoils_its_log_probability_and_the_gradient():
    hidden, weight = (torch.randn(n, 16).to("npu").requires_grad_() for n in (3, 40))
    scores = layers.linear_log_probs(hidden, weight, torch.tensor([3, 40, 0]).to("npu")).log_probs
    scores.sum().backward()
    is_sane = scores.cpu().abs() < 1e30, hidden.grad.cpu().abs().amax(1) < 1e30
    assert [x.tolist() for x in is_sane] == [[True, False, True]] * 2
