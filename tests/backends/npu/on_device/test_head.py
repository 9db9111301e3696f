"""A fused language model, and per-token log-probabilities, on the NPU."""

import pytest
import torch
from torch.testing import assert_close

from apex_adapt import layers
from tests.backends.npu.on_device.twins import later_generations_only
from tests.layers.test_deferred_logits import both, entropy

pytestmark = pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")


def test_a_model_with_a_fused_loss_agrees_with_the_unfused_one_on_the_cpu():
    def run(model, device):
        tokens = torch.arange(10).view(2, 5).to(device)
        loss = model.to(device)(tokens, tokens)
        return loss, torch.autograd.grad(loss, model.lm_head.weight)

    fused, model = both(lambda m, h, y: entropy((m.lm_head(h) / 2).tanh(), y))
    assert_close(run(fused, "npu"), run(model, "cpu"), check_device=False, rtol=2e-3, atol=1e-3)


def test_a_model_that_also_reads_its_logits_gets_them():
    def loss(model, h, y):
        logits = model.lm_head(h)
        return entropy(logits, y) + logits.square().mean()

    (fused, model), tokens = both(loss), torch.arange(10)
    with pytest.warns(UserWarning, match="all the logits are made"):
        actual = fused.to("npu")(tokens.to("npu"), tokens.to("npu"))
    assert_close(actual.cpu(), model(tokens, tokens), rtol=2e-3, atol=1e-3)


def test_log_probabilities_take_one_sync(simulated):
    inputs = [torch.randn(n, 16).half().to("npu").requires_grad_() for n in (6, 40)]
    labels = torch.tensor([3, -100, 39, 0, -100, 7]).to("npu")
    with simulated.recording() as log:
        result = layers.linear_log_probs(*inputs, labels, entropy=True, chunk_size=2)
        (result.log_probs + result.entropy).sum().backward()
    assert log.syncs == 1


@later_generations_only
def test_a_wrong_label_spoils_its_log_probability_and_the_gradient():
    hidden, weight = (torch.randn(n, 16).to("npu").requires_grad_() for n in (3, 40))
    scores = layers.linear_log_probs(hidden, weight, torch.tensor([3, 40, 0]).to("npu")).log_probs
    scores.sum().backward()
    is_sane = scores.cpu().abs() < 1e30, hidden.grad.cpu().abs().amax(1) < 1e30
    assert [x.tolist() for x in is_sane] == [[True, False, True]] * 2
