"""An optimizer of the script's own, written as Ascend's are, against torch's SGD."""

import copy

import pytest
import torch
from torch import nn

from apex_adapt import amp
from apex_adapt.combine import combine_npu
from tests.training import backward, initialize

pytestmark = pytest.mark.usefixtures("apex_amp")


@pytest.fixture
def apex_amp(apex):
    return apex.amp


class FlatMomentum(torch.optim.Optimizer):
    is_npu_fused_optimizer = True

    def __init__(self, params, lr, momentum):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure=None):
        self._check_already_combined_params_and_grads()
        self._combine_params_and_grads_by_group()
        stash = self._amp_stash
        if not stash.param_states_are_combined_by_group:
            lists = stash.params_lists_indexed_by_group
            self.velocities = [list(map(self.flat_state, kinds)) for kinds in lists]
            stash.param_states_are_combined_by_group = True
        for index in range(len(self.param_groups)):
            self._group_step(index)

    def flat_state(self, params):
        return combine_npu(self.state[p].setdefault("v", torch.zeros_like(p)) for p in params)

    def _group_step(self, index):
        group, stash = self.param_groups[index], self._amp_stash
        params = stash.combined_params_indexed_by_group[index]
        grads = stash.combined_grads_indexed_by_group[index]
        for param, grad, velocity in zip(params, grads, self.velocities[index]):
            if param is not None:
                param.sub_(velocity.mul_(group["momentum"]).add_(grad), alpha=group["lr"])


def build(kind):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2), nn.Linear(2, 2)])
    groups = [{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.3}]
    return model, kind(groups, lr=0.1, momentum=0.5)


def loss(model, step):
    """Its gradients are exact in fp16. The third layer has none until the second step."""
    used = [
        p for index, layer in enumerate(model) if step or index != 2 for p in layer.parameters()
    ]
    return sum(p.float().sum() * (index + step) / 8 for index, p in enumerate(used))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_it_trains_skips_and_resumes(opt_level, persistent, profile_keys):
    profile_keys(combine={"persistent": persistent})
    (model, optimizer), (plain, oracle) = build(FlatMomentum), build(torch.optim.SGD)
    initialize(model, optimizer, opt_level=opt_level, loss_scale=8)
    for step in range(5):
        optimizer.zero_grad()
        oracle.zero_grad()
        backward(loss(model, step) * (torch.inf if step == 2 else 1), optimizer)
        optimizer.step()
        if step == 3:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if step != 2:
            loss(plain, step).backward()
            oracle.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    for weight, master, twin in zip(
        model.parameters(), amp.master_params(optimizer), plain.parameters()
    ):
        assert weight.equal(master.to(weight.dtype))
        torch.testing.assert_close(
            optimizer.state[master]["v"], oracle.state[twin]["momentum_buffer"]
        )


def test_one_that_does_not_ask_for_buffers_is_told_how():
    model, optimizer = build(FlatMomentum)
    optimizer.is_npu_fused_optimizer = False
    initialize(model, optimizer, opt_level="O1", loss_scale=8, combine_grad=False)
    backward(loss(model, 0), optimizer)
    with pytest.raises(RuntimeError, match="Set is_npu_fused_optimizer = True"):
        optimizer.step()
