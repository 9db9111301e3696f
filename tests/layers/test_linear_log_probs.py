"""What `linear_log_probs` adds to its numbers, which the conformance suite checks."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from apex_adapt import layers
from tests.layers.costs import events_of, matmul_flops


def head(rows=40, features=8, classes=50, dtype=torch.float32):
    hidden, weight = (torch.randn(n, features, dtype=dtype) for n in (rows, classes))
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (rows,))


def test_each_result_has_the_labels_shape_and_is_zero_where_they_are_ignored():
    hidden, weight, _ = head()
    logits = F.linear(hidden, weight).view(4, 10, -1)
    labels = logits.argmax(-1)
    labels[1], labels[2, :5] = -100, (labels[2, :5] + 1) % 50
    result = layers.linear_log_probs(hidden.view(4, 10, 8), weight, labels, entropy=True)
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    assert_close(result.log_probs, -F.cross_entropy(logits.mT, labels, reduction="none"))
    assert_close(result.entropy, entropy * (labels != -100))
    assert_close(result.is_top1, logits.argmax(-1) == labels)
    assert layers.linear_log_probs(hidden, weight, labels.flatten()).entropy is None


@pytest.mark.parametrize(("trained", "products"), [("hw", 4), ("h", 3), ("w", 3), ("", 1)])
def test_only_the_needed_products_of_the_rows_that_count_are_made(trained, products):
    hidden, weight, labels = head()
    hidden.requires_grad_("h" in trained), weight.requires_grad_("w" in trained)
    labels[:30] = -100

    def run():
        total = layers.linear_log_probs(hidden, weight, labels, chunk_size=4).log_probs.sum()
        if trained:
            total.backward()

    assert matmul_flops(run) == products * 2 * 10 * 8 * 50


def test_it_holds_one_tile_of_logits_and_no_fp32_copy_of_the_weights_gradient():
    inputs = head(rows=256, features=32, classes=4096, dtype=torch.bfloat16)
    run = partial(layers.linear_log_probs, *inputs, chunk_size=16, entropy=True)
    events = events_of(lambda: sum(run()[:2]).sum().backward())
    assert max(event.self_cpu_memory_usage for event in events) == inputs[1].nbytes


def test_the_old_and_the_new_policy_have_a_ratio_of_exactly_one():
    run = partial(layers.linear_log_probs, *head(dtype=torch.bfloat16), chunk_size=7)
    with torch.no_grad():
        old = run().log_probs
    assert torch.equal(run(entropy=True).log_probs, old)


def test_fp32_logits_are_not_rounded_under_autocast():
    hidden, weight, labels = head(features=64)
    logits = F.linear(hidden.bfloat16().double(), weight.bfloat16().double())
    exact = -F.cross_entropy(logits, labels, reduction="none")
    with torch.autocast("cpu", torch.bfloat16):
        rounded, wide = (
            layers.linear_log_probs(hidden, weight, labels, fp32_logits=fp32).log_probs
            for fp32 in (False, True)
        )
    assert (wide - exact).abs().max() < 1e-4 < 1e-2 < (rounded - exact).abs().max()


@pytest.mark.parametrize("rows", [0, 5])
def test_a_batch_with_nothing_to_learn_from_stays_in_the_graph(rows):
    *inputs, labels = head(rows)
    result = layers.linear_log_probs(*inputs, labels.fill_(-100), entropy=True)
    assert not any(x.any() for x in result)
    gradients = torch.autograd.grad(result.log_probs.sum(), inputs)
    assert_close(list(gradients), list(map(torch.zeros_like, inputs)))


def test_the_results_can_be_written_to():
    *inputs, labels = head()
    doubled = layers.linear_log_probs(*inputs, labels).log_probs.mul_(2).sum()
    expected = -2 * F.cross_entropy(F.linear(*inputs), labels, reduction="sum")
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in (doubled, expected)))


@pytest.mark.parametrize("temperature", [0, -1.0, math.inf, math.nan, torch.ones(())])
def test_a_bad_temperature_is_named(temperature):
    with pytest.raises(ValueError, match="temperature must be a positive number"):
        layers.linear_log_probs(*head(), temperature=temperature)


def test_a_bad_label_or_shape_is_named(each_backend):
    hidden, weight, labels = head()
    with pytest.raises(IndexError, match="label 50 is out of range for 50 classes"):
        layers.linear_log_probs(hidden, weight, torch.full_like(labels, 50))
    with pytest.raises(ValueError, match=r"labels have shape \(39,\)"):
        layers.linear_log_probs(hidden, weight, labels[1:])
