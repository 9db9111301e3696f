"""Ranks that do not all do the same, and collectives that must still pair up."""

import math
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import amp, optimizers, parallel
from tests.parallel.training import (
    Chain,
    Net,
    Whole,
    assert_same_everywhere,
    assert_trained_like,
    needs_gloo,
    needs_peers,
    seed,
    start,
)
from tests.training import ADAM, backward, build, initialize

pytestmark = needs_peers

WRAPPERS = {"torch": nn.parallel.DistributedDataParallel, "apex": parallel.DistributedDataParallel}


def prepared(model, scheme, message_size=None, **options):
    """What to call, and its optimizer."""
    if scheme == "sharded":
        optimizer = parallel.DistributedFusedAdam(model.parameters(), **ADAM, bucket_cap_mb=1)
    else:
        optimizer = build("FusedAdam", model.parameters())
    initialize(model, optimizer, combine_ddp=scheme == "combine_ddp", **options)
    if scheme == "apex" and message_size:
        return parallel.DistributedDataParallel(model, message_size), optimizer
    return WRAPPERS[scheme](model) if scheme in WRAPPERS else model, optimizer


def uneven_loss(rank, first, second):
    """Rank 0 leaves a layer out, and reaches the two models in the other order."""
    terms = [lambda: first(start(1)), lambda: second.layers[0][0] * 2]
    terms = [*terms, lambda: second.layers[1][0] * 8] if rank else terms[::-1]
    return sum(term() for term in terms)


def test_two_wrappers_in_one_backward_send_in_one_order(rank):
    first, second = Chain(2, 16), Chain(2, 16)
    wrappers = [parallel.DistributedDataParallel(chain) for chain in (first, second)]
    for _ in range(3):
        first.zero_grad(), second.zero_grad()
        uneven_loss(rank, first, second).backward()
        grads = [weight.grad[0].item() for wrapper in wrappers for weight in wrapper.parameters()]
        assert grads == [1, 1, 2, 4]


def test_two_wrappers_that_have_trained_apart_may_meet_in_one_backward(rank):
    first, second = Chain(2, 16), Chain(2, 16)
    wrappers = [parallel.DistributedDataParallel(chain) for chain in (first, second)]
    for wrapper in wrappers:
        wrapper(start(1)).backward()
        wrapper.zero_grad()
    uneven_loss(rank, first, second).backward()
    grads = [weight.grad[0].item() for wrapper in wrappers for weight in wrapper.parameters()]
    assert grads == [1, 1, 2, 4]


def layers_of(chain, value, count=4):
    """Each of the first `count` layers gets the gradient `value`, in a nested pass of its own."""
    return chain(start(value), range(count))


def backward_in(how, loss, optimizers):
    if how == "no block":
        loss.backward()
    elif how == "nested blocks":
        with amp.scale_loss(loss, optimizers[0]), amp.scale_loss(loss, optimizers[-1]) as scaled:
            scaled.backward()
    else:
        backward(loss, optimizers[-1])


@pytest.mark.parametrize("uneven", [0, 1], ids=["the older uneven", "the newer uneven"])
@pytest.mark.parametrize(
    ("schemes", "how"),
    [
        ("apex apex", "no block"),
        ("sharded sharded", "no block"),
        ("combine_ddp apex", "no block"),
        ("sharded apex", "no block"),
        ("combine_ddp combine_ddp", "one block"),
        ("sharded sharded", "one block"),
        ("apex combine_ddp", "one block"),
        ("combine_ddp combine_ddp", "nested blocks"),
    ],
)
def test_models_that_first_meet_in_reentrant_checkpoints_get_their_own_sums(
    rank, schemes, how, uneven
):
    """No hook can see from a nested pass what else the outer one will reach."""
    chains, optimizers, wrappers = [Chain(4, 1 << 20), Chain(4, 1 << 20)], [], []
    for chain, scheme in zip(chains, schemes.split()):
        called, optimizer = prepared(chain, scheme, opt_level="O0", message_size=1)
        optimizers.append(optimizer), wrappers.append(called)
    for chain, optimizer in [*zip(chains, optimizers)] * 2:
        backward(layers_of(chain, 1), optimizer)
        optimizer.zero_grad()
    counts = [4 if rank or index != uneven else 3 for index in range(2)]
    backward_in(how, sum(map(layers_of, chains, (1, 16), counts)), optimizers)
    sums = [optimizer.clip_optimizer_grad_norm_fused(99, 1).item() for optimizer in optimizers]
    assert sums == ([4, 56] if uneven else [3.5, 64])


def test_a_model_that_a_pass_does_not_reach_leaves_another_its_overlap(rank):
    chains, gone = [Chain(2, 1 << 20), Chain(2, 1 << 20)], []
    sharded = [parallel.DistributedFusedAdam(x.parameters(), bucket_cap_mb=1) for x in chains]
    for chain, optimizer in [*zip(chains, sharded)] * 3:
        first = start(1)
        first.register_hook(lambda _, chain=chain: gone.append(chain.layers[1]._grad is None))
        chain(first).backward()
        optimizer.step(), optimizer.zero_grad()
    assert gone == [False, False, False, True, True, True]  # The third pass shows their order.


def test_two_optimizers_that_step_in_backward_send_in_one_order(rank):
    first, second = chains = Chain(2, 16), Chain(2, 16)
    both = [optimizers.FusedSGD(chain.parameters(), lr=1) for chain in chains]
    initialize(list(chains), both, opt_level="O0", combine_ddp=True)
    for optimizer in both:
        optimizer.step_in_backward(bucket_cap_mb=0)
    backward(first(start(1)) + (second(start(16)) if rank else 16 * second.layers[0][0]), both)
    for optimizer in both:
        optimizer.step()
    assert [[x[0].item() for x in chain.layers] for chain in chains] == [[0, 0], [-15, -7]]


def test_two_sharded_optimizers_in_one_backward_send_in_one_order(rank):
    first, second = Chain(2, 16), Chain(2, 16)
    sharded = [parallel.DistributedFusedAdam(chain.parameters()) for chain in (first, second)]
    for _ in range(3):
        uneven_loss(rank, first, second).backward()
        assert [optimizer.grad_norm(norm_type=1).item() for optimizer in sharded] == [2, 6]
        for optimizer in sharded:
            optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize("scheme", ["apex", "combine_ddp", "sharded"])
def test_buckets_keep_clear_of_a_batch_norms_collective(rank, scheme):
    heads, norm = Chain(2, 1 << 20), parallel.SyncBatchNorm(1).to(apex_adapt.device())
    _wrapper, optimizer = prepared(heads, scheme, opt_level="O0")
    for _ in range(3):
        optimizer.zero_grad()
        loss = norm(start(rank) * torch.ones(2, 1, device=apex_adapt.device())).sum()
        backward(loss + sum(head[0] for head in heads.layers[: rank + 1]), optimizer)
        assert optimizer.clip_optimizer_grad_norm_fused(9, 1) == 1.5
        optimizer.step()


@pytest.mark.parametrize("scheme", WRAPPERS)
def test_a_loss_that_is_only_ever_held_back_keeps_one_scale(rank, scheme):
    ddp, optimizer = prepared(Net(rank), scheme, num_losses=2)
    with ddp.no_sync():
        backward(ddp(0) * (math.inf if rank else 1), optimizer, loss_id=0)
    backward(ddp(1), optimizer, loss_id=1)
    optimizer.step()
    assert amp.last_step_skipped(optimizer)
    assert_same_everywhere(amp.state_dict())


def test_a_held_back_overflow_is_shared_when_another_model_moves_the_scale(rank):
    models = [Net(rank), Net(rank)]
    first, second = (build("FusedSGD", model.parameters()) for model in models)
    initialize(models, [first, second])
    held, sent = map(nn.parallel.DistributedDataParallel, models)
    with held.no_sync():
        backward(held(0) * (math.inf if rank else 1), first)
    backward(sent(0), second)
    second.step()
    assert_same_everywhere([amp.state_dict(), list(sent.parameters())])


@pytest.mark.parametrize("scheme", [*WRAPPERS, "combine_ddp", "sharded"])
def test_one_rank_alone_may_evaluate_and_move_the_model_and_back(rank, scheme):
    model = Net(rank)
    called, optimizer = prepared(model, scheme)
    for step in range(4):
        optimizer.zero_grad()
        backward(called(seed(step, 0, rank)), optimizer)
        optimizer.step()
        if rank == 0:
            with torch.no_grad():
                model(0)
            model._apply(torch.clone)  # what a trip to the host does
    assert_trained_like(model, Whole().train(range(4)))


@pytest.mark.parametrize("scheme", ["combine_ddp", "sharded"])
def test_a_step_sends_a_held_back_block_that_reached_nothing_on_one_rank(rank, scheme):
    chain, optimizer = prepared(Chain(1, 4), scheme, opt_level="O0")
    backward(chain(start(2), range(rank)) * 1, optimizer, delay_unscale=True)
    assert optimizer.clip_optimizer_grad_norm_fused(9) == 1


@needs_gloo
def test_a_rank_that_misses_a_backward_never_takes_gradients_for_weights(rank):
    model = Net()
    warm = parallel.DistributedFusedAdam(Net().parameters())
    warm.step(), dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=4))
    optimizer = parallel.DistributedFusedAdam(model.parameters(), process_group=group)
    with pytest.raises(RuntimeError, match="not at the same step"):
        optimizer.step() if rank else model(0).backward()
