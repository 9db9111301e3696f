"""Kinds of model and optimizer that have broken other mixed-precision libraries."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from functools import partial
from types import MappingProxyType, MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from apex_adapt import amp, optimizers
from examples.text import Windows, read_text
from examples.tiny_lm import TinyLM, as_bytes, next_token_loss
from tests.training import (
    OPTIMIZERS,
    Dot,
    Twins,
    assert_identical,
    backward,
    batch,
    build,
    build_oracle,
    initialize,
    mlp,
    mlp_loss,
    snapshot,
    train,
)

levels = pytest.mark.parametrize("opt_level", ["O1", "O2"])


def losses_beside_fp32(model, loss, name="FusedSGD", steps=range(12), **options):
    plain = copy.deepcopy(model)
    oracle, expected = build_oracle(name, plain.parameters()), []
    for step in steps:
        oracle.zero_grad()
        value = loss(plain, step)
        value.backward()
        oracle.step()
        expected.append(value.item())
    optimizer = build(name, model.parameters())
    initialize(model, optimizer, **options)
    return train(model, optimizer, steps, loss), expected


@levels
@pytest.mark.parametrize("half_dtype", ["fp16", "bf16"])
def test_a_transformer_with_tied_weights_converges_as_in_fp32(opt_level, half_dtype):
    data = Windows(as_bytes(read_text(None)), batch_size=8, length=16)
    batches = [data.sample("cpu") for _ in range(40)]
    actual, expected = losses_beside_fp32(
        TinyLM(width=32, layers=1, context=16),
        lambda model, step: next_token_loss(model(batches[step][0]), batches[step][1]),
        steps=range(40),
        opt_level=opt_level,
        half_dtype=half_dtype,
    )
    assert actual == pytest.approx(expected, rel=0.01)
    assert actual[-1] < 0.7 * actual[0]


@levels
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [True, False])
def test_recurrent_layers_train(opt_level, kind, packed, combine_grad):
    sequences = [torch.randn(length, 3) for length in (5, 3, 2)]
    x = pack_sequence(sequences) if packed else sequences[0][:, None]

    def loss(model, step):
        output = model(x)[0]
        return ((output.data if packed else output).float() - 0.5).pow(2).mean()

    model = copy.deepcopy(kind(3, 4, num_layers=2))
    options = {"opt_level": opt_level, "combine_grad": combine_grad}
    actual, expected = losses_beside_fp32(model, loss, **options)
    assert actual == pytest.approx(expected, rel=0.02)
    if opt_level == "O1":
        assert model(x)[0].data.dtype == torch.float16


@levels
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_channels_last_trains(opt_level, name, combine_grad):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Conv2d(5, 2, 3))
    model, x = model.to(memory_format=torch.channels_last), torch.randn(4, 3, 8, 8)
    options = {"opt_level": opt_level, "combine_grad": combine_grad}
    actual, expected = losses_beside_fp32(
        model, lambda model, _: model(x).float().pow(2).mean(), name, **options
    )
    assert actual == pytest.approx(expected, rel=0.03)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


@levels
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_parameters_with_gaps_or_permuted_strides_train(opt_level, name, combine_grad):
    def strided():
        model = Dot([(10, 14), (3, 4, 5)])
        model.weights[0] = nn.Parameter(model.weights[0].data[::2, 1:8])
        model.weights[1] = nn.Parameter(model.weights[1].data.permute(2, 0, 1))
        return model

    twins = Twins(name, strided, opt_level=opt_level, combine_grad=combine_grad)
    twins.iterate(0, 1, 2)
    twins.check()


@levels
@pytest.mark.parametrize("name", ["FusedSGD", "FusedAdam"])
def test_parameters_of_mixed_dtypes_train(opt_level, name, combine_grad):
    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.float64
    model, plain = Dot([(70,)] * 4), Dot([(70,)] * 4)
    for ours, theirs, dtype in zip(model.weights, plain.weights, dtypes):
        ours.data = ours.data.to(dtype)
        theirs.data = ours.data.to(torch.float32, copy=True)
    optimizer, oracle = build(name, model.parameters()), build_oracle(name, plain.parameters())
    initialize(model, optimizer, opt_level=opt_level, combine_grad=combine_grad)
    for step in range(3):
        train(model, optimizer, [step], lambda m, s: m(s))
        oracle.zero_grad()
        plain(step).backward()
        oracle.step()
    for ours, theirs in zip(amp.master_params(optimizer), plain.weights):
        tolerance = max(2 * torch.finfo(ours.dtype).eps, 1e-6)
        torch.testing.assert_close(ours.float(), theirs, rtol=tolerance, atol=tolerance / 8 + 1e-6)


@levels
@pytest.mark.parametrize("sparse_optimizer", [torch.optim.SparseAdam, torch.optim.SGD])
def test_sparse_gradients_train_beside_dense_ones(opt_level, sparse_optimizer, combine_grad):
    def make():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(9, 4, sparse=True), Dot()])
        pair = [
            sparse_optimizer(model[0].parameters(), lr=0.1),
            build("AdamW", model[1].parameters()),
        ]
        return model, pair

    def loss(model, step, size=1.0):
        return model[0](torch.tensor([1, 1, 1, step])).float().sum() * size + model[1](step)

    (model, ours), (plain, theirs) = make(), make()
    initialize(model, ours, opt_level=opt_level, combine_grad=combine_grad)
    for step in range(3):
        for net in (model, plain):
            net.zero_grad()
        for micro in (step, step + 3):
            backward(loss(model, micro), ours)
            loss(plain, micro).backward()
        assert next(amp.master_params(ours[0])).grad.is_sparse
        norm = ours[0].clip_optimizer_grad_norm_fused(100.0)
        torch.testing.assert_close(norm, plain[0].weight.grad.to_dense().norm())
        for optimizer in ours + theirs:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())

    # Each duplicate is finite at this scale, and only their sum overflows.
    model.zero_grad()
    backward(loss(model, 2, torch.finfo(model[0].weight.dtype).max / 256), ours)
    ours[0].step()
    assert amp.last_step_skipped(ours[0])


STOCK = ["Adadelta", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@levels
@pytest.mark.parametrize("kind", STOCK)
def test_any_torch_optimizer_works(opt_level, kind):
    model, plain = Dot(), Dot()
    ours, theirs = (getattr(torch.optim, kind)(net.parameters()) for net in (model, plain))
    initialize(model, ours, opt_level=opt_level, combine_grad=True)
    train(model, ours, range(4), lambda m, s: m(s))
    for step in range(4):
        theirs.zero_grad()
        plain(step).backward()
        theirs.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def closure_of(model, optimizer, factors):
    def closure():
        optimizer.zero_grad()
        loss = mlp_loss(model, 0)
        backward(loss * next(factors, 1), optimizer)
        return loss

    return closure


@levels
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_closure_is_the_same_as_the_plain_loop(opt_level, name):
    results = []
    for use_closure in (False, True):
        model = mlp()
        optimizer = build(name, model.parameters())
        initialize(model, optimizer, opt_level=opt_level)
        closure, losses = closure_of(model, optimizer, iter([1, torch.inf])), []
        for _ in range(4):
            losses.append(optimizer.step(closure=closure) if use_closure else closure())
            if not use_closure:
                optimizer.step()
        results.append((losses, snapshot(model, optimizer), amp.get_loss_scale()))
    assert_identical(*results)


@levels
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_converges_through_overflows(opt_level, line_search, combine_grad):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.5, 8, line_search_fn=line_search)
    initialize(model, optimizer, opt_level=opt_level, combine_grad=combine_grad)
    closure = closure_of(model, optimizer, iter([torch.inf, 1, 1, torch.inf, torch.inf]))
    losses = [optimizer.step(closure).item() for _ in range(5)]
    assert losses[0] == losses[1]
    assert losses[-1] < losses[0] / 20
    assert amp.get_loss_scale() <= 16


@levels
def test_lbfgs_undoes_a_step_that_it_cannot_finish(opt_level):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.5, 4)
    initialize(model, optimizer, opt_level=opt_level, loss_scale=128)
    optimizer.step(closure_of(model, optimizer, iter([])))
    before = snapshot(model), copy.deepcopy(optimizer.state_dict()["state"])
    optimizer.step(closure_of(model, optimizer, iter([1, 1, torch.nan])))
    assert amp.last_step_skipped(optimizer)
    assert_identical((snapshot(model), optimizer.state_dict()["state"]), before)


# Recent versions of torch have no TorchScript.
CONVERTERS = list(filter(None, [getattr(torch.jit, "script", None), torch.fx.symbolic_trace]))

Pair = namedtuple("Pair", ["x", "index"])


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    index: torch.Tensor
    name: str = "sample"


class Output(OrderedDict):
    pass


CONTAINERS = {
    "namedtuple": (Pair, tuple),
    "dataclass": (Sample, lambda value: (value.x, value.index)),
    "subclass": (lambda x, i: Output(x=x, i=i), lambda value: value.values()),
    "defaultdict": (lambda x, i: defaultdict(list, x=x, i=i), lambda value: value.values()),
    "userdict": (lambda x, i: UserDict(x=x, i=i), lambda value: value.values()),
    "proxy": (lambda x, i: MappingProxyType({"x": x, "i": i}), lambda value: value.values()),
    "nested": (lambda x, i: [{"a": (x, "text")}, i], lambda value: (value[0]["a"][0], value[1])),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_keep_their_type_and_only_floats_are_cast(kind):
    pack, unpack = CONTAINERS[kind]
    given = pack(torch.ones(2), torch.arange(2))

    class Echo(nn.Module):
        def forward(self, first, *, second):
            for value in (first, second):
                assert type(value) is type(given)
                assert [x.dtype for x in unpack(value)] == [torch.float16, torch.int64]
            return first

    result = initialize(Echo(), opt_level="O2")(given, second=given)
    assert type(result) is type(given)
    for value in (result, given):
        assert [x.dtype for x in unpack(value)] == [torch.float32, torch.int64]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(3, 3, 1), nn.GroupNorm(1, 3), nn.Linear(4, 4))
        self.attention, self.rnn = nn.MultiheadAttention(4, 2), nn.LSTM(4, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.projection = nn.Parameter(torch.randn(4, 4) / 2)

    def forward(self, x):
        return self.features(x)

    def features(self, x):
        return self.stem(x) @ self.projection

    def project(self, batch):
        return F.linear(batch["x"], self.projection)


WAYS_IN = {
    "method": lambda model, x: model.features(x),
    "function": lambda model, x: model.project({"x": x}),
    "submodule": lambda model, x: model.stem(x),
    "slice": lambda model, x: model.stem[1:](x),
    "keywords": lambda model, x: model.attention(query=x, key=x, value=x)[0],
    "rnn": lambda model, x: model.rnn(x, hx=(x[:1], x[:1]))[0],
    "block": lambda model, x: model.block(x),
}


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy])
@pytest.mark.parametrize("way", WAYS_IN)
@torch.no_grad()
def test_every_method_and_submodule_takes_fp32(way, duplicate):
    model, x = Towers().eval(), torch.randn(2, 3, 4)
    expected, before = WAYS_IN[way](model, x), [set(vars(m)) for m in model.modules()]
    initialize(model, opt_level="O2")
    actual = WAYS_IN[way](duplicate(model), x)
    torch.testing.assert_close(actual.float(), expected, atol=0.01, rtol=0)
    amp.reset()
    assert [set(vars(m)) for m in model.modules()] == before


class Caller(nn.Module):
    """It holds no fp32 tensor, but makes one for a layer."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x, torch.full((1, 4), 0.5))


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        (lambda: nn.LSTM(4, 4), lambda layer, x, made: layer(x, (made, made))[0]),
        (lambda: nn.GRUCell(4, 4), lambda layer, x, made: layer(x, made)),
        (lambda: nn.Linear(4, 4), lambda layer, x, made: layer(input=made)),
        (lambda: nn.MultiheadAttention(4, 2), lambda layer, x, made: layer(x, made, made)[0]),
    ],
)
def test_a_layer_takes_fp32_in_any_argument_inside_the_model(layer, call):
    model, x = Caller(layer(), call), torch.randn(1, 4)
    expected = model(x)
    torch.testing.assert_close(initialize(model, opt_level="O2")(x), expected, atol=0.01, rtol=0)


def test_a_tensor_that_is_a_plain_attribute_counts_as_a_buffer():
    model, x = (
        Caller(nn.Linear(4, 4), lambda layer, x, _: layer(x) @ layer.table),
        torch.randn(1, 4),
    )
    model.layer.table = torch.randn(4, 4)
    expected = model(x)
    torch.testing.assert_close(initialize(model, opt_level="O2")(x), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_torchs_mode_of_swapping_parameters_leaves_a_model_trainable(level):
    model, x = nn.Linear(4, 1, bias=False), torch.ones(4)
    optimizer = optimizers.FusedSGD(model.parameters(), lr=0.25)
    initialize(model, optimizer, opt_level=level)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.cpu().load_state_dict({"weight": torch.ones(1, 4)})
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    backward(model(x).sum(), optimizer)
    optimizer.step()
    assert model.weight.tolist() == [[0.75] * 4]


class GraphConvolution(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("edges", torch.rand(3, 3).tril().to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.edges, super().forward(x))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_sparse_product_trains(level):
    model, x = GraphConvolution(), torch.randn(3, 4)
    (expected,) = torch.autograd.grad(model(x).square().sum(), model.weight)
    optimizer = torch.optim.SGD(model.parameters())
    initialize(model, optimizer, opt_level=level)
    backward(model(x).square().sum(), optimizer)
    torch.testing.assert_close(model.weight.grad, expected, atol=0.02, rtol=0.01)


BARE_FORWARDS = {
    "convolution": lambda model, x: model.stem[0].forward(x),
    "norm": lambda model, x: model.stem[1].forward(x),
    "linear": lambda model, x: model.stem[2].forward(input=x),
    "container": lambda model, x: model.stem.forward(x),
    "attention": lambda model, x: model.attention.forward(x, x, x)[0],
    "rnn": lambda model, x: model.rnn.forward(x)[0],
    "block": lambda model, x: model.block.forward(x),
}


@pytest.mark.skipif(torch.__version__ < "2.10", reason="a wrapped forward would spoil an export")
@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy])
@pytest.mark.parametrize("way", BARE_FORWARDS)
@torch.no_grad()
def test_a_submodules_bare_forward_takes_fp32(way, duplicate):
    model, x = Towers().eval(), torch.randn(2, 3, 4)
    expected = BARE_FORWARDS[way](model, x)
    actual = BARE_FORWARDS[way](duplicate(initialize(model, opt_level="O2")), x)
    torch.testing.assert_close(actual.float(), expected, atol=0.01, rtol=0)


def test_a_layers_forward_may_be_kept_by_a_library_that_replaces_it():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    expected = model(x)
    layer = initialize(model, opt_level="O2")[0]
    layer.kept = layer.forward
    layer.forward = MethodType(lambda self, x: -self.kept(x), layer)
    for net in (layer, copy.deepcopy(layer)):
        torch.testing.assert_close(net(x).float(), -expected, atol=0.01, rtol=0)
    amp.reset()
    assert_identical(model(x), -expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_part_of_a_cast_model_can_be_scripted():
    model, x = initialize(Towers(), opt_level="O2"), torch.randn(2, 3, 4).half()
    modules = list(model.modules())
    assert_identical(torch.jit.script(model.stem)(x), model.stem(x))
    assert list(model.modules()) == modules


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_model_trains_inside_its_own_method(name):
    class Estimator(nn.Sequential):
        def fit(self, optimizer):
            return train(self, optimizer, range(4), max_norm=0.5)

    losses = []
    for fit in (lambda model: model.fit, lambda model: partial(Estimator.fit, model)):
        model = Estimator(*mlp())
        model.register_buffer("table", torch.ones(1))
        optimizer = build(name, model.parameters())
        initialize(model, optimizer, opt_level="O2")
        losses.append(fit(model)(optimizer))
    assert losses[0] == losses[1]


@levels
def test_a_replica_runs_on_its_own_weights(opt_level):
    model, x = initialize(Towers(), opt_level=opt_level), torch.randn(2, 3, 4)
    for module, run in [(model, model.features), (model.stem[2], model.stem[2])]:
        replica = module._replicate_for_data_parallel()
        for name, param in module._parameters.items():
            setattr(replica, name, torch.zeros_like(param))
        assert run(x).any()
        assert not replica(x).any()


@levels
def test_the_frames_after_a_graph_break_are_all_compiled(opt_level):
    def layer(index):
        scope = {"__name__": __name__}
        exec(f"def forward(self, x): return x @ self.weight + {index}", scope)
        return type("Layer", (nn.Linear,), {"forward": scope["forward"]})(2, 2)

    class Broken(nn.ModuleList):
        def forward(self, x):
            for child in self:
                torch._dynamo.graph_break()
                x = child(x)
            return x

    graphs, x = [], torch.randn(3, 2)
    model = initialize(Broken(map(layer, range(10))), opt_level=opt_level)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        assert_identical(compiled(x), model(x))
    assert sum("@" in graph.code or "matmul" in graph.code for graph in graphs) == 10
    torch._dynamo.reset()


def test_a_norm_that_upcasts_is_named_with_a_remedy_that_works():
    class Upcasting(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    model = nn.Sequential(OrderedDict(a=nn.Linear(6, 6), norm=Upcasting(6), b=nn.Linear(6, 3)))
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level="O2")
    with pytest.raises(RuntimeError, match=r"(?s)'norm' \(Upcasting\).*'norm'\)\.float\(\)"):
        model(batch(0)[0])
    model.get_submodule("norm").float()
    losses = train(model, optimizer, [0] * 20)
    assert losses[-1] < losses[0] / 2


@levels
@pytest.mark.parametrize("convert", CONVERTERS)
def test_scripted_and_traced_models_train(opt_level, convert):
    model = convert(nn.Sequential(nn.Linear(6, 13), nn.Tanh(), nn.Linear(13, 3)))
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level=opt_level)
    losses = train(model, optimizer, [0] * 30)
    assert losses[-1] < losses[0] / 2
    assert_identical(list(model.state_dict().values()), list(amp.master_params(optimizer)))


@pytest.mark.parametrize("options", [{}, {"strict": True}], ids=["default", "strict"])
def test_a_cast_model_exports(options):
    model, x = mlp().eval(), batch(0)[0]
    model, optimizer = initialize(model, torch.optim.SGD(model.parameters(), 0.1), opt_level="O2")
    for step in range(3):
        assert_identical(torch.export.export(model, (x,), **options).module()(x), model(x))
        train(model, optimizer, [step])


@levels
def test_a_model_compiles_whole(opt_level):
    model, x = mlp(), batch(0)[0]
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level=opt_level)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x), atol=2e-3, rtol=0)
    losses = train(compiled, optimizer, [0] * 10, lambda m, _: F.softplus(m(x)).mean())
    assert losses[-1] < losses[0]
    torch._dynamo.reset()
