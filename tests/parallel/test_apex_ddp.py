"""apex's `DistributedDataParallel` and `Reducer`."""

import contextlib
import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import amp
from apex_adapt.combine._own_group import own_group
from apex_adapt.parallel import DistributedDataParallel, Reducer, flat_dist_call
from tests.parallel.training import (
    Chain,
    Net,
    Whole,
    assert_same_everywhere,
    assert_trained_like,
    comes_and_goes,
    counted_collectives,
    needs_gloo,
    needs_peers,
    seed,
    spy,
    start,
    train_with_an_overflow,
)
from tests.training import build, initialize

OPTIONS = {
    "default": {},
    "small_messages": {"message_size": 30},
    "delayed": {"delay_allreduce": True},
    "retained": {"retain_allreduce_buffers": True, "message_size": 30},
    "fp32": {"allreduce_always_fp32": True, "gradient_predivide_factor": 4.0, "prof": True},
    "two_streams": {"num_allreduce_streams": 2, "message_size": 30},
}


@contextlib.contextmanager
def disabled(ddp):
    ddp.disable_allreduce()
    yield
    ddp.enable_allreduce()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("size", "opt_level", "wrap_first"), [(3, "O1", False), (2, "O2", False), (3, "O2", True)]
)
def test_ranks_average_whichever_parameters_are_used(rank, opt_level, wrap_first, options):
    model, whole = Net(rank), Whole()
    optimizer = build("FusedAdam", model.parameters())
    if not wrap_first:
        initialize(model, optimizer, opt_level=opt_level)
    ddp = DistributedDataParallel(model, **OPTIONS[options])
    initialize(model, optimizer, opt_level=opt_level)
    hold = contextlib.nullcontext if wrap_first else lambda: disabled(ddp)
    train_with_an_overflow(ddp, optimizer, whole, hold=hold, idle=comes_and_goes)
    assert_trained_like(model, whole)


def mean_rank():
    return (dist.get_world_size() - 1) / 2


def first_grads(model):
    return [None if x.grad is None else x.grad[0].item() for x in model.layers]


def test_every_backward_is_averaged_however_the_module_was_called(rank):
    model = Chain(2, 4)
    ddp = DistributedDataParallel(model, message_size=1)
    loss = ddp(start(rank)) + model(start(rank))
    for count in (2, 4):
        loss.backward(retain_graph=True)
        assert first_grads(model) == [count * mean_rank()] * 2


@pytest.mark.parametrize("delay", [False, True])
def test_reentrant_checkpoints_share_one_round(rank, delay):
    ddp = DistributedDataParallel(Chain(3, 4), message_size=1, delay_allreduce=delay)
    for _ in range(3):
        ddp.zero_grad()
        with counted_collectives() as counts:
            ddp(start(rank), [1, 0, 1]).backward()
        assert first_grads(ddp.module) == [mean_rank(), 2 * mean_rank(), None]
        assert counts == {"allreduce_": 2 if delay else 4}


@pytest.mark.parametrize(
    ("option", "sizes", "early"),
    [("message_size", [8, 8, 4], 2), ("triggers", [4, 16], 1), ("delay_allreduce", [20], 0)],
)
def test_buckets_follow_the_options_and_go_during_backward(rank, option, sizes, early):
    model = Chain(5, 4)
    options = {
        "message_size": {"message_size": 5},
        "triggers": {"allreduce_trigger_params": [model.layers[4]]},
        "delay_allreduce": {"delay_allreduce": True},
    }
    ddp = DistributedDataParallel(model, retain_allreduce_buffers=True, **options[option])
    ddp(start(rank)).backward()
    with spy(dist, "all_reduce") as sent:
        before_the_last_gradient = []
        model.layers[0].register_hook(lambda _: before_the_last_gradient.append(sent.call_count))
        ddp(start(rank)).backward()
    assert before_the_last_gradient == [early]
    assert [len(flat) for flat in ddp.allreduce_buffers] == sizes
    ddp.allreduce_buffers[0].fill_(7)
    assert first_grads(model)[4] == 7


@needs_peers
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gradient_average": False}, math.inf),
        ({"gradient_average": False, "gradient_predivide_factor": 4}, 20_000),
        ({"gradient_predivide_factor": 0.5}, math.inf),
        ({"gradient_predivide_factor": 0.5, "allreduce_always_fp32": True}, 40_000),
    ],
)
def test_the_arithmetic_is_apexs(rank, options, expected):
    ddp = DistributedDataParallel(Chain(1, 4).half(), **options)
    ddp(start(40_000)).backward()
    assert first_grads(ddp.module) == [expected]


def test_buckets_take_turns_on_the_given_communicators(rank):
    groups = [dist.new_group(), dist.new_group()]
    options = {"num_allreduce_streams": 2, "allreduce_communicators": (groups, [None, None])}
    ddp = DistributedDataParallel(Chain(3, 4), message_size=1, **options)
    with spy(dist, "all_reduce") as sent:
        ddp(start(rank)).backward()
    used = [call.kwargs["group"] for call in sent.call_args_list]
    assert used == [*groups, groups[0], own_group(None)]


def test_buffers_stay_and_unfrozen_parameters_join(rank):
    model = Chain(2, 4)
    model.register_buffer("own", start(rank).detach())
    model.layers[1].requires_grad_(False)
    ddp = DistributedDataParallel(model)
    assert isinstance(ddp, nn.parallel.DistributedDataParallel)
    ddp(start(rank)).backward()
    model.layers[1].requires_grad_(True)
    ddp(start(rank)).backward()
    assert first_grads(model) == [2 * mean_rank(), mean_rank()]
    assert ddp.state_dict()["module.own"] == rank


@pytest.mark.parametrize("compiled", ["the_module", "the_wrapper"])
def test_a_compiled_model_is_averaged(rank, compiled):
    model = Chain(2, 4)
    if compiled == "the_module":
        ddp = DistributedDataParallel(torch.compile(model, backend="eager"))
    else:
        ddp = torch.compile(DistributedDataParallel(model), backend="eager")
    ddp(start(rank)).backward()
    assert first_grads(model) == [mean_rank()] * 2


def test_a_copy_averages_its_own_gradients(rank):
    ddp = DistributedDataParallel(Chain(1, 4), gradient_average=False)
    for twin in (copy.deepcopy(ddp), pickle.loads(pickle.dumps(ddp))):
        twin(start(1)).backward()
        assert first_grads(twin.module) == [dist.get_world_size()]
    assert first_grads(ddp.module) == [None]


@needs_gloo
def test_sparse_gradients_are_averaged(rank):
    model = nn.ModuleList([nn.Embedding(4, 2, sparse=True), nn.Linear(1, 1)])
    ddp = DistributedDataParallel(model)
    loss = model[1](torch.ones(1)).sum() + (model[0](torch.tensor([1])).sum() if rank else 0)
    loss.backward()
    share = 1 - 1 / dist.get_world_size()
    assert ddp.module[0].weight.grad.to_dense()[:, 0].tolist() == [0, share, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared_param": True}, "shared_param"),
        ({"delay_allreduce": True, "num_allreduce_streams": 2}, "sends everything at once"),
        ({"delay_allreduce": True, "allreduce_trigger_params": []}, "sends everything at once"),
        ({"allreduce_trigger_params": [torch.ones(1)]}, "parameters of the module"),
        ({"message_size": 0}, "message_size"),
        ({"gradient_predivide_factor": -1}, "gradient_predivide_factor"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DistributedDataParallel(nn.Linear(1, 1), **options)


@pytest.mark.parametrize("size", [3])
@pytest.mark.parametrize("where", ["inside", "after", "after_deferred"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_reducer_works_inside_the_block_and_after_it(rank, opt_level, where):
    model = Net(rank)
    optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level=opt_level, defer_unscale="deferred" in where)
    reducer = Reducer(model)
    for step in range(4):
        optimizer.zero_grad()
        loss = model(seed(step, 0, rank), comes_and_goes(step, rank))
        with amp.scale_loss(loss * (math.inf if (step, rank) == (1, 0) else 1), optimizer) as x:
            x.backward()
            if where == "inside":
                reducer.reduce()
        if where != "inside":
            reducer.reduce()
        optimizer.step()
    assert_trained_like(model, Whole().train([0, 2, 3], idle=comes_and_goes))
    assert_same_everywhere(amp.state_dict())


def test_nested_tensors_of_any_dtype_and_layout_are_averaged_or_broadcast(rank):
    base = torch.arange(6.0, device=apex_adapt.device()).view(2, 3)
    tensors = [(base + rank).t(), (base + rank).half(), base[0, 0] + rank]
    Reducer([tensors[0], iter([tensors[1:]])]).reduce()
    expected = [base.t(), base.half(), base[0, 0]]
    torch.testing.assert_close(tensors, [x + mean_rank() for x in expected])
    tensors = [x + rank for x in expected]
    flat_dist_call(tensors, dist.broadcast, (0,))
    torch.testing.assert_close(tensors, expected)
