"""No process group, ranks with different models, and ranks that die or stall."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import apex_adapt
from apex_adapt import parallel
from tests.parallel.training import SHAPES, Net, needs_gloo, needs_peers
from tests.parallel.world import World
from tests.training import backward, build, initialize


def with_combine_ddp(model):
    _, optimizer = initialize(model, build("FusedSGD", model.parameters()), combine_ddp=True)
    return lambda: backward(model(0), optimizer)


def with_the_wrapper(model):
    ddp = parallel.DistributedDataParallel(model)
    return lambda: ddp(0).backward()


def with_a_reducer(model):
    return parallel.Reducer(model).reduce


def with_shards(model, **options):
    optimizer = parallel.DistributedFusedAdam(model.parameters(), **options)
    return lambda: (model(0).backward(), optimizer.step(), optimizer.zero_grad())


SCHEMES = [with_combine_ddp, with_the_wrapper, with_a_reducer, with_shards]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


@each_scheme
def test_without_a_group_the_error_says_how_to_make_one(scheme):
    with pytest.raises(RuntimeError, match=r"needs a process group.*init_process_group"):
        scheme(Net())


def test_without_a_launcher_the_error_names_torchrun(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="torchrun"):
        parallel.init_process_group()
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("variables", "options", "index"),
    [({"RANK": "6", "LOCAL_RANK": "1"}, {}, 1), ({"RANK": "6"}, {}, 2), ({}, {"rank": 3}, 3)],
)
def test_each_rank_takes_its_own_device_whatever_started_it(variables, options, index):
    driver = mock.Mock(device_count=lambda: 4)
    with mock.patch.dict(os.environ, variables, clear=True), mock.patch.object(
        parallel._group, "device", return_value=torch.device("cuda")
    ), mock.patch.object(torch, "cuda", driver), mock.patch.object(dist, "init_process_group"):
        own = parallel.init_process_group("gloo", **options)
    assert own == torch.device("cuda", index)
    driver.set_device.assert_called_once_with(own)


def test_an_existing_group_is_kept_unless_that_would_ignore_an_argument(rank):
    assert parallel.init_process_group().type == apex_adapt.device().type
    with pytest.raises(RuntimeError, match="exists already"):
        parallel.init_process_group(rank=rank)


@needs_peers
@pytest.mark.parametrize("size", [3])
@each_scheme
def test_every_rank_is_told_how_the_models_differ(rank, scheme):
    last = dist.get_world_size() - 1
    differences = [
        (lambda: Net(shapes=[(70,), (7, 5), *SHAPES[2:]]), r"number 1 .* \(7, 5\)"),
        (lambda: Net(shapes=SHAPES[:4]), "number 4 .* missing"),
        (lambda: Net().double(), "number 0 .*float64"),
    ]
    for other, message in differences:
        with pytest.raises(RuntimeError, match=f"different models.*{message}.* on rank {last}"):
            scheme(other() if rank == last else Net())


def with_sync_batchnorm(model):
    return lambda: parallel.SyncBatchNorm(2)(torch.ones(3, 2))


def with_shards_and_little_patience(model):
    with_shards(Net())()  # so that nothing slow is left to load
    dist.barrier()
    return with_shards(model, process_group=dist.new_group(timeout=timedelta(seconds=4)))


def lose_a_rank(rank, scheme):
    iterate = scheme(Net())
    iterate(), iterate()
    if rank == 1:
        time.sleep(600 if scheme is with_shards_and_little_patience else 0)
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"rank 0 could not exchange .* probably died"):
        iterate()


@needs_gloo
@pytest.mark.parametrize("scheme", [*SCHEMES, with_sync_batchnorm, with_shards_and_little_patience])
def test_the_survivor_gets_an_error(tmp_path, scheme):
    world = World(2, tmp_path)
    try:
        world.run(lose_a_rank, awaited=[0], scheme=scheme)
    finally:
        world.close()
