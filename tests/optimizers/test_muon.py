import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from apex_adapt.optimizers import FusedMuon, FusedSGD, _newton_schulz, muon_groups
from examples.tiny_lm import TinyLM, next_token_loss
from tests.optimizers.exact_muon import OPTIONS, ExactMuon
from tests.optimizers.pairs import Kind, Pair
from tests.training import Dot, assert_identical, backward, initialize, snapshot

needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")

MATRICES = [(5, 7), (12, 4), (5, 7), (0, 3), (6, 6), (5, 7), (1, 9), (12, 4)]
POLAR_EXPRESS = [(8.2051, -22.9019, 16.4607), (4.0664, -2.8612, 0.5184), (3.9096, -2.8234, 0.525)]
in_fp32 = partial(FusedMuon, ns_dtype=torch.float32)


def pair_of(shapes, ours=in_fp32, theirs=ExactMuon, **options):
    options = {**OPTIONS, **options}
    kind = Kind(partial(ours, **options), partial(theirs, **options))
    return Pair(kind, [torch.randn(shape) for shape in shapes])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": True, "adjust_lr_fn": None},
        {"adjust_lr_fn": "original", "eps": 50.0},
        {"adjust_lr_fn": "spectral_unclamped", "ns_coefficients": POLAR_EXPRESS, "ns_steps": 3},
    ],
    ids=str,
)
def test_it_matches_float64(options, each_backend):
    pair = pair_of([*MATRICES, (4, 3, 2, 2), (128, 260), (256, 128)], **options)
    pair.step(2)
    pair.step(idle=[0, 4])
    pair.step()
    pair.check(1e-4)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_tensor_is_a_stack_of_experts_or_one_convolution_as_its_group_says(stacked):
    def build(kind, groups, **options):
        return kind([{**group, "stacked": stacked} for group in groups], **options)

    shapes = [(3, 4, 6), (3, 4, 6), (2, 3, 5, 4)]
    pair = pair_of(shapes, partial(build, in_fp32), partial(build, ExactMuon))
    for param in pair.params[2:]:
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    pair.step(3)
    pair.check(2e-5)


@needs_torchs
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["defaults", "others"])
def test_in_bfloat16_it_is_as_close_to_float64_as_torchs(options):
    shapes = [(64, 48), (128, 384), (384, 128)]
    grads = [[torch.randn(shape) for shape in shapes] for _ in range(3)]
    theirs = torch.optim.Muon([nn.Parameter(torch.zeros(2, 2))], **options).defaults

    def trained(kind, **more):
        params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
        optimizer = kind(params, **more)
        for step in grads:
            for param, grad in zip(params, step):
                param.grad = grad.clone()
            optimizer.step()
        return params

    ours = trained(FusedMuon, **options, ns_dtype=torch.bfloat16)
    results = ours, trained(torch.optim.Muon, **options), trained(ExactMuon, **theirs)
    for actual, torchs, exact in zip(*results):
        assert (actual - exact).norm() < 1.3 * (torchs - exact).norm() < 0.03 * exact.norm()


@needs_torchs
def test_checkpoints_pass_to_and_from_torchs():
    pair = pair_of([(5, 7), (12, 4), (6, 6)], FusedMuon, torch.optim.Muon)
    pair.step(2)
    ours, theirs = copy.deepcopy([pair.ours.state_dict(), pair.theirs.state_dict()])
    pair.ours = FusedMuon([{"params": pair.params[:2]}, {"params": pair.params[2:]}])
    pair.theirs = torch.optim.Muon([{"params": pair.exact[:2]}, {"params": pair.exact[2:]}])
    pair.ours.load_state_dict(theirs)
    pair.theirs.load_state_dict(ours)
    pair.step(2)
    pair.check(5e-3)
    for param, exact in zip(pair.params, pair.exact):
        buffers = pair.ours.state[param], pair.theirs.state[exact]
        torch.testing.assert_close(*(x["momentum_buffer"].float() for x in buffers))


def test_a_cpu_without_bfloat16_products_iterates_in_fp32(monkeypatch):
    monkeypatch.setattr(_newton_schulz, "_cpu_multiplies_bfloat16", lambda: False)
    pair = pair_of(MATRICES, FusedMuon)
    pair.step()
    pair.check(2e-5)


def test_matrices_of_one_shape_go_together_in_bounded_batches(monkeypatch):
    batches, bmm = [], torch.bmm
    monkeypatch.setattr(
        torch, "bmm", lambda x, y, out: batches.append(len(x)) or bmm(x, y, out=out)
    )
    params = [nn.Parameter(torch.ones(shape)) for shape in [(64, 64), (4, 4)] * 150]
    for param in params:
        param.grad = torch.zeros_like(param)
    FusedMuon(params, ns_steps=1, eps=0).step()
    assert batches == [128, 22, 150]
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_one_optimizer_has_both_rules_under_amp(each_backend, combine_grad, level):
    shapes, adamw = [(5, 7), (5, 7), (6, 2), (33,), (4, 4)], {"lr": 0.01, "eps": 1e-3}

    def start():
        model = Dot(shapes)
        weights = list(model.weights)
        groups = [{"params": weights[:3]}, {"params": weights[3:], "algorithm": "adamw", **adamw}]
        optimizer = in_fp32(groups, **OPTIONS)
        return initialize(model, optimizer, opt_level=level, combine_grad=combine_grad)

    (model, optimizer), plain = start(), Dot(shapes)
    weights = list(plain.weights)
    oracles = [
        ExactMuon(weights[:3]),
        torch.optim.AdamW(weights[3:], betas=(0.9, 0.95), weight_decay=0.2, **adamw),
    ]
    for step in range(5):
        if step == 3:
            saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
            model, optimizer = start()
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        optimizer.zero_grad()
        backward(model(step) * (math.inf if step == 1 else 1), optimizer)
        optimizer.clip_optimizer_grad_norm_fused(1.0 + step)
        optimizer.step()
        if step != 1:
            plain.zero_grad()
            plain(step).backward()
            nn.utils.clip_grad_norm_(weights, 1.0 + step)
            for oracle in oracles:
                oracle.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=2e-5, atol=2e-5)


def test_it_trains_a_transformer_and_can_be_copied():
    model, tokens = TinyLM(width=32, layers=1, context=8), torch.randint(256, (4, 9))
    optimizer = FusedMuon(muon_groups(model), lr=0.02, adjust_lr_fn="match_rms_adamw")
    losses = []
    for step in range(30):
        if step == 10:
            model, optimizer = copy.deepcopy((model, optimizer))
        optimizer.zero_grad()
        losses.append(next_token_loss(model(tokens[:, :-1]), tokens[:, 1:]))
        losses[-1].backward()
        with torch.autocast("cpu", torch.float16):
            optimizer.step()
    assert losses[-1] < 0.1 * losses[0]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3,), {}, r"parameter 1 of group 1 has shape \(3,\).*algorithm='adamw'"),
        ((2, 3, 4), {}, "stacked=True"),
        ((2, 2), {"algorithm": "lion"}, "algorithm must be one of 'muon', 'adamw'"),
        ((2, 2), {"momentum": 1.0}, "momentum must be"),
        ((2, 2), {"lr": -1}, "lr must be"),
        ((2, 2), {"ns_steps": 100}, "ns_steps must be"),
        ((2, 2), {"ns_steps": 2.5}, "ns_steps must be"),
        ((2, 2), {"ns_coefficients": (1, 2)}, "ns_coefficients must be"),
        ((2, 2), {"ns_coefficients": (1, 2, math.nan)}, "ns_coefficients must be"),
        ((2, 2), {"ns_coefficients": POLAR_EXPRESS}, "3 triples.*ns_steps is 5"),
        ((2, 2), {"adjust_lr_fn": "rms"}, "adjust_lr_fn must be"),
        ((2, 2), {"betas": (0.9, 0.9)}, "betas is for"),
        ((2,), {"algorithm": "adamw", "betas": (0.9, 1)}, "betas must be"),
    ],
)
def test_a_bad_group_is_refused_by_name(shape, options, message):
    optimizer = FusedMuon([nn.Parameter(torch.ones(2, 2))])
    params = [nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(shape))]
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": params, **options})
    assert len(optimizer.param_groups) == 1


def test_another_optimizers_state_is_refused():
    model = nn.Linear(3, 3, bias=False)
    model.weight.grad = torch.ones(3, 3)
    muon, sgd = FusedMuon(model.parameters()), FusedSGD(model.parameters(), 0.1, momentum=0.5)
    adamw = FusedMuon([{"params": model.parameters(), "algorithm": "adamw"}])
    for each in (muon, sgd, adamw):
        each.step()
    before = snapshot(model, muon)
    for loader, other in ((muon, sgd), (muon, adamw), (sgd, muon)):
        with pytest.raises(ValueError, match="another kind"):
            loader.load_state_dict(other.state_dict())
    assert_identical(snapshot(model, muon), before)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(4, 3, bias=False)
        self.cls_token = nn.Parameter(torch.ones(1, 2, 4))
        self.words = nn.Embedding(9, 4)
        self.tied = nn.Linear(4, 9, bias=False)
        self.tied.weight = self.words.weight
        self.stem = nn.Conv1d(2, 4, 3)
        self.norm = nn.LayerNorm((2, 4), bias=False)
        self.gamma = nn.Parameter(torch.ones(4, 1, 1))
        self.experts = nn.Parameter(torch.ones(3, 4, 5))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.router = nn.Linear(4, 3, bias=False)
        self.hidden = nn.Linear(4, 4, bias=False)


def test_muon_groups_sorts_a_model_and_shows_its_choice():
    model = Zoo()
    groups = muon_groups(model, exclude=["router"], adamw={"lr": 0.5})
    assert sorted(line.split(None, 2) for line in str(groups).splitlines()) == [
        ["classifier.weight", "adamw", "head"],
        ["cls_token", "adamw", "embedding"],
        ["experts", "muon", "stack of matrices"],
        ["gamma", "adamw", "vector"],
        ["hidden.weight", "muon", "matrix"],
        ["norm.weight", "adamw", "norm"],
        ["router.weight", "adamw", "excluded"],
        ["stem.bias", "adamw", "bias"],
        ["stem.weight", "muon", "convolution"],
        ["words.weight", "adamw", "embedding"],
    ]
    found = [
        (len(group["params"]), group["algorithm"], group["stacked"], group["lr"])
        for group in FusedMuon(groups, lr=0.1).param_groups
    ]
    assert found == [(2, "muon", False, 0.1), (1, "muon", True, 0.1), (7, "adamw", None, 0.5)]


def test_without_a_named_head_the_last_linear_layer_is_the_head():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    assert list(muon_groups(model).kinds.values()) == ["matrix", "bias", "head", "bias"]
    with pytest.raises(ValueError, match="exclude has 'haed'"):
        muon_groups(model, exclude="haed")


@pytest.mark.parametrize(
    "wrap", [lambda x: x, parametrizations.weight_norm], ids=["plain", "normed"]
)
@pytest.mark.parametrize(
    ("kind", "groups"), [(nn.Conv1d, 1), (nn.ConvTranspose1d, 1), (nn.ConvTranspose2d, 2)]
)
def test_any_convolution_is_a_matrix_with_a_row_per_output_channel(kind, groups, wrap):
    layer = wrap(kind(4, 30, 2, groups=groups, bias=False))
    weight = max(layer.parameters(), key=torch.numel)

    def by_output(x):
        if kind is nn.Conv1d:
            return x.flatten(1)
        parts = x.chunk(groups)
        return torch.stack(
            [part[:, out].flatten() for part in parts for out in range(30 // groups)]
        )

    twin = nn.Parameter(by_output(weight.detach()).clone())
    weight.grad = torch.randn_like(weight)
    twin.grad = by_output(weight.grad)
    options = {**OPTIONS, "adjust_lr_fn": "original"}
    in_fp32(muon_groups(nn.Sequential(layer, nn.Linear(2, 2))), **options).step()
    ExactMuon([twin], **options).step()
    torch.testing.assert_close(by_output(weight), twin, rtol=0, atol=1e-4)


def test_a_weight_that_no_transposed_convolution_has_is_refused():
    with pytest.raises(ValueError, match="no transposed convolution's weight with transposed=2"):
        FusedMuon([{"params": [nn.Parameter(torch.ones(3, 4, 2))], "transposed": 2}])
