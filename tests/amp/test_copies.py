"""A copy of a 16-bit model computes what the model does, and keeps an average in fp32."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

from apex_adapt import amp, optimizers
from tests.training import assert_identical, batch, build, initialize, mlp, snapshot, train

DECAY = 0.999

duplicates = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)


def at_o2(model, half_dtype=torch.bfloat16):
    optimizer = build("FusedAdam", model.parameters())
    return initialize(model, optimizer, opt_level="O2", half_dtype=half_dtype)


def by_hand(update):
    def start(model):
        average = copy.deepcopy(model).requires_grad_(False)
        return average, lambda: update(list(average.parameters()), list(model.parameters()))

    return start


def assign(means, weights):
    for mean, weight in zip(means, weights):
        mean.data = torch.lerp(mean.data, weight.data, 1 - DECAY)


def by_entries(model):
    average = copy.deepcopy(model)

    def update():
        for mean, weight in zip(average.state_dict().values(), model.state_dict().values()):
            mean.lerp_(weight, 1 - DECAY)

    return average, update


def by_torch(**options):
    def start(model):
        average = swa_utils.AveragedModel(model, **options)
        average.update_parameters(model)
        return average.module, lambda: average.update_parameters(model)

    return start


AVERAGES = {
    "lerp": by_hand(lambda a, b: [x.lerp_(y, 1 - DECAY) for x, y in zip(a, b)]),
    "data": by_hand(lambda a, b: [x.data.lerp_(y.data, 1 - DECAY) for x, y in zip(a, b)]),
    "add": by_hand(lambda a, b: [x.mul_(DECAY).add_(y, alpha=1 - DECAY) for x, y in zip(a, b)]),
    "foreach": by_hand(lambda a, b: torch._foreach_lerp_(a, b, 1 - DECAY)),
    "assign": by_hand(assign),
    "entries": by_entries,
    "multi_avg_fn": by_torch(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(DECAY)),
    "avg_fn": by_torch(avg_fn=swa_utils.get_ema_avg_fn(DECAY), use_buffers=True),
}


@pytest.mark.parametrize("storage", [None, "16bit"])
@pytest.mark.parametrize("way", AVERAGES)
def test_an_average_follows(way, storage):
    model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 3))
    options = {"storage": storage} if storage else {}
    optimizer = optimizers.FusedAdam(model.parameters(), **options)
    initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    average, update = AVERAGES[way](model)
    start = average[0].weight.detach().clone()
    with torch.no_grad():
        model[0].weight.mul_(1.5)
        for _ in range(100):
            update()
            average(batch(0)[0])
    moved = (average[0].weight - start).norm() / (model[0].weight - start).norm()
    assert moved.item() == pytest.approx(1 - DECAY**100, rel=0.02)


@duplicates
def test_a_copy_holds_the_masters_and_computes_what_the_model_does(duplicate):
    model, optimizer = at_o2(mlp())
    train(model, optimizer, range(3))
    twin, x = duplicate(duplicate(model)), batch(0)[0]
    weights = [weight.detach().clone() for weight in twin.parameters()]
    assert_identical(weights, [master.detach() for master in amp.master_params(optimizer)])
    assert_identical((twin(x), twin[0](x)), (model(x), model[0](x)))
    with torch.inference_mode():
        assert_identical(twin(x), model(x))

    file = io.BytesIO()
    torch.save(twin.state_dict(), file)
    assert_identical(torch.load(io.BytesIO(file.getvalue()), weights_only=True), model.state_dict())
    assert {type(entry) for entry in twin.state_dict().values()} == {torch.Tensor}


def test_a_copy_follows_a_conversion_and_outlives_reset():
    model, x = at_o2(mlp())[0], batch(0)[0]
    twin, expected = copy.deepcopy(model), model(x)
    amp.reset()
    assert_identical(twin(x), expected)
    assert_identical(twin.float()(x), model(x))
    assert_identical(twin.bfloat16()(x), expected)


def test_a_parametrized_layer_is_copied_too():
    model, x = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))), batch(0)[0]
    expected = snapshot(model)
    twin = copy.deepcopy(at_o2(model)[0])
    assert_identical({name: x.detach().clone() for name, x in twin.named_parameters()}, expected)
    assert_identical(twin(x), model(x))


@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_with_its_optimizer_trains_on(order):
    model, optimizer = at_o2(mlp())
    train(model, optimizer, range(2))
    twin, its_optimizer = copy.deepcopy((model, optimizer)[::order])[::order]
    assert twin[0].weight.dtype is torch.bfloat16
    assert train(twin, its_optimizer, range(4)) == train(model, optimizer, range(4))


def test_a_copy_can_be_initialized():
    model, optimizer = at_o2(mlp())
    twin, its_optimizer = at_o2(copy.deepcopy(model))
    assert train(twin, its_optimizer, range(4)) == train(model, optimizer, range(4))
    amp.reset()
    assert {type(weight) for weight in twin.parameters()} == {nn.Parameter}
    assert_identical(twin.state_dict(), model.state_dict())


class Shift(nn.Linear):
    def forward(self, x):
        self.bias.data[0] = 5
        return super().forward(x)


def test_a_write_in_a_copys_forward_is_kept():
    model = nn.Sequential(nn.Embedding(3, 6, max_norm=0.5), Shift(6, 3))
    expected = model[1].bias.detach().clone()
    expected[0] = 5
    twin = copy.deepcopy(at_o2(model)[0])
    twin(torch.arange(3))
    assert_identical(twin[1].bias.clone(), expected)
    assert twin[0].weight.norm(dim=1).max() < 0.51


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_copy_has_gradients_under_checkpointing(reentrant):
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    model = initialize(Net(nn.Linear(6, 6), mlp()), opt_level="O3", loss_scale=1)
    twin = copy.deepcopy(model)
    for net in (model, twin):
        net(batch(0)[0]).sum().backward()
    for ours, theirs in zip(twin.parameters(), model.parameters()):
        assert_identical(ours.grad, theirs.grad.float())


@pytest.mark.skipif(
    torch.__version__ < "2.8", reason="the compiler traces no subclass of Parameter"
)
@pytest.mark.parametrize("wrap", [lambda twin: twin, lambda twin: lambda x: twin(x)])
@torch.no_grad()
def test_a_copy_compiles_whole(wrap):
    model, x = at_o2(mlp())[0], batch(0)[0]
    twin = copy.deepcopy(model)
    assert_identical(torch.compile(wrap(twin), backend="aot_eager", fullgraph=True)(x), model(x))
    assert twin[0].weight.dtype is torch.float32
    torch._dynamo.reset()
