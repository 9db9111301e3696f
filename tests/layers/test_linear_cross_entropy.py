"""What the fused head adds to its numbers, which the conformance suite checks."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from apex_adapt import amp, layers, optimizers, profiler
from tests.training import backward


def head(rows=40, features=8, classes=50, dtype=torch.float32):
    hidden, weight = (torch.randn(n, features, dtype=dtype) for n in (rows, classes))
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (rows,))


def unfused(hidden, weight, labels, **options):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels, **options)


def events_of(run):
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as recording:
        run()
    return recording.events()


def matmul_flops(run):
    events = [e for e in events_of(run) if e.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    operands = [e.input_shapes[e.name != "aten::mm" :] for e in events]
    return sum(2 * first[0] * first[1] * second[1] for first, second, *_ in operands)


@pytest.mark.parametrize(
    ("trained", "reduction", "products"),
    [("hw", "mean", 3), ("h", "sum", 2), ("w", "mean", 2), ("", "mean", 1), ("hw", "none", 4)],
)
def test_only_the_needed_products_of_the_rows_that_count_are_made(trained, reduction, products):
    hidden, weight, labels = head()
    hidden.requires_grad_("h" in trained), weight.requires_grad_("w" in trained)
    labels[:30] = -100

    def run():
        loss = layers.linear_cross_entropy(hidden, weight, labels, reduction=reduction)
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
    assert max(event.self_cpu_memory_usage for event in events) == 16 * 500 * 4


def test_fp16_gradients_of_classes_that_are_no_label_survive_under_a_loss_scale():
    """Their probability over the row count is about 1e-7, which unscaled fp16 cannot hold."""
    hidden, weight, labels = head(rows=1024, classes=8192, dtype=torch.float16)
    weight, labels = (weight.detach() / 8).requires_grad_(), labels % 100
    loss = layers.linear_cross_entropy(hidden, weight, labels)
    (actual,) = torch.autograd.grad(loss * 32768, weight)
    exact = weight.detach().float().requires_grad_()
    (expected,) = torch.autograd.grad(unfused(hidden.float(), exact, labels) * 32768, exact)
    assert loss.dtype is torch.float32
    assert (actual - expected)[100:].norm() < 1e-3 * expected[100:].norm()


def test_an_fp16_overflow_reaches_the_gradients():
    hidden, weight, labels = head(dtype=torch.float16)
    (layers.linear_cross_entropy(hidden, weight, labels) * 2.0**30).backward()
    assert not hidden.grad.isfinite().all()
    assert not weight.grad.isfinite().all()


def test_the_weight_gradient_of_many_bf16_chunks_is_summed_in_fp32():
    hidden, weight, labels = head(rows=1024, dtype=torch.bfloat16)
    hidden = torch.ones_like(hidden)  # every chunk then adds about the same
    layers.linear_cross_entropy(hidden, weight, labels * 0, chunk_size=1).backward()
    (expected,) = torch.autograd.grad(unfused(hidden[:1], weight, labels[:1] * 0), weight)
    assert_close(weight.grad, expected, rtol=2e-2, atol=1e-6)


def test_backward_can_run_twice_with_different_factors():
    hidden, weight, labels = head()
    loss = layers.linear_cross_entropy(hidden, weight, labels)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compiled_loss_takes_other_batches_and_other_ignored_rows(dtype):
    loss = layers.linear_cross_entropy
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (6, 9):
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
    with profiler.profile(module) as report:
        module(hidden, labels).backward()
    assert sum(op.flops for op in report.ops if op.kind == "matmul") == 6 * 40 * 8 * 50
    (kernel,) = [op for op in report.ops if op.kind == "fused"]
    assert (kernel.name, kernel.bytes) == ("apex_adapt::logit_loss", 2 * 40 * 50 * 4 + 40 * 16)
