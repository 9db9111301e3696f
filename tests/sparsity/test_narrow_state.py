import pytest
import torch
from torch import nn

from apex_adapt import optimizers
from apex_adapt.sparsity import Pruner, permute_channels
from tests.storage.narrow import through_a_file
from tests.training import assert_identical, backward, initialize

each_storage = pytest.mark.parametrize("storage", ["16bit", "8bit"])


def start(storage):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64))
    optimizer = optimizers.FusedAdamW(model.parameters(), lr=0.01, eps=1e-3, storage=storage)
    return initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)


def train(model, optimizer, steps):
    """The loss has the same gradients in any order of the channels."""
    for _ in range(steps):
        optimizer.zero_grad()
        backward(sum((x.float() - 1).square().sum() for x in model.parameters()), optimizer)
        optimizer.step()


@each_storage
def test_masks_hold_in_the_low_bits_and_across_a_resume(storage):
    model, optimizer = start(storage)
    pruner = Pruner(model)
    pruner.attach(optimizer)
    train(model, optimizer, 2)
    pruner.prune()
    zeros = model[2].weight == 0
    train(model, optimizer, 2)
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])

    model, optimizer = start(storage)
    Pruner(model).attach(optimizer)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, 2)
    assert zeros.float().mean() == 0.5
    assert_identical(optimizer.fp32_weight(model[2].weight) == 0, zeros)


@each_storage
def test_a_permutation_takes_the_low_bits_and_the_codes_along(storage):
    model, optimizer = start(storage)
    train(model, optimizer, 2)

    def values():
        state = optimizer.fp32_state_dict()["state"][2]
        return optimizer.fp32_weight(model[2].weight), state["exp_avg"], state["exp_avg_sq"]

    before = values()
    order = permute_channels(model, optimizers=[optimizer])["2.weight"][1]
    weight, *moments = values()
    assert_identical(weight, before[0][:, order])
    torch.testing.assert_close(moments, [x[:, order] for x in before[1:]], rtol=0.07, atol=0)
