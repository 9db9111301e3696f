"""A module is fused only where its code is the formula and no more, and only while it stays so."""

import copy
import pickle
import random
from contextvars import ContextVar, copy_context
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from apex_adapt import amp, layers
from examples import tiny_llama

LOG, CALLS, EPS = [], 0, 1e-6
SCALE = ContextVar("scale", default=1.0)
SETTINGS = SimpleNamespace(capped=False)


@pytest.fixture(autouse=True)
def kernels_at_any_size(profile_keys):
    profile_keys(ops={"gated": "cpu", "norm": "cpu"})


class MLP(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.body, self.log, self.config = body, [], SimpleNamespace(scale=1.0)
        self.limit = None

    def hidden(self, x):
        return F.silu(self.gate(x)) * self.up(x)

    def forward(self, x):
        return self.body(self, x)


def plain(m, x):
    return m.down(m.hidden(x))


def keeps_a_penalty(m, x):
    m.penalty = hidden = m.hidden(x)
    return m.down(hidden)


def keeps_it_past_setattr(m, x):
    m.__dict__["penalty"] = hidden = m.hidden(x)
    return m.down(hidden)


def keeps_it_on_the_class(m, x):
    m.__class__.penalty = hidden = m.hidden(x)
    return m.down(hidden)


def keeps_it_in_a_default(m, x, kept=[]):  # noqa: B006
    kept.append(1)
    return plain(m, x)


def counts_in_a_global(m, x):
    global CALLS
    CALLS += 1
    return plain(m, x)


def counts_in_a_closure():
    calls = 0

    def body(m, x):
        nonlocal calls
        calls += 1
        return plain(m, x)

    return body


def freezes_the_gate(m, x):
    with torch.no_grad():
        gate = m.gate(x)
    return m.down(F.silu(gate) * m.up(x))


def leaves_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return plain(m, x)


def imports_a_collective(m, x):
    from torch import distributed

    return distributed.all_reduce(y := plain(m, x)) or y


def hides_an_error(m, x):
    y = plain(m, x)
    try:  # noqa: SIM105
        y.register_hook(torch.neg)
    except:  # noqa: E722
        pass
    return y


def clamps_in_float16(m, x):
    hidden = m.hidden(x)
    return m.down(hidden.clamp(-4, 4) if hidden.dtype is torch.float16 else hidden)


DO_MORE = [
    (keeps_a_penalty, "assigns self.penalty"),
    (keeps_it_past_setattr, "contents of self.__dict__"),
    (keeps_it_on_the_class, "assigns MLP.penalty"),
    (keeps_it_in_a_default, "changes a list"),
    (counts_in_a_global, "assigns a global"),
    (counts_in_a_closure(), "or a nonlocal"),
    (freezes_the_gate, "calls torch.no_grad"),
    (leaves_autocast, "calls torch.autocast"),
    (imports_a_collective, "calls torch.distributed.all_reduce"),
    (hides_an_error, "`register_hook`"),
    (clamps_in_float16, "`clamp`"),
    (lambda m, x: m.log.append(x) or plain(m, x), "changes a list"),
    (lambda m, x: LOG.append(1) or plain(m, x), "changes a list"),
    (lambda m, x: print(x) or plain(m, x), "calls print"),
    (lambda m, x: torch.distributed.all_reduce(y := plain(m, x)) or y, "all_reduce"),
    (lambda m, x: x if random.random() < 1e-9 else plain(m, x), "calls random.random"),
    (lambda m, x: x if m.training and torch.rand(()) < 1e-9 else plain(m, x), "calls torch.rand"),
    (lambda m, x: y[0] if isinstance(y := plain(m, x), tuple) else y, "the type of"),
    (lambda m, x: x if x.dim() == 7 else plain(m, x), "`dim`"),
    (lambda m, x: m.down(m.hidden(x)[:, :1000]), "indexes"),
    (lambda m, x: m.down(m.hidden(x).split(1000, 1)[0]), "size of its input"),
    (lambda m, x: m.down(m.hidden(x).half().float()), "rounds to torch.float16"),
    (lambda m, x: m.down(m.hidden(x).to("cpu")), "moves a tensor"),
    (lambda m, x: m.down(1e6 * (m.hidden(x) / 1e6).tanh()), "no SwiGLU"),
]


@pytest.mark.parametrize(("body", "reason"), DO_MORE, ids=[reason for _, reason in DO_MORE])
def test_an_mlp_that_does_more_is_left_and_its_trial_has_no_effect(body, reason, capsys):
    mlp = MLP(body)
    attributes = set(vars(mlp))
    report = layers.fuse_layers(mlp)
    assert not report.fused
    assert reason in report.skipped[""]
    assert (set(vars(mlp)), mlp.log, LOG, CALLS) == (attributes, [], [], 0)
    assert not capsys.readouterr().out


def is_fused(y, kernel):
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent and parent not in nodes]
    return any(kernel in node.name() for node in nodes)


def with_settings(m, x):
    hidden = m.hidden(x) * m.config.scale
    limit = 0.01 if SETTINGS.capped else getattr(m, "bound", m.limit)
    return m.down(hidden if limit is None else hidden.clamp(max=limit))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (lambda m: m, "limit", 0.01),
        (lambda m: m, "bound", 0.01),
        (lambda m: m, "hidden", lambda x: x.repeat(1, 2)),
        (lambda m: m, "body", lambda m, x: 2 * x),
        (lambda m: m.config, "scale", 2.0),
        (lambda m: SETTINGS, "capped", True),
        (lambda m: MLP, "hidden", lambda self, x: self.up(x)),
        (lambda m: F, "silu", torch.tanh),
    ],
)
def test_a_change_to_whatever_the_code_reads_is_followed(
    owner, name, value, monkeypatch, profile_keys
):
    profile_keys(strict=False)
    mlp, x = MLP(with_settings), torch.randn(3, 8)
    layers.fuse_layers(mlp)
    before = mlp(x)
    with monkeypatch.context() as patch:
        patch.setattr(owner(mlp), name, value, raising=False)
        assert_close(mlp(x), MLP.forward(mlp, x))
        assert not torch.allclose(mlp(x), before)
    assert torch.equal(mlp(x), before)
    assert is_fused(mlp(x), "FusedGated")


def test_a_submodule_that_is_taken_away_is_no_longer_called():
    mlp, x = MLP(lambda m, x: m.last(plain(m, x)) if m.last else plain(m, x)), torch.randn(3, 8)
    mlp.last = nn.Tanh()
    assert layers.fuse_layers(mlp).fused
    before, mlp.last = mlp(x), None
    assert_close(mlp(x).tanh(), before)


def test_a_context_variable_is_followed(profile_keys):
    """The `kernels` package reads one in transformers' rotary."""

    def doubled():
        SCALE.set(2.0)
        return mlp(x)

    profile_keys(strict=False)
    mlp, x = MLP(lambda m, x: m.down(m.hidden(x) * SCALE.get())), torch.randn(3, 8)
    expected = [mlp(x), copy_context().run(doubled)]
    assert layers.fuse_layers(mlp).fused
    assert_close([mlp(x), copy_context().run(doubled)], expected)


class RMSNorm(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.weight, self.offset = nn.Parameter(torch.randn(8)), 0.0
        self.body = body

    def formula(self, x, eps=None):
        scale = (x.square().mean(-1, keepdim=True) + (eps or EPS)).rsqrt()
        return x * scale * (self.weight + self.offset)

    def forward(self, x):
        return self.body(self, x) if self.body else self.formula(x)


def test_a_norm_stays_fused_with_new_settings(monkeypatch, profile_keys):
    profile_keys(strict=True)
    norm, x = RMSNorm(), torch.randn(3, 8)
    layers.fuse_layers(norm)
    for change in (
        lambda: None,
        lambda: setattr(norm, "offset", 0.5),
        lambda: monkeypatch.setitem(globals(), "EPS", 2.0),
        lambda: setattr(norm, "weight", nn.Parameter(torch.randn(8).double())),
    ):
        change()
        assert_close(norm(x), RMSNorm.forward(norm, x), rtol=1e-5, atol=1e-5)
        assert is_fused(norm(x), "FusedNorm")
        profile_keys(strict=False)  # for float64


def by_layout(m, x):
    return m.formula(x) if x.shape[-1] == 8 else m.formula(x.movedim(1, -1)).movedim(-1, 1)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (
            lambda m, x: m.formula(x, 1e-6 if x.dtype is torch.float32 else 1),
            torch.ones(2, 8).half(),
        ),
        (lambda m, x: m.formula(x) * (2 if x.dim() == 5 else 1), torch.ones(2, 1, 1, 1, 8)),
        (by_layout, torch.arange(80.0).view(2, 8, 5)),
        (lambda m, x: m.formula(x, 1.0 if m.training else 1e-6), torch.ones(2, 8)),
    ],
    ids=["dtype", "rank", "width", "training"],
)
def test_each_kind_of_input_gets_what_the_norms_own_code_gives_it(body, x, profile_keys):
    profile_keys(strict=False)
    norm = RMSNorm(body)
    assert layers.fuse_layers(norm).fused
    norm(torch.randn(2, 8))
    for mode in (True, False):
        assert_close(norm.train(mode)(x), RMSNorm.forward(norm, x), rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: m.formula(x) * min(1, 1000 / x.shape[0]), "depends on the size"),
        (lambda m, x: x if x.size(0) == 77 else m.formula(x), "depends on the size"),
        (lambda m, x: m.formula(x.mul_(2)), "writes to its input"),
        (lambda m, x: m.formula(x.bfloat16().float()), "rounds to torch.bfloat16"),
        (lambda m, x: m.formula(x.data), "`data`"),
        (lambda m, x: x if x.sum() == 0 else m.formula(x), "compares"),
    ],
)
def test_a_norm_that_does_more_is_left(body, reason):
    assert reason in layers.fuse_layers(RMSNorm(body)).skipped[""]


def test_a_parametrization_that_comes_later_runs_once_a_call(profile_keys):
    class Doubled(nn.Module):
        def forward(self, weight):
            calls.append(1)
            return 2 * weight

    profile_keys(strict=False)
    norm, x, calls = RMSNorm(), torch.randn(3, 8), []
    layers.fuse_layers(norm)
    before = norm(x)
    nn.utils.parametrize.register_parametrization(norm, "weight", Doubled())
    calls.clear()
    assert_close(norm(x), 2 * before)
    assert len(calls) == 1


def test_copies_follow_their_own_settings():
    norm, x = RMSNorm(), torch.randn(3, 8)
    layers.fuse_layers(norm)
    before = norm(x)
    for twin in (copy.copy(norm), copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        twin.offset = 1.0
        assert_close(twin(x), RMSNorm.forward(twin, x))
        assert torch.equal(norm(x), before)


def test_the_first_call_shows_no_trial_to_the_callers_modes():
    def ops():
        with torch.inference_mode(), Counter(display=False) as counter:
            norm(x)
        return counter.seen

    class Counter(FlopCounterMode):
        seen = 0

        def _count_flops(self, op, out, *args):
            self.seen += 1
            return out

    norm, x = RMSNorm(), torch.randn(3, 8)
    layers.fuse_layers(norm)
    assert ops() == ops() > 0


def test_a_model_answers_to_its_own_name():
    """transformers' Trainer shifts the labels for its smoothing only if it knows the name."""
    model = tiny_llama.TinyLlama(11, 8, 12, layers=1, heads=2)
    names = [module._get_name() for module in model.modules()]
    layers.fuse_layers(model, loss=True)
    assert [module._get_name() for module in model.modules()] == names


def apply_rotary_pos_emb(q, k, cos, sin):
    if SETTINGS.capped:
        q = q.clamp(max=0.1)
    return tiny_llama.apply_rotary_pos_emb(q, k, cos, sin)


class Attention(nn.Module):
    def forward(self, q, k, cos, sin):
        global ROTATIONS
        ROTATIONS += 1
        return apply_rotary_pos_emb(q, k, cos, sin)


def test_rotary_follows_the_files_globals_and_writes_to_them(monkeypatch, profile_keys):
    profile_keys(strict=False)
    monkeypatch.setitem(globals(), "ROTATIONS", 0)
    attention, q = Attention(), torch.randn(2, 3, 5, 8, requires_grad=True)
    inputs = (q, q[:, :1], *torch.randn(2, 1, 5, 8))
    assert layers.fuse_layers(attention).fused
    for capped in (False, True):
        monkeypatch.setattr(SETTINGS, "capped", capped)
        results = attention(*inputs)
        assert_close(results, apply_rotary_pos_emb(*inputs))
        assert is_fused(results[0], "FusedRotary") is not capped
    assert globals()["ROTATIONS"] == 2


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 3, 5, 8), (1, 3, 5, 8), (2, 5, 8)],
        [(2, 3, 5, 8), (2, 3, 5, 8), (2, 1, 8)],
        [(2, 3, 5, 8), (1, 3, 5, 8), (1, 5, 8)],
        [(2, 5, 5, 8), (2, 5, 5, 8), (5, 8)],
    ],
    ids=["batch of tables", "one position", "one batch of keys", "tables by head"],
)
def test_rotary_broadcasts_as_the_models_own_does(shapes, monkeypatch, profile_keys):
    profile_keys(strict=False)
    monkeypatch.setitem(globals(), "ROTATIONS", 0)
    attention, inputs = Attention(), [torch.randn(shape) for shape in (*shapes, shapes[-1])]
    layers.fuse_layers(attention)
    assert_close(attention(*inputs), apply_rotary_pos_emb(*inputs))


@pytest.mark.parametrize("make", [lambda: MLP(plain), RMSNorm, lambda: nn.LayerNorm(8)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_module_of_an_o2_model_stays_fused_and_answers_in_its_own_dtype(
    make, dtype, profile_keys
):
    profile_keys(strict=True)
    model, x = nn.Sequential(make()), torch.randn(3, 8, dtype=dtype)
    amp.initialize(model, opt_level="O2", half_dtype=torch.bfloat16, verbosity=0)
    expected = model[0](x)
    assert layers.fuse_layers(model).fused
    assert_close(model[0](x), expected, rtol=0.02, atol=0.02)
