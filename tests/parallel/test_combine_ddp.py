import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import amp
from apex_adapt.combine import is_combined_tensor_valid
from tests.parallel.training import (
    Chain,
    Net,
    Whole,
    assert_same_everywhere,
    assert_trained_like,
    comes_and_goes,
    counted_collectives,
    needs_peers,
    on_2_and_3,
    seed,
    spy,
    start,
    train_with_an_overflow,
    use_profile_keys,
)
from tests.training import backward, build, initialize

MILLION = 1 << 20


def prepared(model, name="FusedAdam", **options):
    return initialize(model, build(name, model.parameters()), combine_ddp=True, **options)


@on_2_and_3
@pytest.mark.parametrize("mode", ["plain", "delay", "defer", "persistent", "stock"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_ranks_average_skip_together_and_never_drift(rank, opt_level, mode):
    use_profile_keys(combine={"persistent": mode == "persistent"})
    name, whole = "AdamW" if mode == "stock" else "FusedAdam", Whole()
    options = {"opt_level": opt_level, "defer_unscale": mode == "defer", "scale_window": 4}
    model, optimizer = prepared(Net(rank), name, **options)
    how = {"delay": mode == "delay", "idle": comes_and_goes, "max_norm": 2}
    train_with_an_overflow(model, optimizer, whole, **how)
    assert_trained_like(model, whole)


@pytest.mark.parametrize("options", [{"opt_level": "O0"}, {"opt_level": "O1", "loss_scale": 1}])
def test_a_scale_of_one_and_a_backward_outside_a_block_are_averaged_too(rank, options):
    model, optimizer = prepared(Net(rank), **options)
    for step in range(4):
        optimizer.zero_grad()
        loss = model(seed(step, 0, rank))
        loss.backward() if step % 2 else backward(loss, optimizer)
        optimizer.step()
    assert_trained_like(model, Whole().train(range(4)))


@pytest.mark.parametrize("persistent", [False, True])
def test_fp32_batch_norms_and_half_weights_end_up_in_the_combined_buffers(rank, persistent):
    use_profile_keys(combine={"persistent": persistent})
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    model, optimizer = prepared(model.to(apex_adapt.device()), opt_level="O2")
    for _ in range(3):
        optimizer.zero_grad()
        backward(model(torch.randn(6, 4).to(apex_adapt.device())).square().mean(), optimizer)
        halves, singles = optimizer.get_optimizer_combined_grads()
        assert is_combined_tensor_valid(halves, [p.grad for p in model[0].parameters()])
        assert is_combined_tensor_valid(singles, [p.grad for p in model[1].parameters()])
        assert_same_everywhere([halves, singles])
        optimizer.step()
    assert_same_everywhere(list(amp.master_params(optimizer)))


@pytest.mark.parametrize(("count", "pieces", "early"), [(1, 1, 0), (2, 2, 1), (64, 4, 3)])
def test_pieces_go_during_backward_and_are_never_small(rank, count, pieces, early):
    model, optimizer = prepared(Chain(4, MILLION), "FusedSGD", ddp_replica_count=count)
    backward(model(start(rank)), optimizer)
    optimizer.zero_grad()
    with spy(dist, "all_reduce") as sent:
        before_the_last_gradient = []
        model.layers[0].register_hook(lambda _: before_the_last_gradient.append(sent.call_count))
        backward(model(start(rank)), optimizer)
    assert before_the_last_gradient == [early]
    assert sent.call_count == pieces + 1  # and the roll call
    mean = (dist.get_world_size() - 1) / 2
    assert [weight.grad[0].item() for weight in model.layers] == [mean] * 4


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_the_number_of_collectives_does_not_grow_with_the_tensors(rank, opt_level):
    def count(tensors):
        model, optimizer = prepared(Chain(tensors, 2400 // tensors), opt_level=opt_level)
        backward(model(start(0)), optimizer)
        with counted_collectives() as counts:
            backward(model(start(0)), optimizer)
            optimizer.step()
        return sum(counts.values())

    assert 1 < count(300) == count(2) <= 5


def test_a_gradient_may_arrive_in_parts_but_not_in_more_than_before(rank):
    model, optimizer = prepared(Chain(2, MILLION), "FusedSGD")
    for _ in range(2):
        optimizer.zero_grad()
        backward(model(start(rank), [1, 0, 1]), optimizer)
        assert model.layers[1].grad[0] == dist.get_world_size() - 1
    with pytest.raises(RuntimeError, match="ddp_replica_count=1"):
        backward(model(start(rank), [1, 1, 0, 1]), optimizer)


@on_2_and_3
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_large_gradients_accumulate_and_outlast_an_exception(rank, opt_level):
    shapes = [(70,), (3, 50_000), (), (0,), (140_001,)]
    model, optimizer = prepared(Net(rank, shapes), opt_level=opt_level)
    whole = Whole(shapes=shapes)
    backward(model(0), optimizer), optimizer.zero_grad()
    with pytest.raises(KeyError), amp.scale_loss(model(seed(0, 0, rank)), optimizer) as scaled:
        scaled.backward(), {}["missing"]
    with pytest.raises(RuntimeError, match="before its gradients had been averaged"):
        optimizer.step()
    backward(model(seed(0, 1, rank)), optimizer)
    optimizer.step(), whole.train([0], micros=2)
    train_with_an_overflow(model, optimizer, whole, idle=comes_and_goes)
    assert_trained_like(model, whole)


def test_two_optimizers_and_parameters_that_are_added_or_unfrozen(rank):
    model, whole = Net(rank), Whole()
    late, extra = model.weights[1].requires_grad_(False), nn.Parameter(start(rank).detach())
    first, second = (build("FusedAdam", part) for part in (model.weights[:2], model.weights[2:]))
    initialize(model, [first, second], opt_level="O2", combine_ddp=True)
    for step in range(3):
        model.zero_grad()
        backward(model(seed(step, 0, rank)) + extra * rank, [first, second])
        first.step(), second.step()
        whole.train([step], idle=lambda step, rank: () if step else (1,))
        if step == 0:
            late.requires_grad_(True)
            second.add_param_group({"params": [extra]})
        extra.grad = None
    assert_trained_like(model, whole)
    assert_same_everywhere(extra)


@needs_peers
def test_a_wrapper_as_well_is_refused_in_either_order(rank):
    wrapper = nn.parallel.DistributedDataParallel(Net())
    with pytest.raises(RuntimeError, match="only one of them"):
        prepared(wrapper.module)
    model, optimizer = prepared(Net())
    wrapper = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="only one of them"):
        backward(wrapper(0), optimizer)


def test_a_sparse_gradient_is_refused(rank):
    model, optimizer = prepared(nn.Embedding(4, 2, sparse=True).to(apex_adapt.device()))
    with pytest.raises(RuntimeError, match="cannot average a sparse"):
        backward(model(torch.tensor([1], device=apex_adapt.device())).sum(), optimizer)
