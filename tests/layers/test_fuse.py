import copy
import pickle
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import apex_adapt
from apex_adapt import amp, layers
from tests.layers.samples import result_and_gradients

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class WrittenRMSNorm(nn.Module):
    def __init__(self, width=6, eps=1e-2):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.randn(width)), eps

    def normalized(self, x):
        x = x.float()
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)

    def forward(self, hidden_states):
        return self.weight * self.normalized(hidden_states).to(hidden_states.dtype)


class InputDtypeRMSNorm(WrittenRMSNorm):
    def forward(self, x):
        return (self.weight * self.normalized(x)).to(x.dtype)


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def network():
    return randomized(
        nn.Sequential(
            *(nn.Linear(6, 6), nn.LayerNorm((4, 6), eps=0.1), nn.LayerNorm(6, bias=False)),
            *(nn.Linear(6, 6), nn.RMSNorm(6, eps=0.1), WrittenRMSNorm()),
            nn.LayerNorm(6, elementwise_affine=False),
        )
    )


def test_a_fused_model_keeps_its_state_hooks_classes_and_results(profile_keys):
    profile_keys(strict=True)
    model, calls, x = network(), [], torch.randn(3, 4, 6)
    model[1].register_forward_hook(lambda *args: calls.append(1))
    parameters, keys, random_state = (
        [*model.parameters()],
        [*model.state_dict()],
        torch.get_rng_state(),
    )
    expected = result_and_gradients(lambda *_: model(x), parameters)

    report = layers.fuse_layers(model)

    assert str(report) == "fused 3 LayerNorm, 1 RMSNorm, 1 WrittenRMSNorm"
    assert list(report.fused) == ["1", "2", "4", "5", "6"]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert torch.equal(torch.get_rng_state(), random_state)
    assert isinstance(model[1], nn.LayerNorm)
    actual = result_and_gradients(lambda *_: model(x), parameters)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert len(calls) == 2
    assert {type(model[i](x).grad_fn).__name__ for i in (2, 4, 5)} == {"FusedNormBackward"}
    assert str(layers.fuse_layers(model)) == "fused nothing"


@pytest.mark.parametrize("make", [WrittenRMSNorm, InputDtypeRMSNorm])
def test_a_written_norm_keeps_its_own_rule_for_dtypes(make):
    original = make()
    fused = copy.deepcopy(original)
    assert layers.fuse_layers(fused).fused == {"": make.__name__}
    for input_dtype, weight_dtype in product(FLOATS, FLOATS):
        x = torch.randn(3, 6).to(input_dtype)
        expected = original.to(weight_dtype)(x)
        assert_close(fused.to(weight_dtype)(x=x), expected, rtol=2e-2, atol=0)


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("make", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("casts", ["none", "autocast", "O1"])
def test_torchs_norms_keep_their_dtype_and_default_eps(make, casts):
    original, fused, x = make(6), make(6), torch.randn(3, 6).bfloat16() / 50
    if casts == "none":
        original.bfloat16(), fused.bfloat16()
    elif casts == "O1":
        amp.initialize(nn.Linear(1, 1), opt_level="O1", half_dtype=torch.bfloat16, verbosity=0)
    with torch.autocast("cpu", torch.bfloat16) if casts == "autocast" else nullcontext():
        layers.fuse_layers(fused)
        assert_close(fused(x), original(x), rtol=2e-2, atol=1e-2, check_dtype=True)


class OffsetRMSNorm(WrittenRMSNorm):
    def forward(self, x):
        return (1 + self.weight) * self.normalized(x)


class CenteredLayerNorm(WrittenRMSNorm):
    def forward(self, x):
        return self.weight * self.normalized(x - x.mean(-1, keepdim=True))


class BiasedLayerNorm(nn.Module):
    """nanoGPT's has its eps written in, and older code calls the parameters gamma and beta."""

    def __init__(self):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return nn.functional.layer_norm(x, self.gamma.shape, self.gamma, self.beta, 1e-6)


class OffsetLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.layer_norm(x, [6], self.weight + 1, self.bias, self.eps)


class WeightlessRMSNorm(nn.Module):
    eps = 0.1

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class PermutingLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ChannelLayerNorm(nn.LayerNorm):
    def forward(self, x):
        variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
        scaled = (x - mean) / (variance + self.eps).sqrt() * self.weight[:, None, None]
        return scaled + self.bias[:, None, None]


class EitherLayerNorm(nn.LayerNorm):
    def forward(self, x):
        axis = 1 if x.dim() == 4 else -1
        return super().forward(x.movedim(axis, -1)).movedim(-1, axis)


@pytest.mark.parametrize(
    ("make", "rank"),
    [
        (OffsetRMSNorm, 3),
        (OffsetRMSNorm, 5),
        (CenteredLayerNorm, 2),
        (BiasedLayerNorm, 3),
        (lambda: OffsetLayerNorm(6, eps=0.1), 3),
        (WeightlessRMSNorm, 3),
        (lambda: PermutingLayerNorm(6, eps=0.1), 4),
        (lambda: ChannelLayerNorm(6, eps=0.1), 4),
        (lambda: EitherLayerNorm(6, eps=0.1), 3),
        (lambda: EitherLayerNorm(6, eps=0.1), 4),
    ],
)
def test_every_common_form_of_norm_is_fused(make, rank, profile_keys):
    profile_keys(strict=True)
    norm = randomized(make())
    inputs = [(torch.randn([6] * rank) / 500).requires_grad_(), *norm.parameters()]
    expected = result_and_gradients(lambda x, *_: norm(x), inputs)
    assert layers.fuse_layers(norm).fused
    with torch.profiler.profile() as profiler:
        actual = result_and_gradients(lambda x, *_: norm(x), inputs)
    assert "FusedNormBackward" in {event.name for event in profiler.events()}
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert actual[0].stride() == expected[0].stride()


class OuterEpsRMSNorm(WrittenRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class DetachedRMSNorm(WrittenRMSNorm):
    def forward(self, x):
        mean_square = x.detach().pow(2).mean(-1, keepdim=True)
        return self.weight * x * torch.rsqrt(mean_square + self.variance_epsilon)


class DroppingRMSNorm(WrittenRMSNorm):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5, self.training)


class GatedRMSNorm(WrittenRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


class ImageRMSNorm(WrittenRMSNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1))


def wrapped():
    norm = nn.LayerNorm(6)
    norm.forward = torch.no_grad()(norm.forward)
    return norm


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: OuterEpsRMSNorm(eps=1e-6), "does not compute"),
        (DetachedRMSNorm, "uses a tensor's `detach`"),
        (lambda: DroppingRMSNorm().eval(), "applies dropout"),
        (lambda: OffsetRMSNorm(width=0), "before sharding"),
        (GatedRMSNorm, "more than one argument"),
        (ImageRMSNorm, "does not compute"),
        (lambda: WrittenRMSNorm(eps=None), "failed on a trial input"),
        (lambda: WrittenRMSNorm(width=(2, 3)), "other state than"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.LayerNorm(6)), "parametrizations"),
        (wrapped, "forward replaced"),
    ],
)
def test_a_norm_that_differs_is_left_alone_and_reported(make, reason):
    norm = make()
    before = type(norm), set(vars(norm)), torch.get_rng_state().tolist()
    report = layers.fuse_layers(nn.ModuleDict({"odd": norm}))
    assert not report.fused
    assert reason in report.skipped["odd"]
    assert f"left odd: {type(norm).__name__} " in str(report)
    assert (type(norm), set(vars(norm)), torch.get_rng_state().tolist()) == before


def test_a_fused_model_can_be_copied_pickled_and_compiled():
    model, x = network(), torch.randn(3, 4, 6)
    layers.fuse_layers(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert list(map(type, twin)) == list(map(type, model))
        assert twin[1].weight is not model[1].weight
        assert_close(twin(x), model(x))
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_the_copy_of_a_norm_compiled_in_place_has_its_own_parameters():
    norm = nn.LayerNorm(6)
    layers.fuse_layers(norm)
    norm.compile(backend="eager")
    for twin in (copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        nn.init.zeros_(twin.weight)
        assert not twin(torch.randn(2, 6)).any()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_fused_norm_still_takes_nested_tensors(profile_keys):
    profile_keys(strict=False)
    norm, parts = randomized(nn.LayerNorm(6)), [torch.randn(2, 6), torch.randn(3, 6)]
    expected = tuple(map(norm, parts))
    layers.fuse_layers(norm)
    assert_close(norm(torch.nested.nested_tensor(parts)).unbind(), expected)
    assert "needs the unfused module" in apex_adapt.explain()
    with pytest.raises(TypeError, match="input is a nested tensor"):
        layers.FusedLayerNorm(6)(torch.nested.nested_tensor(parts))


def test_a_fused_model_can_still_be_traced_by_fx():
    model, x = network(), torch.randn(3, 4, 6)
    expected = model(x)
    layers.fuse_layers(model)
    assert_close(torch.fx.symbolic_trace(model)(x), expected)


def test_a_model_without_values_can_be_fused_in_any_mode():
    with torch.device("meta"), torch.inference_mode():
        assert len(layers.fuse_layers(network()).fused) == 5


def test_the_report_has_one_line_for_each_kind_that_was_left():
    model = nn.Sequential(*(DetachedRMSNorm() for _ in range(3)), GatedRMSNorm(), nn.LayerNorm(6))
    report = layers.fuse_layers(model)
    assert list(report.skipped) == ["0", "1", "2", "3"]
    assert [line.split(":")[0] for line in str(report).splitlines()] == [
        "fused 1 LayerNorm",
        "left 0 and 2 more",
        "left 3",
    ]


def test_a_fused_class_makes_unfused_modules():
    norm = OffsetRMSNorm()
    layers.fuse_layers(norm)
    assert (type(norm).__name__, repr(norm)) == ("OffsetRMSNorm", "FusedOffsetRMSNorm()")
    other = type(norm)(width=3)
    assert (type(other), len(other.weight)) == (OffsetRMSNorm, 3)


def test_a_model_that_the_first_release_fused_and_pickled_runs_fused(profile_keys):
    profile_keys(strict=True)
    stored = torch.load(
        Path(__file__).parents[1] / "fixtures/fused_model_v1.pt", weights_only=False
    )
    model, x = stored["model"], stored["input"]
    assert_close(model(x), stored["output"])
    assert {type(model[i](x).grad_fn).__name__ for i in (2, 4, 5)} == {"FusedNormBackward"}
    layers.unfuse_layers(model)
    assert list(map(type, model)) == list(map(type, network()))
    assert_close(model(x), stored["output"], rtol=1e-4, atol=1e-4)
