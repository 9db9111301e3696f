"""amp with torch's own wrapper."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import apex_adapt
from apex_adapt import amp
from apex_adapt.dispatch._runtime import runtime
from tests.parallel.training import (
    Net,
    Whole,
    assert_same_everywhere,
    assert_trained_like,
    comes_and_goes,
    needs_peers,
    on_2_and_3,
    seed,
    train_with_an_overflow,
)
from tests.training import ADAM, assert_identical, backward, build, initialize

MODES = ["plain", "combined", "delay", "defer", "bucket_view", "defer_bucket_view"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("opt_level", "initialized"),
    [("O1", "first"), ("O2", "first"), ("O2", "inside_the_wrapper"), ("O2", "as_the_wrapper")],
)
def test_ranks_average_skip_together_and_never_drift(rank, opt_level, initialized, mode):
    model, whole = Net(rank), Whole("FusedSGD")
    optimizer = build("FusedSGD", model.parameters())
    options = {"opt_level": opt_level, "combine_grad": mode != "plain", "scale_window": 3}
    options["defer_unscale"] = mode.startswith("defer")
    if initialized == "first":
        initialize(model, optimizer, **options)
        backward(model(0), optimizer, delay_unscale=True)  # a warm-up, before the wrapper
        optimizer.zero_grad()
    ddp = DistributedDataParallel(model, gradient_as_bucket_view="bucket_view" in mode)
    if initialized != "first":
        initialize(ddp if initialized == "as_the_wrapper" else model, optimizer, **options)
    train_with_an_overflow(ddp, optimizer, whole, hold=ddp.no_sync, delay=mode == "delay")
    assert_trained_like(model, whole)


@pytest.mark.parametrize("size", [3])
@pytest.mark.parametrize("mode", ["plain", "combined", "defer_bucket_view"])
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_unused_parameters_are_averaged_or_left_alone(rank, opt_level, held, mode):
    model, whole = Net(rank), Whole()
    optimizer = build("FusedAdam", model.parameters())
    options = {"combine_grad": mode != "plain", "defer_unscale": "defer" in mode}
    initialize(model, optimizer, opt_level=opt_level, **options)
    ddp = DistributedDataParallel(
        model, find_unused_parameters=True, gradient_as_bucket_view="bucket_view" in mode
    )
    hold = {"hold": ddp.no_sync} if held else {}
    train_with_an_overflow(ddp, optimizer, whole, idle=comes_and_goes, max_norm=2, **hold)
    assert_trained_like(model, whole)


@on_2_and_3
@pytest.mark.parametrize("combine_grad", [False, True])
@pytest.mark.parametrize("opt_level", ["O0", "O3"])
def test_the_baseline_levels_average_too(rank, opt_level, combine_grad):
    model = Net(rank)
    optimizer = build("AdamW", model.parameters())
    ddp = DistributedDataParallel(model)
    initialize(model, optimizer, opt_level=opt_level, combine_grad=combine_grad)
    for step in range(3):
        optimizer.zero_grad()
        backward(ddp(seed(step, 0, rank)), optimizer)
        optimizer.step()
    assert_same_everywhere(list(model.parameters()))
    expected = Whole().train(range(3)).model.state_dict()
    tolerance = {"rtol": 5e-3, "atol": 5e-3} if opt_level == "O3" else {}
    torch.testing.assert_close(model.state_dict(), expected, **tolerance)


def wrapped(rank, **options):
    model = Net(rank)
    optimizer = build("FusedSGD", model.parameters())
    initialize(model, optimizer, **options)
    return DistributedDataParallel(model), optimizer


def test_an_overflow_that_shows_only_in_one_status_register_skips_everywhere(rank):
    register = []

    def take_overflow_status(found_inf):
        if register:
            found_inf.fill_(register.pop())

    with mock.patch.object(runtime(), "saturates", True), mock.patch.object(
        runtime().backend, "take_overflow_status", take_overflow_status
    ):
        ddp, optimizer = wrapped(rank, opt_level="O2")
        for step in range(3):
            optimizer.zero_grad()
            loss = ddp(seed(step, 0, rank))
            register.extend([1] if (step, rank) == (1, 0) else [])
            backward(loss, optimizer)
            optimizer.step()
            assert amp.last_step_skipped(optimizer) == (step == 1)
    assert amp.get_loss_scale() == 64
    assert_trained_like(ddp.module, Whole("FusedSGD").train([0, 2]))


def test_an_overflow_in_a_parameter_outside_the_wrapper_skips_everywhere(rank):
    ddp, optimizer = wrapped(rank)
    own = torch.ones(3, device=apex_adapt.device(), requires_grad=True)
    optimizer.add_param_group({"params": [own]})
    backward(ddp(rank) + own.sum() * (1 if rank else math.inf), optimizer)
    optimizer.step()
    assert amp.last_step_skipped(optimizer)


@pytest.mark.filterwarnings("ignore:gradients are still inf")
@needs_peers
def test_a_loss_that_is_nan_on_one_rank_stops_all_scales_at_one_floor(rank):
    ddp, optimizer = wrapped(rank, dynamic_init_scale=4)
    for step in range(5):
        optimizer.zero_grad()
        backward(ddp(step) * (1 if rank else math.nan), optimizer)
        optimizer.step()
    assert amp.get_loss_scale() == 1


def test_an_overflow_that_is_discarded_before_it_is_sent_skips_nothing(rank):
    ddp, optimizer = wrapped(rank)
    with ddp.no_sync():
        backward(ddp(0) * (math.inf if rank else 1), optimizer)
    optimizer.zero_grad()
    backward(ddp(seed(0, 0, rank)), optimizer)
    optimizer.step()
    assert_trained_like(ddp.module, Whole("FusedSGD").train([0]))


def test_masters_that_join_the_optimizer_later_are_made_equal_too(rank):
    model = Net(rank)
    optimizer = build("FusedSGD", model.weights[1:].parameters())
    initialize(model, optimizer, opt_level="O2")
    ddp = DistributedDataParallel(model)
    for step in range(2):
        model.zero_grad()
        backward(ddp(seed(step, 0, rank)), optimizer)
        optimizer.step()
        if step == 0:
            optimizer.add_param_group({"params": [model.weights[0]]})
    assert_same_everywhere(dict(model.state_dict()))


@pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript)")  # from importing the class
def test_zero_redundancy_trains_at_o1_and_is_refused_masters(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Net(rank)
    ddp = DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(list(model.parameters()), torch.optim.AdamW, **ADAM)
    with pytest.raises(ValueError, match="master weights would never reach"):
        initialize(model, optimizer, opt_level="O2")
    initialize(model, optimizer, opt_level="O1")
    whole = Whole()
    train_with_an_overflow(ddp, optimizer, whole)
    assert_trained_like(model, whole)


def test_a_wrapper_with_a_gradient_buffer_of_its_own_is_refused(rank):
    model = Net()
    ddp = DistributedDataParallel(
        model,
        delay_all_reduce_named_params=[("weights.0", model.weights[0])],
        param_to_hook_all_reduce=model.weights[0],
    )
    with pytest.raises(RuntimeError, match="delay_all_reduce_named_params"):
        initialize(ddp, opt_level="O2")


def test_a_wrapper_that_cannot_be_rebuilt_is_refused(rank):
    def wrapped(model):
        ddp = DistributedDataParallel(model)
        ddp.register_comm_hook(None, allreduce_hook)
        return ddp

    model = Net()
    with pytest.raises(RuntimeError, match="before wrapping"):
        initialize(wrapped(model), opt_level="O2")
    ddp = wrapped(initialize(Net(), opt_level="O2"))
    amp.reset()
    with pytest.raises(RuntimeError, match="Wrap its `module` again"):
        ddp(0)
    assert ddp.module.weights[0].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")  # torch 2.4's writer uses it
@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_o2_resumes_exactly_from_a_distributed_checkpoint_of_its_own_state(rank, tmp_path, name):
    def trained(steps):
        model = Net(rank)
        model, optimizer = initialize(model, build(name, model.parameters()), opt_level="O2")
        ddp = DistributedDataParallel(model)
        train(ddp, optimizer, steps)
        return ddp, optimizer

    def train(ddp, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            backward(ddp(seed(step, 0, rank)), optimizer)
            optimizer.step()

    def state(ddp, optimizer):
        return {"model": ddp.state_dict(), "optimizer": optimizer.state_dict()}

    original, resumed = trained(range(3)), trained([7])
    dcp.save(state(*original), checkpoint_id=tmp_path)
    loaded = state(*resumed)
    dcp.load(loaded, checkpoint_id=tmp_path)
    for target, part in zip(resumed, loaded.values()):
        target.load_state_dict(part)
    train(*original, [3, 4]), train(*resumed, [3, 4])
    assert_identical(state(*resumed), state(*original))
