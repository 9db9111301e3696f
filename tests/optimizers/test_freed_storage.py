"""FSDP and offloading free a tensor's storage and leave its shape. No kernel may be given it."""

import pytest
import torch
from torch import nn

from apex_adapt.dispatch import _walk
from apex_adapt.optimizers import FusedAdam


@pytest.fixture(params=["native", "python"], autouse=True)
def each_walker(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(_walk, "_walker", None)


@pytest.mark.parametrize("left", [0, 64, 3996], ids=["freed", "shrunk", "one short"])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("victim", ["param", "grad", "exp_avg_sq", "step"])
def test_a_step_raises_and_changes_nothing(victim, steps, left):
    first, param = nn.Parameter(torch.zeros(9)), nn.Parameter(torch.zeros(1000))
    first.grad, param.grad = torch.ones(9), torch.ones(1000)
    optimizer = FusedAdam([first, param])
    for _ in range(steps if victim in ("param", "grad") else steps + 1):
        optimizer.step()
    before = first.detach().clone()
    tensor = {"param": param, "grad": param.grad, **optimizer.state[param]}[victim]
    storage, size = tensor.untyped_storage(), tensor.untyped_storage().nbytes()
    storage.resize_(min(left, size - 1))
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        optimizer.step()
    assert torch.equal(first, before)
    storage.resize_(size).fill_(0)
    optimizer.step()
    assert not torch.equal(first, before)


def test_a_clip_raises_for_a_view_beyond_its_storage():
    param, buffer = nn.Parameter(torch.zeros(10, 10)), torch.ones(300)
    param.grad = buffer[200:].view(10, 10).t()
    optimizer = FusedAdam([param])
    optimizer.clip_optimizer_grad_norm_fused(1e9)
    optimizer.step()
    buffer.untyped_storage().resize_(1000)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        optimizer.clip_optimizer_grad_norm_fused(1.0)


def test_a_freed_parameter_without_a_gradient_is_left_alone():
    used, freed = nn.Parameter(torch.zeros(9)), nn.Parameter(torch.zeros(9))
    freed.untyped_storage().resize_(0)
    used.grad = torch.ones(9)
    FusedAdam([used, freed]).step()
    assert (used < 0).all()
