"""Results of norms and gates are made again in backward: the same bits, from fewer bytes."""

import copy
import gc
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from apex_adapt import amp, layers, profiler
from benchmarks.activations import saved_widths
from examples.tiny_llama import MLP, RMSNorm, TinyLlama
from tests.layers.test_fuse_gates import WrittenGELU
from tests.training import assert_identical

WIDTH, TOKENS = 64, 256


@pytest.fixture(autouse=True)
def kernels_at_any_size(profile_keys):
    profile_keys(strict=True)


def twins(model):
    """One that recomputes, and one that does not."""
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    other = copy.deepcopy(model)
    layers.fuse_layers(model)
    layers.fuse_layers(other, recompute=False)
    return model, other


def gradients(loss, model, **options):
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], **options)


def watch_inputs(*modules):
    """Weak references to the memory that the modules are called on."""
    seen = []
    for module in modules:
        module.register_forward_pre_hook(
            lambda _, args: seen.append(StorageWeakRef(args[0].untyped_storage()))
        )
    return seen


class Adapted(nn.Module):
    """As PEFT wraps a 16-bit layer: the adapter is fp32, and gets a cast of the input."""

    def __init__(self, base, dropout=0.0):
        super().__init__()
        self.base, self.dropout = base.requires_grad_(False), nn.Dropout(dropout)
        self.in_features, self.out_features = base.in_features, base.out_features
        self.a, self.b = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        y = self.base(x)
        return (y + self.b(self.a(self.dropout(x.float())))).to(y.dtype)


def llama(way):
    model = TinyLlama(19, WIDTH, 96, layers=2, heads=2)
    if way.startswith("LoRA"):
        model.bfloat16()
        for block in model.blocks:
            for owner, name in ((block.attention, "q"), (block.mlp, "up"), (block.mlp, "down")):
                setattr(owner, name, Adapted(getattr(owner, name), 0.3 * ("dropout" in way)))
    return model


@pytest.mark.parametrize(
    "way", ["fp32", "autocast", "O1", "LoRA", "LoRA, dropout", "LoRA, autocast"]
)
def test_every_gradient_keeps_its_bits_in_each_of_two_backwards(way):
    def outcome(model):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16) if "autocast" in way else nullcontext():
            loss = model(tokens, tokens).loss
        return gradients(loss, model, retain_graph=True), gradients(loss, model)

    models, tokens = twins(llama(way)), torch.randint(19, (4, TOKENS // 4))
    if way == "O1":
        amp.initialize(list(models), opt_level="O1", half_dtype=torch.bfloat16, verbosity=0)
    assert_identical(*map(outcome, models))


@pytest.mark.parametrize("way", ["fp32", "LoRA", "under a mode"])
def test_the_results_die_in_forward_and_the_inputs_in_backward(way):
    tokens = torch.randint(19, (4, TOKENS // 4))
    for model, dies in zip(twins(llama(way)), (True, False)):
        block = model.blocks[1]
        linears = [getattr(m, "a", m) for m in (block.attention.q, block.mlp.up, block.mlp.down)]
        results, inputs = watch_inputs(*linears), watch_inputs(block.mlp_norm)
        gc.disable()
        try:
            with FlopCounterMode(display=False) if "mode" in way else nullcontext():
                loss = model(tokens, tokens).loss
            assert [x.expired() for x in results + inputs] == [dies] * 3 + [False]
            loss.backward()
            assert all(x.expired() for x in results + inputs)
        finally:
            gc.enable()


def test_each_result_is_made_once_and_no_product_is_repeated():
    def counts(model):
        loss = model(tokens, tokens).loss
        with profiler.profile(nn.Identity()) as report:
            loss.backward()
        names = [op.name for op in report.ops]
        products = names.count("aten::mm") + names.count("aten::addmm")
        return [names.count("apex_adapt::norm"), names.count("apex_adapt::gated"), products]

    def hooked(model):
        watch_inputs(*(block.mlp.down for block in model.blocks))
        return model

    tokens = torch.randint(19, (4, TOKENS // 4))
    ours, plain = twins(llama("fp32"))
    assert (counts(ours), counts(plain)) == ([4, 0, 30], [0, 0, 30])
    assert counts(hooked(ours)) == [4, 2, 30]


class Chain(nn.Module):
    def __init__(self, between=lambda y: y, norm=RMSNorm):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), norm(WIDTH)
        self.mlp, self.between = MLP(WIDTH, WIDTH), between

    def forward(self, x, wrap=lambda name, module: module):
        y = self.between(wrap("norm", self.norm)(self.first(x)))
        return wrap("mlp", self.mlp)(y).square().mean()


def scaled_without_grad(y):
    with torch.no_grad():
        return y.mul_(2)


def with_other_data(y):
    y.data = y.data.sign()
    return y


def scaled_through_data(y, alias=lambda y: y):
    alias(y).data.mul_(2)
    return y


def scaled_through(alias_of, y):
    alias = alias_of(y.detach())
    alias *= 2
    return y


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y.mul_(2),
        scaled_without_grad,
        with_other_data,
        lambda y: with_other_data(y).double().float(),
        lambda y: with_other_data(y.double().float()),
        scaled_through_data,
        partial(scaled_through_data, alias=lambda y: y.detach()[3]),
        lambda y: scaled_through_data(y.double()).float(),
        partial(scaled_through, lambda y: y.numpy()),
        partial(scaled_through, np.asarray),
        partial(scaled_through, torch.from_dlpack),
        lambda y: scaled_through(np.asarray, y).double().float(),
        lambda y: scaled_without_grad(y).double().float(),
        lambda y: scaled_without_grad(y.double().float()),
        lambda y: y.bfloat16().float(),
        lambda y: y.flip(0),
        lambda y: y.view(WIDTH, -1).T,
    ],
)
@pytest.mark.parametrize("norm", [RMSNorm, nn.LayerNorm])
def test_what_the_model_does_to_a_result_is_not_lost(between, norm):
    x = torch.randn(TOKENS, WIDTH)
    assert_identical(*(gradients(model(x), model) for model in twins(Chain(between, norm))))


def test_a_write_through_data_to_a_gates_result_is_not_lost():
    def outcome(model):
        model.mlp.down.register_forward_pre_hook(lambda _, args: scaled_through_data(*args))
        amp.reset()  # It undoes every patch to torch.
        return gradients(model(x), model)

    x = torch.randn(TOKENS, WIDTH)
    assert_identical(*map(outcome, twins(Chain())))


def test_data_is_torchs_own_to_subclasses_and_to_the_compiler_while_it_is_watched():
    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func

    def doubled(x):
        y = x + 1
        y.data.mul_(2)
        return y + x.data + torch.from_numpy(x.numpy() + 1)

    x = torch.randn(TOKENS, WIDTH)
    twins(Chain())[0](x)
    assert x.as_subclass(Noting).data == vars(torch.Tensor.__base__)["data"].__get__
    assert x.as_subclass(Noting).numpy() is vars(torch.Tensor.__base__)["numpy"]
    assert_identical(torch.compile(doubled, backend="eager", fullgraph=True)(x), doubled(x))


@pytest.mark.parametrize("where", ["norm", "mlp"])
@pytest.mark.parametrize("tool", ["checkpoint", "reentrant checkpoint", "offload"])
def test_checkpointing_and_offloading_get_all_that_is_saved_inside_them(where, tool):
    def outcome(model):
        packed = []

        def offloaded(module, x):
            hooks = (lambda x: packed.append(x.shape) or x.detach().clone(), lambda x: x)
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                return module(x)

        run = offloaded if tool == "offload" else partial(checkpoint, use_reentrant="re" in tool)
        loss = model(x, lambda name, m: partial(run, m) if name == where else m)
        (loss + model.norm(loss.expand(TOKENS, WIDTH)).mean()).backward()
        return [p.grad for p in model.parameters()], len(packed)

    x = torch.randn(TOKENS, WIDTH)
    assert_identical(*map(outcome, twins(Chain())))


def test_a_product_needs_neither_the_norms_weight_nor_its_node_any_more():
    """FSDP frees a weight between its uses, and another loss may have been through the norm."""

    def outcome(model):
        y = model.norm(model.first(x))
        other, loss = y.sum(), model.mlp(y).sum()
        other.backward()
        model.norm.weight.untyped_storage().resize_(0)
        return gradients(loss, model.mlp)

    x = torch.randn(TOKENS, WIDTH)
    assert_identical(*map(outcome, twins(Chain())))


def test_a_write_to_the_norms_input_is_still_an_error():
    model, _ = twins(Chain())
    hidden = model.first(torch.randn(TOKENS, WIDTH))
    loss = model.mlp(model.norm(hidden)).sum()
    scaled_without_grad(hidden)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients(loss, model.mlp)


def test_double_backward_goes_through_a_result_that_was_made_again(profile_keys):
    def outcome(model):
        first = gradients(model(x), model, create_graph=True)
        return gradients(sum(each.square().sum() for each in first), model)

    profile_keys(strict=False)
    x = torch.randn(TOKENS, WIDTH)
    assert_identical(*map(outcome, twins(Chain())))


@pytest.mark.parametrize(("way", "most"), [("bf16", 24), ("autocast", 28)])
def test_a_layer_of_llama_3_saves_so_many_widths_of_bytes_a_token(way, most):
    pytest.importorskip("transformers")
    assert most - 2 < saved_widths(way, tokens=32) <= most


def test_torch_func_differentiates_a_fused_model_from_its_first_call(profile_keys):
    profile_keys(strict=False)
    model, x = Chain(WrittenGELU()), torch.randn(2, TOKENS, WIDTH)
    expected = torch.vmap(torch.func.grad(model))(x)
    assert len(layers.fuse_layers(model).fused) == 3
    torch.testing.assert_close(torch.vmap(torch.func.grad(model))(x), expected)
