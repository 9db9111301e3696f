"""Buckets that go during backward, beside the script's own collectives."""

import copy
import gc
import pickle
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import apex_adapt
from apex_adapt import amp, parallel
from apex_adapt.combine import _own_group
from apex_adapt.combine._own_group import own_group
from tests.parallel.test_out_of_step import prepared
from tests.parallel.training import Chain, Net, needs_gloo, needs_peers, spy, start
from tests.parallel.world import ONLY_SIZE, World
from tests.training import backward

pytestmark = needs_peers

SCHEMES = ["apex", "combine_ddp", "sharded"]
WIDTH = 1 << 20  # of a bucket, so that a collective of the script's can be taken for one


def summed_in_backward(x, sums, group=None):
    """Backward all-reduces a tensor of fives as it reaches the result."""

    def all_reduce(_):
        sums.append(torch.full([WIDTH], 5.0, device=x.device))
        dist.all_reduce(sums[-1], group=group)

    y = x * 1
    y.register_hook(all_reduce)
    return y


def train_unevenly(rank, chain, optimizer, talks):
    """Rank 0 leaves out the layer of the first bucket. So its buckets wait, and rank 1's do not."""
    for talking in talks:
        optimizer.zero_grad()
        sums = []
        loss = summed_in_backward(start(1), sums) if talking else start(1)
        backward(loss + sum(layer[0] for layer in chain.layers[: None if rank else -1]), optimizer)
        assert [total.cpu().unique().tolist() for total in sums] == [[10]] * talking
        assert optimizer.clip_optimizer_grad_norm_fused(9, 1) == len(chain.layers) - 0.5
        optimizer.step()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_bucket_never_pairs_with_a_collective_that_comes_unannounced(rank, scheme):
    chain = Chain(2, WIDTH)
    _wrapper, optimizer = prepared(chain, scheme, opt_level="O0")
    train_unevenly(rank, chain, optimizer, [False, False, True, True])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_rank_waits_for_a_bucket_while_another_waits_in_the_scripts_collective(rank, scheme):
    chain = Chain(4, WIDTH)  # more buckets than a sharded optimizer has in flight
    _wrapper, optimizer = prepared(chain, scheme, opt_level="O0")
    train_unevenly(rank, chain, optimizer, [True] * 3)


def test_the_step_in_backward_sends_nothing_in_the_scripts_group(rank):
    chain = Chain(2, 4)
    _, optimizer = prepared(chain, "combine_ddp", opt_level="O0")
    optimizer.step_in_backward(bucket_cap_mb=0)
    with spy(dist, "all_reduce") as sent, amp.scale_loss(chain(start(1)), optimizer) as scaled:
        sent.reset_mock()
        scaled.backward()
        assert [call.kwargs["group"] for call in sent.call_args_list] == [own_group(None)] * 2


def test_a_communication_hook_that_uses_the_default_group_pairs_up_too(rank):
    chain = Chain(2, WIDTH)
    wrapper, optimizer = prepared(chain, "apex", opt_level="O0")
    wrapper.register_comm_hook(None, allreduce_hook)
    train_unevenly(rank, chain, optimizer, [False, False, True])


@pytest.mark.skipif(bool(ONLY_SIZE), reason="needs four ranks")
@pytest.mark.parametrize("size", [4])
def test_collectives_with_other_ranks_leave_the_shards_their_overlap(rank):
    shards = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    across = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    chain, gone = Chain(2, WIDTH), []
    optimizer = parallel.DistributedFusedAdam(
        chain.parameters(), process_group=shards, bucket_cap_mb=1
    )
    for _ in range(3):
        first = start(1)
        first.register_hook(lambda _: gone.append(chain.layers[1]._grad is None))
        chain(summed_in_backward(first, [], across)).backward()
        optimizer.step(), optimizer.zero_grad()
    assert gone == [False, True, True]


@pytest.mark.parametrize("size", [3])
def test_only_its_members_take_part_in_making_it_whatever_other_groups_they_have(rank):
    last = dist.get_world_size() - 1
    dist.new_group([0])
    source = dist.new_group([0, last], timeout=timedelta(seconds=77))
    if rank in (0, last):
        own, device = own_group(source), apex_adapt.device()
        assert own is not source
        assert own is own_group(source)
        assert dist.get_process_group_ranks(own) == [0, last]
        assert dist.get_backend(own) == dist.get_backend(source)
        assert own._get_backend(device).options._timeout == timedelta(seconds=77)
        total = torch.ones(1, device=device)
        dist.all_reduce(total, group=own)
        assert total.item() == 2
    dist.barrier(dist.new_group())  # The ranks still agree on the next group's name.


def test_every_scheme_and_every_copy_shares_one_group(rank):
    own_group(None)
    before = len(dist.distributed_c10d._world.pg_map)
    for scheme in SCHEMES:
        called, optimizer = prepared(Net(), scheme, opt_level="O0")
        backward(called(0), optimizer)
        amp.reset()
    wrapper = parallel.DistributedDataParallel(Net())
    wrapper(0).backward()
    for twin in (copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))):
        with spy(_own_group, "own_group") as asked:
            twin(0).backward()
        assert asked.called
    assert len(dist.distributed_c10d._world.pg_map) == before


def end_the_world(rank, scheme, store):
    called, optimizer = prepared(Net(), scheme, opt_level="O0")
    for world in range(2):
        backward(called(0), optimizer)
        optimizer.step(), optimizer.zero_grad()
        own = weakref.ref(own_group(None))
        dist.destroy_process_group()
        gc.collect()
        assert own() is None
        parallel.init_process_group(init_method=f"file://{store}{world}", rank=rank, world_size=2)


@needs_gloo
@pytest.mark.parametrize("scheme", ["combine_ddp", "sharded"])
def test_it_ends_with_the_world_and_the_next_world_gets_another(tmp_path, scheme):
    world = World(2, tmp_path)
    try:
        world.run(end_the_world, scheme=scheme, store=tmp_path / "next")
    finally:
        world.close()
