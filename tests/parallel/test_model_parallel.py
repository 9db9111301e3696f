"""Loss scaling on torch's pipeline and tensor parallelism, against one fp32 model on one rank."""

import contextlib
import copy
import io
import math
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import amp, optimizers
from apex_adapt.integrations import pipelining
from tests.parallel.training import needs_gloo, needs_peers
from tests.training import assert_identical, backward, initialize

if torch.__version__ < "2.7":
    pytest.skip("a schedule averages over microbatches from torch 2.7", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from examples import pipeline

pytestmark = [needs_peers, needs_gloo]

TINY = 2.0**-22  # gradients of this size vanish in fp16, unless the loss is scaled
MAX_NORM = 0.05 * TINY
SGD = {"lr": 2 / TINY, "momentum": 0.5}
SCALE = {"dynamic_init_scale": 1 / TINY, "verbosity": 0}


def layers(count):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(count)))
    return model.to(apex_adapt.device())


def batch(step):
    torch.manual_seed(step)
    return torch.randn(2, 8, 8).to(apex_adapt.device())


def tiny_loss(output, target):
    return nn.functional.mse_loss(output, target) * TINY


def fp32_step(model, optimizer, step):
    x, y = batch(step)
    optimizer.zero_grad()
    loss = tiny_loss(model(x), y)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    return loss.item(), norm.item()


def assert_moved_alike(actual, expected, start):
    for name, value in actual.items():
        moved = expected[name] - start[name]
        assert (value - expected[name]).norm() < 0.02 * moved.norm(), name


class Pipeline:
    def __init__(self, rank, kind, level):
        count = 4 if kind is ScheduleInterleaved1F1B else 2
        self.whole, parts, device = layers(count), layers(count), apex_adapt.device()
        indices = range(rank, count, 2)
        self.own = nn.ModuleDict({str(index): parts[index] for index in indices})
        self.optimizer = optimizers.FusedSGD(self.own.parameters(), **SGD)
        stages = [PipelineStage(parts[index], index, count, device) for index in indices]
        self.schedule = kind(stages if count == 4 else stages[0], 2, loss_fn=tiny_loss)
        pipelining.with_amp(self.schedule, self.optimizer, opt_level=level, **SCALE)

    def step(self, step):
        (x, y), losses = batch(step), []
        self.optimizer.zero_grad()
        self.schedule.step(*([] if dist.get_rank() else [x]), target=y, losses=losses)
        norm = pipelining.clip_grad_norm_(self.optimizer, MAX_NORM)
        self.optimizer.step()
        return [loss.item() for loss in losses], norm.item()


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [ScheduleGPipe, Schedule1F1B, ScheduleInterleaved1F1B])
def test_a_pipeline_in_fp16_follows_fp32(rank, kind, level):
    ours = Pipeline(rank, kind, level)
    start, seen = copy.deepcopy(ours.whole.state_dict()), set()
    linear = ours.own[str(rank)][0]
    linear.register_forward_hook(lambda _, x, y: seen.add(y.dtype))
    linear.weight.register_hook(
        lambda _: seen.add(torch.is_autocast_enabled(linear.weight.device.type))
    )
    oracle = torch.optim.SGD(ours.whole.parameters(), **SGD)
    for step in range(3):
        losses, norm = ours.step(step)
        with amp.disable_casts():
            expected_loss, expected_norm = fp32_step(ours.whole, oracle, step)
        assert norm / expected_norm == pytest.approx(1, rel=0.01)
        assert norm > MAX_NORM
        if rank == 1:
            assert sum(losses) / 2 / expected_loss == pytest.approx(1, rel=0.01)
    assert seen == {torch.float16, False}  # half in forward, and no casts in backward
    assert_moved_alike(ours.own.state_dict(), ours.whole.state_dict(), start)


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_overflow_on_one_stage_skips_all(rank, culprit):
    ours = Pipeline(rank, Schedule1F1B, "O2")
    ours.step(0)
    before = copy.deepcopy(ours.own.state_dict())
    factor = math.inf if rank == culprit else 1
    with ours.own[str(rank)][0].bias.register_hook(lambda grad: grad * factor):
        ours.step(1)
    assert amp.last_step_skipped(ours.optimizer)
    assert amp.get_loss_scale() == 0.5 / TINY
    assert_identical(ours.own.state_dict(), before)
    ours.step(2)
    assert not amp.last_step_skipped(ours.optimizer)


def test_a_schedule_evaluates_without_touching_the_scale(rank):
    ours, (x, y), losses = Pipeline(rank, ScheduleGPipe, "O1"), batch(0), []
    if not hasattr(ours.schedule, "eval"):  # it came with torch 2.9
        return
    state = amp.state_dict()
    ours.schedule.eval(*([] if rank else [x]), target=y, losses=losses)
    assert amp.state_dict() == state
    assert len(losses) == 2 * rank


def test_a_schedule_without_a_loss_or_with_amp_already_is_refused(rank):
    ours = Pipeline(rank, ScheduleGPipe, "O1")
    with pytest.raises(ValueError, match="call with_amp once"):
        pipelining.with_amp(ours.schedule, ours.optimizer)
    stage = PipelineStage(ours.whole[rank], rank, 2, apex_adapt.device())
    with pytest.raises(ValueError, match="given a loss_fn"):
        pipelining.with_amp(ScheduleGPipe(stage, 2), ours.optimizer)


def test_the_example_learns(rank):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        pipeline.train(apex_adapt.device(), steps=12)
    if rank == 1:
        losses = [float(loss) for loss in re.findall(r"  loss (\d\S+)", output.getvalue())]
        assert losses[-1] < 0.85 * losses[0]


def split_by_tensor():
    """The third layer is on every rank, whole."""
    whole, model = layers(3), layers(3)
    plan = {"0.0": ColwiseParallel(), "1.0": RowwiseParallel()}
    parallelize_module(model, init_device_mesh(apex_adapt.device().type, (2,)), plan)
    optimizer = optimizers.FusedSGD(model.parameters(), **SGD)
    initialize(model, optimizer, opt_level="O1", dynamic_init_scale=1 / TINY)
    return whole, model, optimizer


def tensor_parallel_step(model, optimizer, step):
    x, y = batch(step)
    optimizer.zero_grad()
    backward(tiny_loss(model(x), y), optimizer)
    norm = optimizer.clip_optimizer_grad_norm_fused(MAX_NORM)
    optimizer.step()
    return norm.item()


def gathered(model):
    state = model.state_dict().items()
    return {name: x.full_tensor() if isinstance(x, DTensor) else x.clone() for name, x in state}


def test_tensor_parallelism_in_fp16_follows_fp32(rank):
    whole, model, optimizer = split_by_tensor()
    start, oracle, seen = gathered(whole), torch.optim.SGD(whole.parameters(), **SGD), set()
    model[0].register_forward_hook(lambda _, x, y: seen.add(y.dtype))
    for step in range(3):
        norm = tensor_parallel_step(model, optimizer, step)
        with amp.disable_casts():
            assert norm / fp32_step(whole, oracle, step)[1] == pytest.approx(1, rel=0.01)
    assert seen == {torch.float16}
    assert_moved_alike(gathered(model), whole.state_dict(), start)


def test_an_overflow_in_one_ranks_shard_skips_all(rank):
    _, model, optimizer = split_by_tensor()
    before, factor = gathered(model), math.inf if rank else 1.0
    model[0][0].bias.register_hook(lambda grad: grad * factor)
    tensor_parallel_step(model, optimizer, 0)
    assert amp.last_step_skipped(optimizer)
    assert amp.get_loss_scale() == 0.5 / TINY
    assert_identical(gathered(model), before)
