"""Muon, the weight average and rules from outside, on several ranks beside one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import optimizers, parallel
from apex_adapt.optimizers import _muon
from tests.optimizers import outside
from tests.optimizers.exact_muon import OPTIONS, ExactMuon
from tests.parallel.training import (
    Net,
    Whole,
    assert_same_everywhere,
    assert_trained_like,
    everyones,
    on_2_and_3,
    seed,
    train_with_an_overflow,
)
from tests.training import assert_identical, backward, initialize

MATRICES = [(5, 7)] * 4 + [(6, 2), (2, 3, 2, 2)]


@on_2_and_3
@pytest.mark.parametrize("how", ["process_group", "amp", "combine_ddp"])
def test_under_ddp_the_ranks_share_out_muons_matrices(rank, how):
    model = Net(shapes=MATRICES)
    group = {"process_group": dist.group.WORLD} if how == "process_group" else {}
    optimizer = optimizers.FusedMuon(model.parameters(), **OPTIONS, ns_dtype=torch.float32, **group)
    if not group:
        combined = how == "combine_ddp"
        initialize(model, optimizer, opt_level="O2", combine_grad=combined, combine_ddp=combined)
    wrapper = model if how == "combine_ddp" else nn.parallel.DistributedDataParallel(model)
    whole = Whole(shapes=MATRICES, optimizer=ExactMuon).train(range(2))
    with mock.patch.object(_muon, "newton_schulz", wraps=_muon.newton_schulz) as spy:
        for step in range(2):
            optimizer.zero_grad()
            loss = wrapper(seed(step, 0, rank))
            loss.backward() if group else backward(loss, optimizer)
            optimizer.step()
    assert_trained_like(model, whole)
    counts = everyones(sum(len(call.args[0]) for call in spy.call_args_list))
    assert sum(counts) == 2 * len(MATRICES)
    assert min(counts) > 0


class Mixed(nn.Module):
    """Some ranks' shards are uneven or empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.Parameter(torch.randn(2, 5, 5))
        self.layers = nn.Sequential(*(nn.Linear(*x) for x in [(5, 5), (5, 5), (5, 2), (2, 1)]))

    def forward(self, step):
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        return self.layers((x.to(self.experts.device) @ self.experts).tanh()).square().mean()


def sharded_and_whole():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, whole = (Mixed().to(apex_adapt.device()) for _ in range(2))
    mesh = init_device_mesh(apex_adapt.device().type, (dist.get_world_size(),))
    return fully_shard(model, mesh=mesh), whole


def joined(tensors):
    return {name: torch.cat(everyones(x.detach().to_local().cpu())) for name, x in tensors.items()}


needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs torch 2.6")


@needs_fsdp2
@on_2_and_3
@pytest.mark.parametrize("rule", ["muon", "element-wise", "whole"])
def test_under_fsdp2_the_result_and_its_average_are_those_of_whole_tensors(rank, rule):
    def train(model):
        if rule == "muon":
            groups = optimizers.muon_groups(model, adamw={"eps": 1e-3})
            optimizer = optimizers.FusedMuon(groups, **OPTIONS, ns_dtype=torch.float32)
        elif rule == "whole":
            optimizer = outside.optimizer_of(outside.NORMALIZED, model.parameters(), lr=0.1)
        else:
            optimizer = outside.AdEMAMix(model.parameters(), **outside.OPTIONS)
        ema, losses = optimizers.WeightEMA(model, 0.5), []
        for step in range(3):
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
            ema.update()
            with ema.applied(), torch.no_grad():
                losses.append(model(9).item())
        return dict(model.state_dict()), ema.state_dict()["averages"], losses

    (weights, averages, losses), expected = map(train, sharded_and_whole())
    actual = joined(weights), joined(averages), losses
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_device=False)


@on_2_and_3
def test_an_optimizer_from_outside_can_be_sharded(rank):
    def start():
        model = Net(rank)
        optimizer = parallel.sharded(outside.AdEMAMix)(model.parameters(), **outside.OPTIONS)
        return initialize(model, optimizer, opt_level="O2")

    (model, optimizer), whole = start(), Whole(optimizer=outside.PlainAdEMAMix)
    train_with_an_overflow(model, optimizer, whole, max_norm=2.0)
    assert_same_everywhere(list(model.parameters()))
    saved = copy.deepcopy(optimizer.state_dict())
    for key, exact in enumerate(whole.model.parameters()):
        torch.testing.assert_close(saved["state"][key]["master_param"], exact.detach().cpu())
    held = sum(entry["exp_avg_slow"].numel() for entry in optimizer.state.values())
    assert sum(everyones(held)) == sum(x.numel() for x in model.parameters())

    resumed = start()[1]
    resumed.load_state_dict(saved)
    assert_identical(resumed.state_dict()["state"], saved["state"])


def test_a_rule_that_needs_whole_tensors_cannot_be_sharded(rank):
    with pytest.raises(ValueError, match="FusedMuon needs each tensor whole"):
        parallel.sharded(optimizers.FusedMuon)(Net(shapes=MATRICES).parameters())
    with pytest.raises(TypeError, match=r"subclass of optimizers\.FusedOptimizer"):
        parallel.sharded(torch.optim.SGD)
