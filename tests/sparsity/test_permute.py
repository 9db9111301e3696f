import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from apex_adapt import layers, optimizers
from apex_adapt.sparsity import create_mask, permute_channels
from tests.layers.oracle import assert_near
from tests.training import backward, initialize


def randomized(model):
    for x in (*model.parameters(), *model.buffers()):
        if x.is_floating_point():
            x.detach().copy_(torch.rand(x.shape) + 0.5 if x.dim() < 2 else torch.randn(x.shape) / 3)
    return model


def kept(weight):
    return (weight * create_mask(weight)).abs().sum().item()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.expand, self.depthwise = (
            nn.Conv2d(8, 12, 1),
            nn.Conv2d(12, 12, 3, padding=1, groups=12),
        )
        self.project, self.head = nn.Conv2d(12, 8, 1, bias=False), nn.Conv2d(8, 8, 3)

    def forward(self, x):
        x = self.stem(x)
        x = x + 0.5 * self.project(F.silu(self.depthwise(self.expand(x))))
        return self.head(x.relu())


def test_a_residual_network_keeps_its_function_and_more_of_its_weights():
    model, x = randomized(Residual()).double(), torch.randn(2, 3, 8, 8).double()
    before = copy.deepcopy(model)
    orders = permute_channels(model)
    changed = {name: sorted(dims) for name, dims in orders.items() if name.endswith("weight")}
    assert changed == {
        **{f"{name}.weight": [0] for name in ("stem.0", "stem.1", "depthwise")},
        **{"expand.weight": [0, 1], "project.weight": [0, 1], "head.weight": [1]},
    }
    for mode in (False, True):
        assert_near([model.train(mode)(x)], [before.train(mode)(x)], torch.float64)
    assert kept(model.project.weight) > kept(before.project.weight)
    assert model.head.weight.equal(before.head.weight[:, orders["head.weight"][1]])


def test_the_search_finds_a_planted_order_that_loses_nothing():
    model = nn.Sequential(nn.Linear(4, 16), layers.FusedLayerNorm(16), nn.Linear(16, 64))
    weight = torch.randn(64, 16)
    model[2].weight.data = (weight * create_mask(weight))[:, torch.randperm(16)]
    everything = model[2].weight.abs().sum().item()
    assert kept(model[2].weight) < 0.95 * everything
    permute_channels(model)
    assert kept(model[2].weight) == pytest.approx(everything)


class Trap(nn.Module):
    """A hidden layer, whose order `use` may depend on."""

    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(8, 8), nn.Linear(8, 8), use
        self.conv, self.grouped = nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 1, groups=2)
        self.norm, self.single = nn.BatchNorm1d(8), nn.Linear(8, 1)

    def forward(self, x, extra=None):
        h = self.first(x).relu()
        return self.second(h) + self.use(self, h, x, extra)


TRAPS = {
    "an output": lambda self, h, x, extra: h,
    "a slice": lambda self, h, x, extra: h[..., :1],
    "a sum with the input": lambda self, h, x, extra: self.single(h + x),
    "another axis": lambda self, h, x, extra: self.conv(h),
    "groups": lambda self, h, x, extra: self.conv(self.grouped(h)),
    "a norm of another axis": lambda self, h, x, extra: self.single(self.norm(h)),
    "a second call": lambda self, h, x, extra: self.second(x),
    "a direct read": lambda self, h, x, extra: self.first.bias,
    "a read past the tracer": lambda self, h, x, extra: 2 * next(self.first.parameters())[0],
    "a broadcast": lambda self, h, x, extra: self.second(h * self.single(x)),
    "only in evaluation": lambda self, h, x, extra: 0 if self.training else h,
    "only without an argument": lambda self, h, x, extra: h if extra is None else 0,
}


@pytest.mark.parametrize("trap", [*TRAPS, "a hook", "a tied weight", "shared memory", "none"])
def test_channels_that_anything_else_depends_on_keep_their_order(trap):
    model = randomized(Trap(TRAPS.get(trap, lambda self, h, x, extra: self.grouped(x))))
    if trap == "a hook":
        model.first.register_forward_hook(lambda module, inputs, y: y.cumsum(-1))
    elif trap == "a tied weight":
        model.grouped.bias = model.first.bias
    elif trap == "shared memory":
        model.grouped.bias.data = model.first.bias.data
    x, before = torch.randn(2, 8, 8), copy.deepcopy(model)
    assert bool(permute_channels(model)) == (trap == "none")
    assert model.training
    assert_near([model.eval()(x)], [before.eval()(x)])


@pytest.mark.parametrize("level", ["O0", "O2"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, optimizers.FusedAdam])
def test_training_goes_on_as_if_nothing_had_been_permuted(kind, level):
    def train(permute):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8))
        optimizer, orders = kind(model.parameters(), lr=0.01, eps=1e-3), {}
        initialize(model, optimizer, opt_level=level, loss_scale=1)
        for step in range(4):
            if step == 2 and permute:
                orders = permute_channels(model, optimizers=[optimizer])
            optimizer.zero_grad()
            # This loss has the same gradients in any order, whatever the rounding.
            backward(sum(x.float().square().sum() for x in model.parameters()), optimizer)
            optimizer.step()
        return model.state_dict()["2.weight"], orders

    (plain, _), (permuted, orders) = train(False), train(True)
    assert_near([permuted], [plain[:, orders["2.weight"][1]]])


def test_a_model_that_cannot_be_traced_is_refused_whole():
    model = Trap(lambda self, h, x, extra: h if x.sum() > 0 else x)
    with pytest.raises(ValueError, match=r"Trap's channels cannot be permuted.*control flow"):
        permute_channels(model)


def test_channels_that_another_method_may_return_keep_their_order():
    class Encoder(nn.Sequential):
        def features(self, x):
            return self[0](x)

    def block(kind):
        return kind(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))

    model, x = randomized(nn.Sequential(block(Encoder), block(nn.Sequential))), torch.randn(2, 8)
    before = model[0].features(x)
    with pytest.warns(UserWarning, match=r"keep their order, since Encoder\.features"):
        orders = permute_channels(model)
    assert torch.equal(model[0].features(x), before)
    assert set(orders) == {"1.0.weight", "1.0.bias", "1.2.weight"}


def test_both_sides_of_a_test_of_a_required_argument_for_none_are_followed():
    class Required(Trap):
        def forward(self, x, extra):
            return super().forward(x, extra)

    assert not permute_channels(randomized(Required(TRAPS["only without an argument"])))


@pytest.mark.parametrize(
    "test", [lambda x: isinstance(x, torch.Tensor), lambda x: torch.is_tensor(x)]
)
def test_a_test_of_type_is_refused_since_a_tracer_would_get_it_wrong(test):
    model, is_tensor = Trap(lambda self, h, x, extra: h if test(x) else 0), torch.is_tensor
    with pytest.raises(ValueError, match="tests the type"):
        permute_channels(model)
    assert torch.is_tensor is is_tensor
    assert "isinstance" not in globals()
