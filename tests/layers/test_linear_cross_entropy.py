"""What the fused head adds to its numbers, which the conformance suite checks."""

import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from apex_adapt import amp, layers, optimizers, profiler
from apex_adapt.dispatch._registry import load_backend
from apex_adapt.layers import _linear_cross_entropy
from tests.layers.costs import events_of, matmul_flops, peak_bytes
from tests.training import backward


def head(rows=40, features=8, classes=50, dtype=torch.float32):
    hidden, weight = (torch.randn(n, features, dtype=dtype) for n in (rows, classes))
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (rows,))


def unfused(hidden, weight, labels, **options):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, **options)


@pytest.mark.parametrize(
    ("trained", "reduction", "chunk_size", "products"),
    [
        *[("hw", "mean", size, 3) for size in (None, 4)],
        *[("h", "sum", None, 2), ("w", "mean", 4, 2), ("", "mean", None, 1)],
        *[("hw", "none", None, 3), ("hw", "none", 4, 4)],
    ],
)
def test_only_the_needed_products_of_the_rows_that_count_are_made(
    trained, reduction, chunk_size, products
):
    hidden, weight, labels = head()
    hidden.requires_grad_("h" in trained), weight.requires_grad_("w" in trained)
    labels[:30] = -100

    def run():
        loss = layers.linear_cross_entropy(
            hidden, weight, labels, reduction=reduction, chunk_size=chunk_size
        )
        if trained:
            loss.sum().backward()

    assert matmul_flops(run) == products * 2 * 10 * 8 * 50
    inputs = [x for x in (hidden, weight) if x.requires_grad]
    if trained:
        expected = unfused(hidden, weight, labels, reduction=reduction).sum()
        assert_close([x.grad for x in inputs], list(torch.autograd.grad(expected, inputs)))


def test_evaluation_makes_no_gradient():
    with torch.no_grad():
        assert matmul_flops(lambda: layers.linear_cross_entropy(*head())) == 2 * 40 * 8 * 50


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nothing_larger_than_a_chunk_of_logits_is_allocated(reduction, each_backend):
    inputs = head(rows=256, features=4, classes=500)
    options = dict(reduction=reduction, chunk_size=16)
    events = events_of(lambda: layers.linear_cross_entropy(*inputs, **options).sum().backward())
    assert max(event.self_cpu_memory_usage for event in events) == 16 * 504 * 4


@pytest.mark.parametrize("chunk_size", [None, 100])
def test_fp16_takes_three_products(chunk_size):
    inputs = head(rows=300, dtype=torch.float16)
    loss = partial(layers.linear_cross_entropy, *inputs, chunk_size=chunk_size)
    assert matmul_flops(lambda: loss().backward()) == 3 * 2 * 300 * 8 * 50


@pytest.mark.parametrize("rows", [8, 128, 500, 1100])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32])
def test_it_never_needs_more_memory_than_the_unfused_head(rows, weights):
    def peak(loss):
        def run():
            with torch.autocast("cpu", torch.bfloat16):
                value = loss(hidden, weight, labels)
            torch.autograd.grad(value, (hidden, weight))

        return peak_bytes(run)

    hidden, weight, labels = head(rows, 128, 40_000 if rows < 500 else 4000, weights)
    tiles = 2**21  # in which a CPU widens a product
    assert peak(partial(layers.linear_cross_entropy, chunk_size=256)) <= peak(unfused) + tiles


def test_a_short_batch_makes_no_fp32_copy_of_the_weights_gradient_and_no_pass_over_it():
    inputs = head(rows=48, features=32, classes=40_000, dtype=torch.bfloat16)
    events = events_of(lambda: layers.linear_cross_entropy(*inputs, chunk_size=8).backward())
    assert max(event.self_cpu_memory_usage for event in events) == 48 * 40_000 * 2
    logits, gradient = 48 * 40_000 * 2, inputs[1].nbytes
    run = partial(layers.linear_cross_entropy, *inputs)
    assert peak_bytes(lambda: torch.autograd.grad(run(), inputs[:2])) < 1.25 * (logits + gradient)
    passes = {e.name for e in events if [40_000, 32] in e.input_shapes}
    assert not passes & {"aten::zero_", "aten::fill_", "aten::mul", "aten::mul_", "aten::_to_copy"}


@pytest.mark.parametrize("chunk_size", [None, 16])
def test_the_rows_of_an_odd_vocabulary_are_aligned_where_that_helps(chunk_size, monkeypatch):
    def logit_loss(logits, *rest):
        strides.add(logits.stride(0))
        return honest(logits, *rest)

    strides, honest = set(), _linear_cross_entropy.logit_loss
    monkeypatch.setattr(_linear_cross_entropy, "logit_loss", logit_loss)
    monkeypatch.setattr(load_backend("cpu"), "row_alignment", 16)
    *inputs, labels = head(classes=53)
    losses = (
        layers.linear_cross_entropy(*inputs, labels, chunk_size=chunk_size),
        unfused(*inputs, labels),
    )
    assert_close(*((loss, torch.autograd.grad(loss, inputs)) for loss in losses))
    assert strides == {56}


def test_ignored_rows_are_not_looked_for_while_a_graph_is_captured(monkeypatch):
    monkeypatch.setattr(load_backend("cpu"), "is_capturing", lambda device: True)
    *inputs, labels = head()
    labels[::2] = -100
    run = partial(layers.linear_cross_entropy, *inputs, labels)
    assert "aten::item" not in {event.name for event in events_of(lambda: run().backward())}
    assert_close(run(), unfused(*inputs, labels))


@pytest.mark.parametrize("chunk_size", [None, 100])
def test_fp16_gradients_of_classes_that_are_no_label_survive_under_a_loss_scale(chunk_size):
    """Their probability over the row count is about 1e-7, which unscaled fp16 cannot hold."""
    hidden, weight, labels = head(rows=1024, classes=8192, dtype=torch.float16)
    weight, labels = (weight.detach() / 8).requires_grad_(), labels % 100
    loss = layers.linear_cross_entropy(hidden, weight, labels, chunk_size=chunk_size)
    (actual,) = torch.autograd.grad(loss * 32768, weight)
    exact = weight.detach().float().requires_grad_()
    (expected,) = torch.autograd.grad(unfused(hidden.float(), exact, labels) * 32768, exact)
    assert loss.dtype is torch.float32
    assert (actual - expected)[100:].norm() < 1e-3 * expected[100:].norm()


def test_large_fp16_inputs_do_not_overflow_the_early_gradients():
    """No lower loss scale could mend that."""
    hidden, weight, labels = head(rows=300, dtype=torch.float16)
    inputs = [
        (hidden.detach().abs() * 20).requires_grad_(),
        (weight.detach() * 20).requires_grad_(),
    ]
    exact = [x.detach().float().requires_grad_() for x in inputs]
    loss = layers.linear_cross_entropy(*inputs, labels * 0, chunk_size=100)
    expected = torch.autograd.grad(unfused(*exact, labels * 0), exact)
    for actual, wanted in zip(torch.autograd.grad(loss, inputs), expected):
        assert (actual - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_an_fp16_overflow_reaches_the_gradients(chunk_size):
    hidden, weight, labels = head(dtype=torch.float16)
    loss = layers.linear_cross_entropy(hidden, weight, labels, chunk_size=chunk_size)
    (loss * 2.0**30).backward()
    assert not hidden.grad.isfinite().all()
    assert not weight.grad.isfinite().all()


def test_the_weight_gradient_of_many_bf16_chunks_is_summed_in_fp32():
    hidden, weight, labels = head(rows=1024, dtype=torch.bfloat16)
    hidden = torch.ones_like(hidden)  # every chunk then adds about the same
    layers.linear_cross_entropy(hidden, weight, labels * 0, chunk_size=1).backward()
    (expected,) = torch.autograd.grad(unfused(hidden[:1], weight, labels[:1] * 0), weight)
    assert_close(weight.grad, expected, rtol=2e-2, atol=1e-6)


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_backward_can_run_twice_with_different_factors(chunk_size):
    hidden, weight, labels = head()
    loss = layers.linear_cross_entropy(hidden, weight, labels, chunk_size=chunk_size)
    first = torch.autograd.grad(loss * 3, (hidden, weight), retain_graph=True)
    assert_close([g * 3 for g in torch.autograd.grad(loss, (hidden, weight))], list(first))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_a_batch_with_nothing_to_learn_from_gives_what_torch_gives(reduction, rows, skip_ignored):
    *inputs, labels = head(rows)
    labels.fill_(-100)
    options = dict(reduction=reduction, skip_ignored=skip_ignored)
    loss = layers.linear_cross_entropy(*inputs, labels, **options)
    assert_close(loss, unfused(*inputs, labels, reduction=reduction), equal_nan=True)
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss.sum(), inputs))


def test_under_autocast_it_multiplies_in_16_bits_and_answers_in_fp32():
    *inputs, labels = head()
    with torch.autocast("cpu", torch.bfloat16):
        loss, expected = layers.linear_cross_entropy(*inputs, labels), unfused(*inputs, labels)
    assert_close(loss, expected, rtol=1e-3, atol=0)
    assert loss != layers.linear_cross_entropy(*inputs, labels)
    actual, wanted = (torch.autograd.grad(value, inputs) for value in (loss, expected))
    assert_close(actual, wanted, rtol=2e-2, atol=2e-3)


@pytest.mark.parametrize(
    ("dtype", "chunk_size"), [(torch.float32, 2), (torch.bfloat16, None), (torch.float16, 2)]
)
def test_a_compiled_loss_takes_other_batches_and_other_ignored_rows(dtype, chunk_size):
    loss = partial(layers.linear_cross_entropy, chunk_size=chunk_size)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (40, 49):
        *inputs, labels = head(rows, dtype=dtype)
        labels[: rows // 2] = -100
        actual, expected = compiled(*inputs, labels), loss(*inputs, labels)
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(value, inputs) for value in (actual, expected)))


def test_the_module_is_a_linear_that_gives_logits_or_their_loss():
    module = layers.FusedLinearCrossEntropy(
        8, 50, True, softcap=2.0, logit_scale=3.0, reduction="sum"
    )
    module = pickle.loads(pickle.dumps(module))
    nn.Linear(8, 50).load_state_dict(module.state_dict())
    hidden, _, labels = head()
    logits = 2 * (F.linear(hidden, module.weight, module.bias) * 1.5).tanh()
    assert_close(module(hidden), logits)
    assert_close(module(hidden, labels), F.cross_entropy(logits, labels, reduction="sum"))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_tied_head_trains_under_amp_as_the_unfused_one_does_in_fp32(
    opt_level, half, profile_keys
):
    class Model(nn.Module):
        def __init__(self, loss):
            super().__init__()
            self.embedding, self.loss = nn.Embedding(50, 8), loss

        def forward(self, tokens):
            return self.loss(self.embedding(tokens), self.embedding.weight, (tokens + 1) % 50)

    def losses(loss, level):
        torch.manual_seed(0)
        model = Model(loss)
        optimizer = optimizers.FusedSGD(model.parameters(), lr=2.0)
        amp.initialize(model, optimizer, opt_level=level, loss_scale=128.0, verbosity=0)
        for _ in range(5):
            optimizer.zero_grad()
            value = model(torch.arange(50))
            backward(value, optimizer)
            optimizer.step()
            yield value.item()
        amp.reset()

    profile_keys(half_dtype=str(half).split(".")[1])
    expected = list(losses(unfused, "O0"))
    assert expected[-1] < 0.7 * expected[0]
    assert list(losses(layers.linear_cross_entropy, opt_level)) == pytest.approx(expected, rel=1e-2)


def test_the_profiler_counts_each_product_and_the_kernel_once():
    module, (hidden, _, labels) = layers.FusedLinearCrossEntropy(8, 50), head()
    module.requires_grad_(False)
    with profiler.profile(module) as report:
        module(hidden, labels).backward()
    assert sum(op.flops for op in report.ops if op.kind == "matmul") == 4 * 40 * 8 * 50
    (kernel,) = [op for op in report.ops if op.kind == "fused"]
    assert (kernel.name, kernel.bytes) == ("apex_adapt::logit_loss", 2 * 40 * 50 * 4 + 40 * 16)
