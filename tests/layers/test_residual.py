"""A residual's gradient is added in the norm's kernel, and no use of the graph can tell."""

import copy
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from apex_adapt import layers, profiler
from examples.tiny_llama import RMSNorm

WIDTH, TOKENS = 64, 256


@pytest.fixture(autouse=True)
def kernels_at_any_size(profile_keys):
    profile_keys(ops={"norm": "cpu"})


class Block(nn.Module):
    def __init__(self, add, norm):
        super().__init__()
        self.first, self.inner = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.last, self.add = norm(WIDTH), norm(WIDTH), add

    def branch(self, x):
        return self.inner(self.norm(x)).tanh()

    def forward(self, tokens):
        self.x = self.first(tokens)
        self.total = self.add(self, self.x)
        return (self.last(self.total) * tokens).mean(0).sum()


def plain(block, x):
    return x + block.branch(x)


def both(add=plain, norm=RMSNorm):
    model = Block(add, norm)
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    fused = copy.deepcopy(model)
    layers.fuse_layers(fused)
    return fused, model


def assert_alike(use, *options, tolerance=1e-5):
    tokens = torch.randn(TOKENS, WIDTH)
    outcomes = [
        (use(model, model(tokens)), [p.grad for p in model.parameters()])
        for model in both(*options)
    ]
    assert_close(*outcomes, rtol=tolerance, atol=tolerance)


def joins(model, casts=None):
    with casts or nullcontext():
        loss = model(torch.randn(TOKENS, WIDTH))
    with profiler.profile(nn.Identity()) as report:
        loss.backward()
    return [op.name for op in report.ops].count("apex_adapt::add_norm_backward")


class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


def twice(block, x):
    y = block.branch(x)
    return block.last(x + y) + (x + 2 * y)


# With the number of sums that a norm's kernel takes over.
ADDS = {
    "plain": (plain, 1),
    "the branch first": (lambda b, x: b.branch(x) + x, 1),
    "in place": (lambda b, x: (b.branch(x) * 1).add_(x), 1),
    "scaled": (lambda b, x: torch.add(b.branch(x), x, alpha=0.3), 1),
    "broadcast": (lambda b, x: x + torch.stack([b.branch(x), x]), 1),
    "of a wider dtype": (lambda b, x: (b.last.double(), x + b.branch(x).double())[1], 1),
    "checkpointed": (lambda b, x: checkpoint(plain, b, x, use_reentrant=False), 1),
    "around a checkpoint": (lambda b, x: x + checkpoint(b.branch, x, use_reentrant=True), 0),
    "twice": (twice, 1),
    "two norms": (lambda b, x: x + (b.branch(x) + b.branch(x).square()), 1),
    "of another tensor": (lambda b, x: x * 2 + b.branch(x), 0),
    "of the other half": (lambda b, x: (h := x.repeat(2, 1).chunk(2))[0] + b.branch(h[1]), 0),
    "of a detached branch": (lambda b, x: x + b.branch(x).detach(), 0),
    "of an unused norm": (lambda b, x: (b.norm(x), x + b.inner(x))[1], 0),
    "of a branch without a gradient": (lambda b, x: x + Stop.apply(b.norm(x)), 0),
}


@pytest.mark.parametrize("norm", [RMSNorm, nn.LayerNorm])
@pytest.mark.parametrize(("add", "count"), ADDS.values(), ids=ADDS)
def test_each_kind_of_sum_has_the_unfused_gradients(add, count, norm):
    # A weight's gradient is a sum over all tokens, whose rounding depends on the processor.
    assert_alike(lambda _, loss: loss.backward(), add, norm, tolerance=3e-5)
    assert joins(both(add, norm)[0]) == count


def hooked(model, loss):
    seen = []
    for tensor in (model.x, model.total):
        tensor.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(min=0))
    loss.backward()
    return seen


def retained(model, loss):
    model.x.retain_grad()
    loss.backward()
    return model.x.grad


def in_parts(model, loss):
    wanted = (model.total, model.inner.weight, model.norm.weight, model.x, model.first.weight)
    return [torch.autograd.grad(loss, each, retain_graph=True) for each in wanted]


def penalized(model, loss):
    (dx,) = torch.autograd.grad(loss, model.x, create_graph=True)
    (loss + dx.square().sum()).backward()


def batched(model, loss):
    return torch.autograd.grad(loss, model.x, torch.tensor([1.0, -2.0]), is_grads_batched=True)


@pytest.mark.parametrize("use", [hooked, retained, in_parts, penalized, batched])
def test_each_use_of_the_graph_sees_the_unfused_gradients(use):
    assert_alike(use)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="compiled autograd has another interface")
@pytest.mark.filterwarnings("ignore")  # the compiler's, of what it cannot trace
def test_compiled_autograd_has_the_unfused_gradients():
    def compiled(_, loss):
        torch.compiler.reset()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()

    assert_alike(compiled)


def test_a_backward_that_was_broken_off_leaves_nothing_for_the_next():
    def keep(block, x):
        block.y = block.branch(x)
        return x + block.y

    def broken_off(model, loss):
        with model.y.register_hook(lambda _: 1 / 0), suppress(ZeroDivisionError):
            torch.autograd.grad(loss, model.x, retain_graph=True)
        model.y.mean().backward()

    assert_alike(broken_off, keep)


def test_an_fp32_residual_is_joined_under_autocast():
    def widened(block, x):
        return plain(block, x.float())

    def gradient(model):
        torch.manual_seed(0)
        count = joins(model, torch.autocast("cpu", torch.bfloat16))
        return count, model.first.weight.grad

    (count, ours), (_, stock) = map(gradient, both(widened))
    assert count == 1
    assert (ours - stock).norm() < 0.01 * stock.norm()


def test_a_norm_that_the_profile_gives_to_another_backend_stays_there(profile_keys):
    profile_keys(ops={"norm": "cpu", "add_norm": "reference"})
    assert joins(both()[0]) == 0


@pytest.mark.parametrize("kind", [layers.FusedLayerNorm, layers.FusedRMSNorm])
def test_a_norm_that_saved_its_output_has_the_unfused_gradients(kind):
    norms = iter([kind(WIDTH, memory_efficient=True), nn.LayerNorm(WIDTH)])
    assert_alike(lambda _, loss: loss.backward(), plain, lambda _: next(norms))


def halve_first(gradients, _):
    return gradients[0] / 2, *gradients[1:]


def halve_for_norms(module, *gradients):
    return halve_first(*gradients) if isinstance(module, nn.LayerNorm) else None


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("is_global", [False, True])
def test_a_deprecated_hook_on_a_norm_sees_only_the_norms_gradient(is_global, monkeypatch):
    def gradient(model):
        everywhere = nn.modules.module.register_module_backward_hook
        with (everywhere if is_global else model.norm.register_backward_hook)(halve_for_norms):
            return torch.autograd.grad(model(tokens), model.x)

    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    tokens = torch.randn(TOKENS, WIDTH)
    assert_close(*map(gradient, both(plain, nn.LayerNorm)))


@pytest.mark.parametrize("name", ["normed", "total"])
def test_a_hook_put_on_a_node_after_forward_sees_the_unfused_gradients(name):
    def keep(block, x):
        block.normed = block.norm(x)
        return x + block.inner(block.normed)

    def use(model, loss):
        getattr(model, name).grad_fn.register_hook(halve_first)
        loss.backward()

    assert_alike(use, keep, nn.LayerNorm)
