import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import amp, optimizers
from apex_adapt.parallel import LARC, DistributedFusedAdam, DistributedFusedLAMB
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
)
from tests.training import ADAM, assert_identical, backward, build, initialize

LAMB = {**ADAM, "max_grad_norm": 3.0, "grad_averaging": False}
SMALL = 200 / 2**20  # a bucket_cap_mb that makes several buckets


def adam(params, **options):
    return DistributedFusedAdam(params, **{**ADAM, "bucket_cap_mb": SMALL, **options})


def lamb(params, **options):
    return DistributedFusedLAMB(params, **{**LAMB, "bucket_cap_mb": SMALL, **options})


def whole_for(make):
    """FusedLAMB is itself checked against independent oracles, in tests/optimizers."""
    return Whole(optimizer=(lambda p: optimizers.FusedLAMB(p, **LAMB)) if make is lamb else None)


def train(model, optimizer, steps, idle=lambda step, rank: ()):
    """Every world size trains on the same six batches."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in steps:
        model.zero_grad()
        loss = sum(model(seed(step, 0, r), idle(step, r)) for r in range(rank, 6, ranks))
        loss = loss * ranks / 6
        backward(loss, optimizer) if hasattr(optimizer, "_amp_stash") else loss.backward()
        optimizer.step()


def assert_masters_like(model, optimizer, whole):
    assert_same_everywhere(list(model.parameters()))
    state = optimizer.state_dict()["state"]
    for index, (weight, expected) in enumerate(zip(model.parameters(), whole.model.parameters())):
        master = state.get(index, {}).get("master_param", weight).to(weight.device)
        torch.testing.assert_close(master, expected)
        assert torch.equal(weight, master.to(weight.dtype))


@pytest.mark.parametrize("mode", ["each", "no_sync", "delay", "defer"])
@pytest.mark.parametrize(
    ("size", "make", "opt_level"),
    [(2, adam, "O1"), (3, adam, "O2"), (3, lamb, "O1"), (2, lamb, "O2")],
)
def test_under_amp_ranks_match_one_process_and_skip_together(rank, make, opt_level, mode):
    model, whole = Net(rank), whole_for(make)
    optimizer = make(model.parameters())
    options = {"defer_unscale": mode == "defer", "scale_window": 4, "combine_grad": True}
    initialize(model, optimizer, opt_level=opt_level, **options)
    hold = {"hold": optimizer.no_sync} if mode in ("no_sync", "defer") else {}
    how = {"delay": mode == "delay", "idle": comes_and_goes, "max_norm": 5, **hold}
    train_with_an_overflow(model, optimizer, whole, **how)
    assert_masters_like(model, optimizer, whole)
    assert all(weight._grad is None for weight in model.parameters())


@on_2_and_3
@pytest.mark.parametrize("options", [{}, {"overlap_grad_sync": False}, {"pipeline_size": 1}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_without_amp_backward_accumulates_with_and_without_no_sync(rank, dtype, options):
    model, whole = Net(rank), Whole()
    optimizer = adam(model.parameters(), **options)
    model.to(dtype)
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 1, 0.7) for o in (optimizer, whole.optimizer)]
    for step in range(4):
        for micro in range(3):
            with optimizer.no_sync() if (step + micro) % 3 == 0 else contextlib.nullcontext():
                model(seed(step, micro, rank), comes_and_goes(step, rank)).backward()
        whole.backward(step, micros=3, idle=comes_and_goes)
        torch.testing.assert_close(optimizer.grad_norm(), whole.clip(math.inf))
        torch.testing.assert_close(optimizer.clip_grad_norm(4), whole.clip(4))
        for each in (optimizer, whole.optimizer, *schedulers):
            each.step()
        model.zero_grad()
    assert_masters_like(model, optimizer, whole)


def test_a_step_after_only_no_sync_blocks_sends_and_checks_the_gradients(rank):
    model = Net(rank)
    model, optimizer = initialize(model, adam(model.parameters()))
    for step in range(3):
        with optimizer.no_sync():
            loss = model(seed(step, 0, rank)) * (math.inf if (step, rank) == (1, 0) else 1)
            backward(loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
    backward(model(seed(3, 0, rank)), optimizer, delay_unscale=True)
    optimizer.step()
    assert_trained_like(model, Whole().train([0, 2, 3]))


@pytest.mark.parametrize("under_amp", [False, True])
def test_gradients_that_are_away_refuse_to_be_read_or_cleared(rank, under_amp):
    model = Net(rank)
    optimizer = adam(model.parameters())
    initialize(model, optimizer, opt_level="O2", enabled=under_amp)
    backward(model(seed(0, 0, rank)), optimizer)
    with pytest.raises(RuntimeError, match=r"clip_grad_norm\(\)"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match=r"zero_grad\(\)"):
        model.weights[0].grad = None
    optimizer.step()
    model.weights[0].grad = None
    assert model.weights[0].grad is None


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")
@pytest.mark.parametrize("clips", [False, True])
def test_grad_scaler_unscales_once_and_skips_everywhere(rank, clips):
    model, whole = Net(rank), Whole()
    optimizer, scaler = adam(model.parameters()), torch.amp.GradScaler(apex_adapt.device().type)
    for step in range(3):
        loss = model(seed(step, 0, rank))
        if (step, rank) == (1, 0):
            loss = loss + model.weights[0][0] * math.inf
        scaler.scale(loss).backward()
        whole.backward(step)
        if clips:
            optimizer.unscale_grads(grad_scaler=scaler)
            optimizer.clip_grad_norm(2), whole.clip(2)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        if step != 1:
            whole.optimizer.step()
    assert scaler.get_scale() == 2**15
    assert_trained_like(model, whole)
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="unscale_grads"):
        scaler.unscale_(optimizer)


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
def test_it_may_come_after_the_cast_and_outlive_amp(rank, half_dtype):
    model = initialize(Net(), opt_level="O2", half_dtype=half_dtype)
    whole = Whole()
    whole.model.load_state_dict(model.state_dict())
    optimizer = adam(model.parameters())
    backward(model(seed(0, 0, rank)), optimizer)
    optimizer.step()
    assert_masters_like(model, optimizer, whole.train([0]))
    amp.reset()
    train(model, optimizer, [1])
    assert_trained_like(model, whole.train([1], ranks=6))


def test_lambs_own_interface(rank):
    model, whole = Net(rank), whole_for(lamb)
    optimizer = lamb(model.parameters())
    optimizer.set_global_scale(torch.tensor([64.0], device=apex_adapt.device()))
    for step in range(3):
        for micro in range(2):
            optimizer.set_is_accumulation_step(micro == 0)
            (model(seed(step, micro, rank)) * (math.inf if step == 1 else 64)).backward()
            assert (model.weights[0]._grad is None) == (micro == 1)
        optimizer.complete_reductions()
        if step != 1:
            whole.backward(step, micros=2)
            torch.testing.assert_close(optimizer.L2_grad_norm, 64 * whole.clip(math.inf))
            whole.optimizer.step()
        optimizer.step(), optimizer.zero_grad()
    assert_trained_like(model, whole)


def saved(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict(), amp.state_dict()])


@pytest.mark.parametrize("order", ["before_initialize", "model_first", "optimizer_first"])
@pytest.mark.parametrize(("make", "opt_level"), [(adam, "O1"), (adam, "O2"), (lamb, "O2")])
def test_resuming_is_exact(rank, make, opt_level, order):
    model = Net(rank)
    model, optimizer = initialize(model, make(model.parameters()), opt_level=opt_level)
    train(model, optimizer, range(3), comes_and_goes)
    states = saved(model, optimizer)
    train(model, optimizer, range(3, 6), comes_and_goes)
    expected = saved(model, optimizer)
    amp.reset()

    model = Net(5)
    optimizer = make(model.parameters(), lr=1.0)
    if order != "before_initialize":
        initialize(model, optimizer, opt_level=opt_level)
    loads = list(zip((model, optimizer, amp), states))
    for target, state in reversed(loads) if order == "optimizer_first" else loads:
        target.load_state_dict(state)
    initialize(model, optimizer, opt_level=opt_level)
    train(model, optimizer, range(3, 6), comes_and_goes)
    assert_identical(saved(model, optimizer), expected)


def continue_from_file(rank, path, steps, sharded, order=1):
    model = Net()
    optimizer = adam(model.parameters()) if sharded else build("FusedAdam", model.parameters())
    initialize(model, optimizer, opt_level="O2", combine_ddp=not sharded or None)
    if steps[0]:
        states = torch.load(path, weights_only=True)
        for target, state in list(zip((model, optimizer), states))[::order]:
            target.load_state_dict(state)
    train(model, optimizer, steps, comes_and_goes)
    assert_masters_like(model, optimizer, whole_after(steps)) if sharded else None
    states = [model.state_dict(), optimizer.state_dict()]
    dist.barrier()
    if rank == 0:
        torch.save(states, path)


def whole_after(steps):
    return Whole().train(range(steps[-1] + 1), ranks=6, idle=comes_and_goes)


@needs_peers
@pytest.mark.parametrize("order", [1, -1], ids=["model_first", "optimizer_first"])
def test_a_checkpoint_moves_between_world_sizes_and_to_the_unsharded_optimizer(
    worlds, tmp_path, order
):
    path = tmp_path / "checkpoint.pt"
    worlds(2).run(continue_from_file, path=path, steps=[0, 1], sharded=True)
    worlds(3).run(continue_from_file, path=path, steps=[2, 3], sharded=True)
    worlds(2).run(continue_from_file, path=path, steps=[4, 5], sharded=False, order=order)
    torch.testing.assert_close(torch.load(path)[0], whole_after([5]).model.state_dict())


@pytest.mark.parametrize("layout", ["torch", "apex"])
def test_it_trades_state_with_torch_whatever_the_memory_format(rank, layout):
    shapes = [(3, 4, 2, 5), (7,)]
    model, whole = Net(shapes=shapes), Whole(shapes=shapes).train(range(2), ranks=6)
    model.to(memory_format=torch.channels_last).load_state_dict(whole.model.state_dict())
    optimizer, state = adam(model.parameters()), copy.deepcopy(whole.optimizer.state_dict())
    if layout == "apex":
        for entry, weight in zip(state["state"].values(), model.parameters()):
            entry["param"] = weight.detach().clone()
            del entry["step"]
        state["state"]["step"], state["format"] = 2, 2
    optimizer.load_state_dict(state)
    train(model, optimizer, [2])
    whole.train([2], ranks=6)
    state = optimizer.state_dict()
    torch.testing.assert_close(
        state["state"], whole.optimizer.state_dict()["state"], check_device=False
    )
    whole.optimizer.load_state_dict(state)
    train(model, optimizer, [3])
    assert_trained_like(model, whole.train([3], ranks=6))
    assert (optimizer.state_dict(gather_on_root=True) is None) == (rank > 0)


@on_2_and_3
def test_parameters_may_be_added_unfrozen_rewritten_and_moved(rank):
    def history(model, make, loss):
        first, late, added = model.weights[0], model.weights[1], model.weights[4]
        late.requires_grad_(False), added.requires_grad_(False)
        optimizer = make([first, late])
        for step in range(5):
            loss(model, step).backward()
            if step == 1:  # between backward and step
                optimizer.add_param_group({"params": [added.requires_grad_()], "lr": 0.1})
            optimizer.step()
            model.zero_grad()
            late.requires_grad_(step in (0, 1, 3))
            first.data = first.data * 0.5

    ranks, model, whole = dist.get_world_size(), Net(rank), Whole()
    history(model, adam, lambda net, step: net(seed(step, 0, rank)))
    history(
        whole.model,
        lambda params: torch.optim.AdamW(params, **ADAM),
        lambda net, step: sum(net(seed(step, 0, r)) for r in range(ranks)) / ranks,
    )
    assert_trained_like(model, whole)


@on_2_and_3
def test_each_rank_keeps_its_share_of_the_state_and_amp_keeps_no_masters(rank):
    model = Net(shapes=[(5000,), (30, 40), (7,), (3000,)])
    total = sum(weight.numel() for weight in model.parameters())
    originals = [weight.untyped_storage()._weak_ref() for weight in model.parameters()]
    optimizer = adam(model.parameters(), bucket_cap_mb=0.01)
    initialize(model, optimizer, opt_level="O2")
    train(model, optimizer, [0])
    values = (x for entry in optimizer.state.values() for x in entry.values())
    own = sum(x.untyped_storage().nbytes() for x in values)
    assert own == pytest.approx(12 * total / dist.get_world_size(), rel=0.05)
    assert all(map(torch.UntypedStorage._expired, originals))


def test_the_number_of_collectives_does_not_grow_with_the_tensors(rank):
    def count(tensors):
        model = Chain(tensors, 2400 // tensors)
        optimizer = lamb(model.parameters(), bucket_cap_mb=1)
        model(start(1)).backward()
        with counted_collectives() as counts:
            model(start(1)).backward()
            optimizer.step()
        return sum(counts.values())

    assert 3 < count(300) == count(2) <= 7  # gradients, weights, the used parameters and two norms


@on_2_and_3
def test_large_tensors_arrive_whole(rank):
    shapes = [(3, 40_000), (5,), (2, 50_001)]
    model = Net(rank, shapes)
    optimizer = adam(model.parameters(), bucket_cap_mb=100)
    versions = [weight._version for weight in model.parameters()]
    train(model, optimizer, range(2))
    assert_trained_like(model, Whole(shapes=shapes).train(range(2), ranks=6))
    assert all(weight._version > old for weight, old in zip(model.parameters(), versions))


@pytest.mark.parametrize("overlaps", [True, False])
def test_gradients_leave_the_model_during_backward_also_under_checkpoints(rank, overlaps):
    model = Chain(3, 64)
    optimizer = adam(model.parameters(), overlap_grad_sync=overlaps, average_grad_sync=False)
    model(start(1), [0, 2, 1, 2]).backward()
    gone = []
    model.layers[0].register_hook(lambda _: gone.append(model.layers[2]._grad is None))
    with spy(dist, "all_reduce") as roll_calls:
        model(start(1), [0, 2, 1, 2]).backward()
    assert (gone, roll_calls.call_count) == ([overlaps], 1)
    assert optimizer.grad_norm(norm_type=math.inf) == 4 * dist.get_world_size()


@needs_peers
def test_redundant_ranks_each_keep_a_copy(rank):
    alone = [dist.new_group([r]) for r in range(dist.get_world_size())][rank]
    model, whole = Net(rank), Whole()
    groups = {"distributed_process_group": alone, "redundant_process_group": dist.group.WORLD}
    model, optimizer = initialize(model, adam(model.parameters(), **groups))
    train_with_an_overflow(model, optimizer, whole, idle=comes_and_goes, max_norm=5)
    assert_trained_like(model, whole)
    assert sum(entry["exp_avg"].numel() for entry in optimizer.state.values()) == 139
    with pytest.raises(ValueError, match="which is not distributed_process_group's 1 times"):
        adam(model.parameters(), distributed_process_group=alone)


def test_a_narrow_sync_dtype_rounds_the_gradients_and_masters_can_be_left_out(rank):
    model = Chain(1, 4).half()
    optimizer = adam(model.parameters(), grad_sync_dtype=torch.bfloat16, store_params=False)
    model(start(257)).backward()
    assert optimizer.grad_norm() == 256
    optimizer.step()
    assert "master_param" not in optimizer.state_dict()["state"][0]


def test_what_it_cannot_do_is_refused(rank):
    model = Net()
    for options, message in [
        ({"dtype": torch.float16, "storage": "8bit"}, "Give only one"),
        ({"with_scaled_states": True}, "needs a 16-bit dtype"),
        ({"grad_sync_dtype": torch.int8}, "grad_sync_dtype must be one of"),
        ({"device": "meta"}, "Move the model"),
        ({"bucket_cap_mb": 0}, "must be positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            adam(model.parameters(), **options)
    with pytest.raises(ValueError, match="cannot be cut"):
        adam([torch.ones(8, device=apex_adapt.device())[::2].requires_grad_()])
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ValueError, match="twice"):
        adam([model.weights[0]] * 2)
    with pytest.raises(ValueError, match="skip_allgather=True"):
        lamb(model.parameters(), skip_allgather=True)
    with pytest.warns(UserWarning, match="nccl_ub=True.*no effect"):
        optimizer = adam(model.parameters(), nccl_ub=True)
    with pytest.raises(TypeError, match="whole gradients"):
        LARC(optimizer)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match="Leave combine_ddp out"):
        initialize(model, optimizer, combine_ddp=True)

    backward(initialize(model, optimizer)[0](0), optimizer)
    with pytest.raises(RuntimeError, match=r"clip_grad_norm\(\)"):
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1)
    optimizer.step()
    before, other = optimizer.state_dict(), Whole(shapes=[(7, 10)] * 5).train([0])
    with pytest.raises(ValueError, match="another model"):
        optimizer.load_state_dict(other.optimizer.state_dict())
    assert_identical(optimizer.state_dict(), before)

    wrapper = nn.parallel.DistributedDataParallel(Net())
    optimizer = adam(wrapper.parameters())
    with pytest.raises(RuntimeError, match="only one of them"):
        wrapper(0).backward()
