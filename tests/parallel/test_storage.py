"""Narrow state on several ranks, whose shards are uneven, beside the same optimizer on one."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import apex_adapt
from apex_adapt import amp, optimizers, parallel
from tests.parallel.training import Net, assert_same_everywhere, everyones, on_2_and_3, seed
from tests.storage.narrow import through_a_file
from tests.training import ADAM, assert_identical, backward, initialize

SHAPES = [(15, 301), (16, 512), (4096 + 700,), (37,), (1, 4200)]
each_storage = pytest.mark.parametrize("storage", ["16bit", "8bit"])


def train(model, optimizer, steps, under_amp=False, share=1.0):
    """Every rank has the same batch, so the averaged gradients are those of one process."""
    for step in steps:
        optimizer.zero_grad()
        loss = model(seed(step, 0, 0)) * share
        backward(loss, optimizer) if under_amp else loss.backward()
        optimizer.step()


def everything(model, optimizer):
    state = [list(model.parameters()), optimizer.state_dict()["state"]]
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().cpu().clone(), state
    )


def start(kind, storage, under_amp, **options):
    model = Net(shapes=SHAPES).bfloat16()
    if under_amp:  # With 8 low bits, the two classes would split a tie differently.
        model = Net(shapes=SHAPES) if storage == "16bit" else model.float()
    optimizer = kind(model.parameters(), **ADAM, storage=storage, **options)
    if under_amp:
        initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16)
    return model, optimizer


@on_2_and_3
@each_storage
@pytest.mark.parametrize("under_amp", [False, True])
def test_the_sharded_optimizer_has_the_bits_of_one_process(rank, storage, under_amp):
    """One rank in turn has the whole gradient, so that the sum over the ranks is exact."""
    sharded = start(parallel.DistributedFusedAdam, storage, under_amp, average_grad_sync=False)
    alone = start(optimizers.FusedAdam, storage, under_amp)
    for step in range(3):
        has_turn = step % dist.get_world_size() == rank
        train(*sharded, [step], under_amp, share=float(has_turn))
        train(*alone, [step], under_amp)
    assert_identical(everything(*sharded), everything(*alone))
    assert_identical(
        *(optimizer.fp32_model_state_dict(model) for model, optimizer in (sharded, alone))
    )


@each_storage
def test_a_sharded_checkpoint_loads_at_another_world_size(rank, storage):
    two = start(parallel.DistributedFusedAdam, storage, under_amp=True)
    train(*two, range(2), under_amp=True)
    saved = through_a_file([part.state_dict() for part in two])
    own_group = [dist.new_group([each]) for each in range(dist.get_world_size())][rank]
    one = start(parallel.DistributedFusedAdam, storage, under_amp=True, process_group=own_group)
    for part, state in zip(one, saved):
        part.load_state_dict(state)
    for run in (two, one):
        train(*run, range(2, 4), under_amp=True)
    assert_identical(everything(*one), everything(*two))


def test_an_overflow_on_one_rank_leaves_all_codes_alone(rank):
    model, optimizer = start(parallel.DistributedFusedAdam, "8bit", under_amp=True)
    train(model, optimizer, range(2), under_amp=True)
    before = everything(model, optimizer)
    optimizer.zero_grad()
    backward(model(5) * (math.inf if rank == 0 else 1), optimizer)
    optimizer.step()
    assert amp.last_step_skipped(optimizer)
    assert_identical(everything(model, optimizer), before)


def test_replicas_round_alike(rank):
    torch.manual_seed(rank)
    model, optimizer = start(optimizers.FusedAdam, optimizers.Storage(16, 8), under_amp=True)
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(3):
        optimizer.zero_grad()
        backward(wrapper(seed(step, 0, rank)), optimizer)
        optimizer.step()
    assert_same_everywhere(everything(model, optimizer))


needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs torch 2.6")


def under_fsdp2(storage):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = Net(shapes=[(15, 301), (16, 512), (37,), (1, 4200)]).bfloat16()
    whole = copy.deepcopy(model)
    fully_shard(model, mesh=init_device_mesh(apex_adapt.device().type, (dist.get_world_size(),)))
    return [
        (x, optimizers.FusedAdam(x.parameters(), **ADAM, storage=storage)) for x in (model, whole)
    ]


def step_on_known_gradients(model, optimizer, steps):
    from torch.distributed.tensor import DTensor, distribute_tensor

    for step in steps:
        for weight, grad in zip(model.parameters(), model.coefficients(step)):
            grad = grad.to(weight.dtype)
            if isinstance(weight, DTensor):
                grad = distribute_tensor(grad, weight.device_mesh, weight.placements)
            weight.grad = grad
        optimizer.step()


def masters(model, optimizer):
    def whole(x):
        return torch.cat(everyones(x.to_local().cpu())) if hasattr(x, "to_local") else x.cpu()

    return [whole(optimizer.fp32_weight(weight)) for weight in model.parameters()]


@needs_fsdp2
@on_2_and_3
@each_storage
def test_fsdp2_has_the_bits_of_one_process_and_its_checkpoint_loads_there(rank, storage, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    sharded, alone = under_fsdp2(storage)
    for run in (sharded, alone):
        step_on_known_gradients(*run, range(3))
    assert_identical(masters(*sharded), masters(*alone))

    dcp.save(dict(zip("mo", get_state_dict(*sharded))), checkpoint_id=tmp_path)
    step_on_known_gradients(*alone, range(3, 5))
    for resumed in under_fsdp2(storage):
        state = dict(zip("mo", get_state_dict(*resumed)))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        step_on_known_gradients(*resumed, range(3, 5))
        assert_identical(masters(*resumed), masters(*alone))
