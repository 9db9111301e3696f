"""`fuse_layers(model, loss=True)`, on language models written in plain torch."""

import copy
import inspect
import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from apex_adapt import amp, layers, optimizers
from apex_adapt.layers._fuse._loss import skipping_logits
from examples import tiny_llama
from examples.tiny_llama import TinyLlama

VOCABULARY = 23


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embedding, self.lm_head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.loss = loss

    def forward(self, tokens, targets=None):
        logits = self.lm_head(self.embedding(tokens))
        return {"logits": logits, "loss": None if targets is None else self.loss(logits, targets)}


def plain(z, y, **options):
    return F.cross_entropy(z.view(-1, z.size(-1)), y.reshape(-1), **options)


def after_an_accuracy(z, y):
    with torch.no_grad():
        accuracy = (z.float().argmax(-1) == y).float().mean()
    return plain(z, y) + accuracy


def with_a_banned_token(z, y):
    rows = z.view(-1, VOCABULARY)
    z[..., 0] = -30.0
    return F.cross_entropy(rows, y.flatten())


def halved_in_place(z, y):
    rows = z.view(-1, VOCABULARY)
    rows /= 2
    return plain(z, y)


FUSED = {
    "plain": plain,
    "options": lambda z, y: plain(z, y, ignore_index=3, label_smoothing=0.2, reduction="sum"),
    "weighted rows": lambda z, y: plain(z, y, reduction="none") @ torch.arange(10.0),
    "module": lambda z, y: nn.CrossEntropyLoss()(z.flatten(0, 1), y.flatten().to(z.device)),
    "shifted": lambda z, y: plain(z[..., :-1, :].contiguous(), y[..., 1:]),
    "masked": lambda z, y: F.cross_entropy(z[:, 1:][y[:, 1:] > 5], y[:, 1:][y[:, 1:] > 5]),
    "gathered": lambda z, y: plain(z[torch.tensor([1, 1, 0])], y[[1, 1, 0]]),
    "last": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]),
    "reshaped": lambda z, y: F.cross_entropy(z.to(torch.float32).reshape(10, -1), y.flatten()),
    "by keyword": lambda z, y: F.cross_entropy(z.reshape(shape=(-1, VOCABULARY)), y.flatten()),
    "biased": lambda z, y: plain((z * 2 + torch.arange(VOCABULARY)[None] / 7).tanh(), y),
    "scaled": lambda z, y: plain(0.5 * z / 3, y),
    "capped": lambda z, y: plain(torch.tanh(z * 3 / 0.7) * 0.7 * 2, y),
}
NEED_LOGITS = {
    "class weights": lambda z, y: plain(z, y, weight=torch.arange(1.0, VOCABULARY + 1)),
    "soft targets": lambda z, y: F.cross_entropy(z[0], F.one_hot(y[0], VOCABULARY).float()),
    "fewer classes": lambda z, y: plain(z[..., :20].contiguous(), y % 20),
    "fewer, then dots": lambda z, y: F.cross_entropy(z[0][:, :20, ...], y[0] % 20),
    "rows of other widths": lambda z, y: F.cross_entropy(z.view(5, -1), y[0]),
    "biased by row": lambda z, y: plain(z + torch.arange(5.0 * VOCABULARY).view(5, -1).sin(), y),
    "biased after a cap": lambda z, y: plain(z.tanh() + torch.arange(VOCABULARY) / 7, y),
    "floored": lambda z, y: plain(torch.div(z, 0.5, rounding_mode="floor"), y),
    "in float64": lambda z, y: plain(z.to(torch.float64), y),
    "masked classes": lambda z, y: plain(z[torch.ones(z.shape, dtype=torch.bool)].view(z.shape), y),
    "masked in a tuple": lambda z, y: F.cross_entropy(z[0, y[0] > 5], y[0, y[0] > 5]),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "z-loss": lambda z, y: plain(z, y) + z.logsumexp(-1).square().mean(),
    "shifted values": lambda z, y: plain(torch.arange(VOCABULARY) + z - 1, y),
    "negated": lambda z, y: plain((z * -2).tanh(), y),
    "capped twice": lambda z, y: plain(z.tanh().tanh(), y),
    "accuracy": after_an_accuracy,
    "banned token": with_a_banned_token,
    "in place": halved_in_place,
    "unused": lambda z, y: z.shape[0] * torch.ones((), requires_grad=True),
}


@pytest.fixture
def tokens():
    return torch.randint(VOCABULARY, (2, 5))


def fused_copy(model):
    model = copy.deepcopy(model)
    assert not layers.fuse_layers(model, loss=True).skipped
    return model


def llama():
    return TinyLlama(VOCABULARY, width=16, hidden=24, layers=2, heads=2)


def with_gradients(model, loss):
    return loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("loss", FUSED.values(), ids=FUSED)
def test_a_cross_entropy_is_fused_however_it_is_written(loss, tokens, profile_keys):
    profile_keys(strict=True)
    model = Model(loss)
    fused = fused_copy(model)
    expected, actual = model(tokens, tokens), fused(tokens, tokens)
    assert actual["logits"] is None
    assert_close(with_gradients(fused, actual["loss"]), with_gradients(model, expected["loss"]))


@pytest.mark.parametrize("loss", NEED_LOGITS.values(), ids=NEED_LOGITS)
def test_any_other_use_of_the_logits_gets_them_and_a_warning(loss, tokens):
    model = Model(loss)
    fused, expected = fused_copy(model), model(tokens, tokens)
    with pytest.warns(UserWarning, match="all the logits are made: the model"):
        actual = fused(tokens, tokens)
    assert_close(actual, expected, allow_subclasses=False)
    assert_close(with_gradients(fused, actual["loss"]), with_gradients(model, expected["loss"]))


@pytest.mark.parametrize("name", ["z-loss", "class weights"])
def test_logits_that_are_returned_get_the_gradient_of_the_loss(name, tokens):
    def gradient(model):
        output = model(tokens, tokens)
        return torch.autograd.grad(output["loss"], output["logits"])

    model = Model(NEED_LOGITS[name])
    with pytest.warns(UserWarning, match="all the logits are made"):
        assert_close(gradient(fused_copy(model)), gradient(model))


def test_logits_are_skipped_only_in_training_with_labels_or_on_request(tokens):
    model = Model(plain)
    fused, expected = fused_copy(model), model(tokens, tokens)
    assert_close(fused(tokens)["logits"], expected["logits"])
    assert_close(fused(tokens, targets=tokens, skip_logits=False), expected)
    assert_close(fused.eval()(tokens, tokens), expected)
    assert_close(fused(tokens, tokens, skip_logits=True), {**expected, "logits": None})
    with pytest.raises(ValueError, match="skip_logits=True needs targets"):
        fused(tokens, skip_logits=True)


def test_a_wrong_label_is_named_and_leaves_the_model_working(tokens):
    fused = fused_copy(Model(plain))
    with pytest.raises(IndexError, match="label"):
        fused(tokens, tokens + VOCABULARY)
    assert isinstance(fused(tokens)["logits"], torch.Tensor)


def test_hooks_on_the_head_run_once_and_see_what_they_saw(tokens):
    fused, seen = fused_copy(Model(plain)), []
    fused.lm_head.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[-1]))
    fused.lm_head.register_forward_hook(lambda _, args, logits: seen.append(logits.shape[-1]))
    assert fused(tokens, tokens)["logits"] is None
    assert seen == [8, VOCABULARY]


def test_a_trainer_can_set_whether_the_logits_are_skipped(tokens):
    fused = nn.Sequential(fused_copy(Model(plain)))
    for training in (True, False):
        with skipping_logits(fused.train(training), not training):
            assert (fused[0](tokens, tokens)["logits"] is None) != training
            assert fused[0](tokens)["logits"].shape == (2, 5, VOCABULARY)
        assert (fused[0](tokens, tokens)["logits"] is None) == training


def test_a_new_head_is_used_and_can_be_fused_in_turn(tokens):
    fused = fused_copy(Model(plain))
    fused.lm_head = nn.Linear(8, 30)
    with pytest.warns(UserWarning, match="lm_head was replaced"):
        expected = fused(tokens, tokens)["loss"]
    assert layers.fuse_layers(fused, loss=True).fused == {"lm_head": "Linear (head)"}
    assert_close(fused(tokens, tokens), {"logits": None, "loss": expected})


def test_a_loss_that_cannot_be_fused_is_reported():
    assert "no loss to fuse" in str(layers.fuse_layers(nn.Linear(2, 2), loss=True))
    model = Model(plain)
    model.lm_head = nn.Sequential(model.lm_head)
    assert "may do more than an nn.Linear" in layers.fuse_layers(model, loss=True).skipped[""]


def test_the_head_runs_in_the_precision_in_which_it_was_called(tokens):
    def without_autocast(z, y):
        with torch.autocast("cpu", enabled=False):
            return plain(z, y) + 0 * z.sum()

    model = Model(without_autocast)
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(UserWarning, match="them in sum"):
        assert_close(fused_copy(model)(tokens, tokens)["logits"], model(tokens, tokens)["logits"])


def test_a_whole_model_is_fused_and_unfused_without_a_trace(tokens, profile_keys):
    def described():
        return [(name, type(each), set(vars(each))) for name, each in model.named_modules()]

    profile_keys(strict=True)
    model = llama()
    before, keys, signature = (
        described(),
        list(model.state_dict()),
        inspect.signature(model.forward),
    )
    expected = with_gradients(model, model(tokens, tokens).loss)

    assert str(layers.fuse_layers(model, loss=True)) == (
        "fused 1 Linear (head), 1 TinyLlama (loss), 5 RMSNorm, 2 Attention (rotary), 2 MLP"
    )
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    assert str(layers.fuse_layers(model, loss=True)) == "fused nothing"
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with torch.profiler.profile() as profiler:
            assert_close(with_gradients(twin, twin(tokens, tokens).loss), expected)
        calls = Counter(event.name for event in profiler.events())
        kernels = ("FusedNorm", "FusedGated", "FusedRotaryQk", "FusedHeadLoss")
        assert [calls[name] for name in kernels] == [5, 2, 2, 1]

    wrapped = model.forward
    layers.unfuse_layers(model)
    assert described() == before
    assert_close(wrapped(tokens, tokens), model(tokens, tokens))


def test_fusing_one_models_rotary_changes_no_other_and_follows_the_files_globals(monkeypatch):
    own, x, table = tiny_llama.apply_rotary_pos_emb, torch.randn(1, 3, 4), torch.randn(1, 3, 4)
    attention = tiny_llama.Attention(4, 1)
    fused = fused_copy(nn.Sequential(Model(plain), attention))[1]
    assert tiny_llama.apply_rotary_pos_emb is own
    monkeypatch.setattr(tiny_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, -k))
    assert_close(fused(x, table, table), attention(x, table, table))


def test_another_rotation_under_the_same_name_is_left(monkeypatch):
    class Attention(nn.Module):
        def forward(self, *args):
            return apply_rotary_pos_emb(*args)  # noqa: F821

    def reversed_rotation(q, k, cos, sin):
        return tiny_llama.apply_rotary_pos_emb(q, k, cos, -sin)

    monkeypatch.setitem(globals(), "apply_rotary_pos_emb", reversed_rotation)
    assert "does not rotate the two halves" in layers.fuse_layers(Attention()).skipped[""]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="the compiler cannot trace the logits")
def test_a_fused_model_compiles_to_one_graph(tokens):
    model = fused_copy(llama())
    expected = with_gradients(model, model(tokens, tokens).loss)
    output = torch.compile(model, backend="aot_eager", fullgraph=True)(tokens, tokens)
    assert output.logits is None
    assert_close(with_gradients(model, output.loss), expected)


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize(
    ("level", "dtype"), [("O1", torch.float16), ("O2", torch.float16), ("O2", torch.bfloat16)]
)
def test_a_fused_model_trains_under_amp_as_the_unfused_does(level, dtype, fuse_first, tokens):
    def losses(fuse):
        torch.manual_seed(0)
        model = llama()
        optimizer = optimizers.FusedAdam(model.parameters(), lr=1e-2)
        if fuse and fuse_first:
            layers.fuse_layers(model, loss=True)
        amp.initialize(
            model, optimizer, opt_level=level, half_dtype=dtype, loss_scale=1024.0, verbosity=0
        )
        if fuse:
            assert not layers.fuse_layers(model, loss=True).skipped
        for _ in range(6):
            optimizer.zero_grad()
            output = model(tokens, tokens)
            assert (output.logits is None) == fuse
            with amp.scale_loss(output.loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            yield output.loss.item()
        amp.reset()

    expected = list(losses(False))
    assert list(losses(True)) == pytest.approx(expected, rel=0.02)
    assert expected[-1] < 0.8 * expected[0]
