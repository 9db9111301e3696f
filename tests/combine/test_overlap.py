"""The hooks that follow backward, and the AccumulateGrad nodes that nothing of ours may keep."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import optimizers, parallel
from apex_adapt.combine._overlap import GradHooks
from tests.training import backward, initialize

SCHEMES = ["alone", "combine_ddp", "apex", "sharded", "in_backward", "offload"]


class Listener:
    def __init__(self, params=()):
        self.params, self.grads = params, []

    def arrived(self, row):
        self.grads.append((row, self.params[row].grad.tolist()))


@pytest.fixture
def one_rank():
    parallel.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def training(scheme, model, **options):
    """A function that trains `model` for one step on its argument."""
    kind = parallel.DistributedFusedAdam if scheme == "sharded" else optimizers.FusedAdam
    optimizer = kind(model.parameters(), **({"offload": True} if scheme == "offload" else options))
    combines = scheme == "combine_ddp"
    initialize(model, optimizer, opt_level="O0", combine_ddp=combines, combine_grad=combines)
    called = parallel.DistributedDataParallel(model) if scheme == "apex" else model
    if scheme == "in_backward":
        optimizer.step_in_backward()

    def iterate(x):
        backward(called(x).square().sum(), optimizer)
        optimizer.step()
        optimizer.zero_grad()

    return iterate


def accumulator_of(weight):
    return weight.view_as(weight).grad_fn.next_functions[0][0]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_accumulator_outlives_its_iteration(one_rank, scheme):
    """A node runs on the stream that made it, which a capture on another stream cannot use."""
    model = nn.Linear(3, 2).to(apex_adapt.device())
    iterate = training(scheme, model)
    for _ in range(3):
        accumulator_of(model.weight).metadata["seen"] = True
        assert accumulator_of(model.weight).metadata == {}
        iterate(torch.ones(1, 3, device=apex_adapt.device()))


def test_the_call_follows_a_hook_that_the_script_adds_later():
    weight = nn.Parameter(torch.ones(2))
    listener = Listener([weight])
    hooks = GradHooks([weight], listener.arrived)

    def triple(param):
        param.grad *= 3

    weight.register_post_accumulate_grad_hook(triple)
    weight.sum().backward()
    hooks.remove()
    weight.sum().backward()
    assert listener.grads == [(0, [3, 3])]
