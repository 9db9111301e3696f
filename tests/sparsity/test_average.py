"""A weight average that was begun before the model was permuted or pruned."""

import pytest
import torch
from torch import nn

from apex_adapt.optimizers import FusedAdam, WeightEMA
from apex_adapt.sparsity import Pruner, permute_channels


def step(model, optimizer, ema):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    optimizer.step()
    ema.update()


@pytest.fixture
def run():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8))
    run = model, FusedAdam(model.parameters(), lr=0.05), WeightEMA(model, 0.9)
    for _ in range(3):
        step(*run)
    return run


def test_the_averaged_model_computes_the_same_after_a_permutation(run):
    (model, optimizer, ema), x = run, torch.randn(4, 16)
    with ema.applied():
        before = model(x)
    assert permute_channels(model, optimizers=[optimizer])
    with ema.applied():
        torch.testing.assert_close(model(x), before)


@pytest.mark.parametrize("resumed", [False, True])
def test_after_pruning_it_averages_only_the_pruned_weights_since(run, resumed):
    model, optimizer, ema = run
    pruner, history = Pruner(model, restorable=True), []
    pruner.attach(optimizer)
    pruner.prune(permute=True)
    assert torch.equal(ema.state_dict()["averages"]["2.weight"], model[2].weight)
    if resumed:
        saved, ema = ema.state_dict(), WeightEMA(model)
        ema.load_state_dict(saved)
    for _ in range(4):
        step(model, optimizer, ema)
        history.append(model[2].weight.detach().double())
    shares = 0.9 ** torch.arange(3, -1, -1, dtype=torch.float64)
    expected = torch.stack(history, -1) @ (shares / shares.sum())
    average = ema.state_dict()["averages"]["2.weight"]
    torch.testing.assert_close(average, expected.float())
    assert (average == 0).float().mean() == 0.5
    pruner.restore()
    assert torch.equal(average, model[2].weight)


def test_pruning_the_applied_average_for_export_leaves_the_average_alone(run):
    model, _, ema = run
    pruner, before = Pruner(model), ema.state_dict()["averages"]["2.weight"].clone()
    with ema.applied():
        pruner.prune(permute=True)
    assert torch.equal(ema.state_dict()["averages"]["2.weight"], before)
