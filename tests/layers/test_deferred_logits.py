"""Whatever a model does with its deferred logits, it gets what it gets with plain ones."""

import copy
import io
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from apex_adapt import amp, layers, optimizers
from tests.layers.costs import matmul_flops
from tests.layers.test_projections import OBSERVERS, other_data

CLASSES = 23

counts_aliases = pytest.mark.skipif(
    not hasattr(torch._C, "_storage_Use_Count"), reason="this torch has the head copy its weight"
)


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embedding, self.lm_head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES)
        self.loss, self.seen = loss, []

    def forward(self, tokens, labels):
        return self.loss(self, self.embedding(tokens), labels)


def entropy(z, y):
    return F.cross_entropy(z.float().view(-1, CLASSES), y.view(-1))


def plain(model, h, y):
    return entropy(model.lm_head(h), y)


class Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.new_zeros(())

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / 100


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.view_as(logits) * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def reloaded(z):
    file = io.BytesIO()
    torch.save(z, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def written_after_a_copy(z, y):
    halved = z / 2
    z[..., 0] = 5.0
    return entropy(halved, y) + entropy(z, y)


def written_then_penalized(z, y):
    z.view(-1).mul_(2)
    return Penalty.apply(z) + entropy(z, y)


def bias_changed_after_the_sum(z, y):
    bias = torch.linspace(0, 3, CLASSES)
    z = z + bias
    bias.zero_()
    return entropy(z, y) + z.square().mean()


def hooked(z, y, first):
    z = (z / 2).tanh()
    loss = None if first else entropy(z, y)
    z.register_hook(lambda gradient: gradient.clamp(min=0))
    return entropy(z, y) if first else loss


def weighted_by_their_gradient(z, y):
    loss = entropy(z * 2, y)
    return loss + torch.autograd.grad(loss, z, create_graph=True)[0].square().sum()


def added_to_in_place(z, y):
    loss = entropy(z, y)
    loss += 1
    return loss


USES = {
    "an autograd.Function": lambda z, y: entropy(z, y) + Penalty.apply(z),
    "one before the loss": lambda z, y: entropy(Reversal.apply(z), y),
    "a checkpoint": lambda z, y: checkpoint(entropy, z, y, use_reentrant=False),
    "a reentrant one": lambda z, y: checkpoint(entropy, z, y, use_reentrant=True),
    "is_tensor": lambda z, y: entropy(z, y) * torch.is_tensor(z),
    "our cross entropy": lambda z, y: layers.softmax_cross_entropy(z[0], y[0]).sum(),
    "two losses": lambda z, y: entropy(z[:1], y[:1]) + entropy(z[1:] * 3, y[1:]),
    "detached": lambda z, y: entropy(z.detach(), y) + entropy(z, y),
    "numpy": lambda z, y: entropy(z, y) * float(z.detach().numpy().max()),
    "tolist": lambda z, y: entropy(z, y) * z.tolist()[0][0][0],
    "printed": lambda z, y: entropy(z, y) * float(str(z[0, 0, 0])[7:12]),
    "saved": lambda z, y: entropy(z, y) * reloaded(z).max().item(),
    "data": lambda z, y: entropy(z, y) * z.data.max(),
    "beside sparse data": lambda z, y: entropy(z, y) * y.to_sparse().data.sum(),
    "a subclass": lambda z, y: entropy(z.as_subclass(torch.Tensor), y),
    "a keyword": lambda z, y: torch.add(torch.ones(1), other=z).square().mean(),
    "an index by C++": lambda z, y: torch.as_tensor(z, dtype=torch.float64).square().mean(),
    "in a list": lambda z, y: entropy(torch.cat(z.split(1)), y),
    "transposed in place": lambda z, y: F.cross_entropy(z.transpose_(1, 2), y),
    "written after a copy": written_after_a_copy,
    "written, then penalized": written_then_penalized,
    "bias changed": bias_changed_after_the_sum,
    "hooked first": partial(hooked, first=True),
    "hooked last": partial(hooked, first=False),
    "their gradient": weighted_by_their_gradient,
    "loss in place": added_to_in_place,
}


def without_a_gradient(model, h, y):
    with torch.no_grad():
        old = model.lm_head(h)
    return entropy(old, y) * plain(model, 2 * h, y)


def frozen_for_a_call(model, h, y):
    z = model.lm_head.requires_grad_(False)(h)
    model.lm_head.requires_grad_(True)
    return entropy(z, y)


def with_other_weights(model, h, y):
    weights = {"weight": model.embedding.weight}
    return entropy(torch.func.functional_call(model.lm_head, weights, (h,)), y)


def input_overwritten(model, h, y):
    z = model.lm_head.requires_grad_(False)(h)
    h.zero_()
    return entropy(z, y)


def in_another_precision(model, h, y):
    with torch.autocast("cpu", torch.bfloat16):
        z = model.lm_head(h)
    return z.float().square().mean()


CALLS = {
    "without a gradient": without_a_gradient,
    "frozen for a call": frozen_for_a_call,
    "with other weights": with_other_weights,
    "input overwritten": input_overwritten,
    "in another precision": in_another_precision,
    "in a checkpoint": lambda m, h, y: checkpoint(partial(plain, m), h, y, use_reentrant=False),
    "by keyword": lambda m, h, y: entropy(m.lm_head(input=h), y),
}


def both(loss):
    model = Model(loss)
    fused = copy.deepcopy(model)
    assert not layers.fuse_layers(fused, loss=True).skipped
    return fused, model


def outcome(model, call=None):
    tokens = torch.arange(10).view(2, 5)
    loss = (model if call is None else call)(tokens, tokens + 3)
    loss.backward()
    return loss, [param.grad for param in model.parameters()], model.seen


@pytest.fixture
def logits_may_be_made():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The loss is not fused")
        yield


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_they_are_a_tensor_in_every_use(use, logits_may_be_made):
    assert_close(*map(outcome, both(lambda model, h, y: use(model.lm_head(h), y))))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_they_are_those_of_the_moment_when_the_head_was_called(call, logits_may_be_made):
    assert_close(*map(outcome, both(call)))


def test_logits_that_the_model_keeps_outlive_a_step_and_can_retain_their_gradient():
    def keep(model, h, y):
        model.last = model.lm_head(h)
        return entropy(model.last, y)

    def after_a_step(model):
        loss = model(torch.arange(4), torch.arange(4))
        model.last.retain_grad()
        loss.backward()
        model.lm_head.weight.data.zero_()
        return model.last, model.last.grad, model.lm_head.weight.grad

    with pytest.warns(UserWarning, match="the model keeps them"):
        assert_close(*map(after_a_step, both(keep)))


@counts_aliases
def test_a_weight_that_changes_before_the_loss_is_refused():
    def swap(model, h, y):
        z = model.lm_head(h)
        model.lm_head.weight.detach().zero_()
        return entropy(z, y)

    with pytest.raises(RuntimeError, match=r"changed in place.*skip_logits=False"):
        outcome(both(swap)[0])


ALIASES = {
    "data": lambda weight: weight.data,
    "data of a row": lambda weight: weight.detach()[3].data,
    "numpy": lambda weight: weight.detach().numpy(),
    "an array": lambda weight: np.asarray(weight.detach()),
    "DLPack": lambda weight: torch.from_dlpack(weight.detach()),
}


@pytest.mark.parametrize("made", ["before the model", "before the head", "after the head"])
@pytest.mark.parametrize("alias_of", ALIASES.values(), ids=ALIASES)
def test_a_write_that_leaves_no_trace_does_not_reach_them(alias_of, made, logits_may_be_made):
    def perturbed(model, h, y):
        if made == "before the head":
            model.alias = alias_of(model.lm_head.weight)
        z = model.lm_head(h)
        if made == "after the head":
            model.alias = alias_of(model.lm_head.weight)
        model.alias *= 4
        loss = entropy(z, y)
        model.alias /= 4
        return loss

    def run(model):
        if made == "before the model":
            model.alias = alias_of(model.lm_head.weight)
        return outcome(model)

    assert_close(*map(run, both(perturbed)))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the compiler cannot trace the logits")
def test_a_write_to_the_weight_does_not_reach_compiled_logits(logits_may_be_made):
    def perturbed(model, h, y):
        z = model.lm_head(h)
        model.lm_head.weight.data.mul_(4)
        return entropy(z, y)

    torch.compiler.reset()
    (fused, model), tokens = both(perturbed), torch.arange(10)
    with torch.no_grad():
        ours = torch.compile(fused, backend="aot_eager")(tokens, tokens)
        assert_close(ours, model(tokens, tokens))


@counts_aliases
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("calls", [1, 2])
def test_ordinary_steps_do_not_copy_the_weight(level, calls):
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op is not torch.ops.aten.clone.default or args[0].shape != (CLASSES, 8)
            return op(*args, **(kwargs or {}))

    model, _ = both(lambda m, h, y: sum(plain(m, h, y) for _ in range(calls)))
    model.embedding.weight = model.lm_head.weight
    optimizer = optimizers.FusedAdam(model.parameters())
    amp.initialize(model, optimizer, opt_level=level, half_dtype=torch.bfloat16, verbosity=0)
    for _ in range(3):
        with Copies():
            loss = model(torch.arange(4), torch.arange(4))
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()


def test_a_wrapped_forward_and_a_global_hook_apply_and_leave_the_loss_fused():
    def wrap(head):
        inner = head.forward
        head.forward = lambda x: inner(x) * 0.5

    models = both(plain)
    for model in models:
        wrap(model.lm_head)
    with nn.modules.module.register_module_forward_hook(lambda _, args, y: y / 3):
        assert_close(*map(outcome, models))


class WrittenHead(nn.Linear):
    def __init__(self, code):
        super().__init__(8, CLASSES)
        self.code, self.factors = code, nn.Parameter(torch.linspace(-1, 2, CLASSES))

    def forward(self, x):
        return self.code(self, x, super().forward)


def in_fp32(head, x, _):
    with torch.autocast("cpu", enabled=False):
        return F.linear(x.float(), head.weight.float())


def with_an_adapter(head, x, linear):
    return linear(x) + F.linear(F.linear(x, head.weight[:2]), head.weight[:, :2])


def with_a_written_head(code):
    model = Model(plain)
    model.lm_head = WrittenHead(code)
    fused = copy.deepcopy(model)
    assert not layers.fuse_layers(fused, loss=True).skipped
    return fused, model


HEADS = {
    "in fp32": in_fp32,
    "of unit rows": lambda head, x, _: F.linear(x, F.normalize(head.weight), head.bias),
    "scaled by class": lambda head, x, linear: (linear(x) / 2).float() * (3 * head.factors),
}
UNFUSED_HEADS = {
    "with an adapter": with_an_adapter,
    "by matmul": lambda head, x, _: x @ head.weight.T,
    "by keyword": lambda head, x, _: F.linear(x, head.weight, bias=head.bias),
    "capped, then scaled by class": lambda head, x, linear: linear(x).tanh() * head.factors,
    "scaled by token": lambda head, x, linear: linear(x) * head.factors[:5, None],
}


@pytest.mark.filterwarnings("error:The loss is not fused")
@pytest.mark.parametrize("code", HEADS.values(), ids=HEADS)
def test_the_own_code_of_a_subclass_of_linear_runs_and_leaves_the_loss_fused(code):
    assert_close(*map(outcome, with_a_written_head(code)))
    halved = (outcome(model.bfloat16()) for model in with_a_written_head(code))
    assert_close(*halved, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("code", UNFUSED_HEADS.values(), ids=UNFUSED_HEADS)
def test_a_subclass_of_linear_that_does_more_makes_the_logits_and_says_so(code):
    with pytest.warns(UserWarning, match="The loss is not fused"):
        assert_close(*map(outcome, with_a_written_head(code)))


@pytest.mark.parametrize("code", [*HEADS.values(), with_an_adapter], ids=[*HEADS, "an adapter"])
def test_a_subclass_of_linear_compiles_into_one_graph(code, logits_may_be_made):
    torch.compiler.reset()
    fused, model = with_a_written_head(code)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert_close(outcome(fused, compiled), outcome(model))


def test_a_head_is_found_by_the_shape_of_the_embedding_that_the_model_names():
    class Named(Model):
        def get_output_embeddings(self):
            return self.embedding

    model = Named(plain)
    fused = copy.deepcopy(model)
    assert layers.fuse_layers(fused, loss=True).fused["lm_head"] == "Linear (head)"
    assert_close(outcome(fused), outcome(model))


def test_a_backward_hook_on_the_head_sees_the_gradient():
    def run(model):
        model.lm_head.register_full_backward_hook(lambda _, dx, dy: model.seen.append(dy))
        return outcome(model)

    with pytest.warns(UserWarning, match="the model"):
        assert_close(*map(run, both(plain)))


def test_the_loss_stays_fused_in_a_checkpointed_or_offloaded_model():
    fused, model = both(lambda m, h, y: entropy(m.lm_head(h).tanh(), y))
    expected = outcome(model)
    assert_close(outcome(fused, partial(checkpoint, fused, use_reentrant=False)), expected)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        fused.zero_grad()
        assert_close(outcome(fused), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_that_skips_the_logits_never_makes_them(mode):
    fused, model = both(lambda m, h, y: entropy(m.lm_head(h).to("cpu", torch.float32)[1:], y[1:]))
    tokens = torch.arange(10).view(2, 5)
    with mode():
        assert_close(fused.eval()(tokens, tokens, skip_logits=True), model(tokens, tokens))


def test_a_head_that_amp_keeps_in_fp32_is_fused():
    def run(model):
        amp.initialize(model, opt_level="O2", keep_fp32=["lm_head"], verbosity=0)
        return outcome(model)

    assert_close(*map(run, both(plain)), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("keep_fp32", [[], ["lm_head"]])
def test_they_mix_with_amps_fp32_tensors_as_plain_logits_do(keep_fp32, logits_may_be_made):
    def run(model):
        model.register_buffer("table", torch.linspace(0, 1, CLASSES**2).view(CLASSES, -1))
        amp.initialize(model, opt_level="O2", keep_fp32=keep_fp32, verbosity=0)
        return outcome(model)

    def loss(model, h, y):
        z = model.lm_head(h) + model.table[1]
        return entropy(z @ model.table + z @ model.table.half(), y)

    assert_close(*map(run, both(loss)), rtol=1e-2, atol=1e-2)


def test_tracers_see_the_real_computation(logits_may_be_made):
    fused, model = both(lambda m, h, y: m.lm_head(h).square().mean())
    tokens = torch.arange(10)
    traced = make_fx(lambda x: fused(x, x))(tokens)
    assert_close(traced(tokens + 5), model(tokens + 5, tokens))


def test_a_model_of_fake_tensors_is_fused():
    fused, _ = both(plain)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = fused(torch.arange(4), torch.arange(4))
        assert torch.autograd.grad(loss, fused.lm_head.weight)[0].shape == (CLASSES, 8)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch reads it at a graph break
@pytest.mark.parametrize("name", ["an autograd.Function", "written after a copy", "two losses"])
def test_so_they_are_under_the_compiler(name, logits_may_be_made):
    torch.compiler.reset()
    fused, model = both(lambda model, h, y: USES[name](model.lm_head(h), y))
    assert_close(outcome(fused, torch.compile(fused, backend="aot_eager")), outcome(model))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch reads it at a graph break
@pytest.mark.skipif(torch.__version__ < "2.8", reason="the compiler cannot trace the logits")
@pytest.mark.parametrize("breaks", [False, True])
def test_a_compiled_model_does_not_make_the_logits(breaks):
    def loss(model, h, y):
        if breaks:
            torch._dynamo.graph_break()
        return entropy(model.lm_head(h) / 2, y)

    torch.compiler.reset()
    fused, model = both(loss)
    compiled = torch.compile(fused, backend="aot_eager")
    assert_close(outcome(fused, compiled), outcome(model))
    products, of_the_bias = 3 * 8, 1
    assert matmul_flops(lambda: outcome(fused, compiled)) == 2 * 10 * CLASSES * (
        products + of_the_bias
    )


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_compiled_loss_takes_the_logits_of_an_eager_model(logits_may_be_made):
    torch.compiler.reset()
    for use in (entropy, lambda z, y: torch.logsumexp(z, -1).sum()):
        loss = torch.compile(use, backend="aot_eager")
        assert_close(*map(outcome, both(lambda m, h, y, loss=loss: loss(m.lm_head(h), y))))


def test_a_head_that_writes_its_weight_and_restores_it_makes_the_logits_and_says_so():
    def binarized(head, x, linear):
        real = head.weight.data.clone()
        head.weight.data.sign_()
        logits = linear(x)
        head.weight.data.copy_(real)
        return logits

    with pytest.warns(UserWarning, match="alias of (its|the head's) weight"):
        assert_close(*map(outcome, with_a_written_head(binarized)))


def outcome_within(around, model):
    def call(*args):
        with around(model):
            return model(*args)

    return outcome(model, call)


def test_data_that_is_replaced_before_backward_gives_the_unfused_gradients():
    assert_close(*(outcome_within(other_data, model) for model in both(plain)))


@pytest.mark.parametrize("code", [None, HEADS["in fp32"], with_an_adapter])
def test_a_patched_linear_applies_to_the_head_once(code, logits_may_be_made):
    models = both(plain) if code is None else with_a_written_head(code)
    assert_close(*(outcome_within(OBSERVERS["a patched function"], model) for model in models))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="compiled autograd has another interface")
@pytest.mark.filterwarnings("ignore")  # the compiler's, of what it cannot trace
@pytest.mark.parametrize("name", ["two losses", "hooked last"])
def test_compiled_autograd_has_the_unfused_gradients(name):
    fused, model = both(lambda model, h, y: USES[name](model.lm_head(h), y))
    tokens = torch.arange(10).view(2, 5)
    loss = fused(tokens, tokens + 3)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_close([param.grad for param in fused.parameters()], outcome(model)[1])
