"""What only an NPU asks of two ranks. tests/backends/npu/test_ranks.py runs it on the simulator."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch_npu
from torch import nn

import apex_adapt
from apex_adapt import amp, optimizers, parallel
from apex_adapt.combine._own_group import count_other_collectives, own_group
from tests.backends.npu.on_device.twins import first_generation_only, later_generations_only
from tests.parallel.test_sync_batchnorm import compare
from tests.training import backward, initialize

NZ = 29  # FRACTAL_NZ


def test_each_rank_has_its_own_card_and_hccl_moves_the_data(rank):
    assert (apex_adapt.device(), dist.get_backend()) == (torch.device("npu", rank), "hccl")
    total = torch.full([3], rank + 1.0, device=apex_adapt.device())
    dist.all_reduce(total)
    assert total.tolist() == [3, 3, 3]


@later_generations_only
def test_a_sync_batch_norm_takes_bfloat16(rank):
    compare(rank, (3, 2), dtype=torch.bfloat16)


@first_generation_only
@pytest.mark.parametrize("how", ["combine_ddp", "Reducer"])
@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_a_weight_in_a_private_format_is_broadcast_and_averaged(rank, how, opt_level):
    """A 910A gives such a format to every convolution's weight."""
    model = nn.ParameterList(torch.full(shape, rank + 1.0) for shape in [(5, 7), (3,)]).npu()
    model[0].data = torch_npu.npu_format_cast(model[0].data, NZ)
    optimizer = optimizers.FusedSGD(model.parameters(), lr=1)
    initialize(model, optimizer, opt_level=opt_level, loss_scale=8, combine_ddp=how != "Reducer")
    reducer = parallel.Reducer(model) if how == "Reducer" else None
    for _ in range(2):
        optimizer.zero_grad()
        backward(sum(weight.float().sum() for weight in model) * (2 * rank + 1), optimizer)
        if reducer:
            reducer.reduce()
        optimizer.step()
    assert [weight.cpu().unique().item() for weight in model] == [1 - 2 * 2] * 2
    assert opt_level == "O2" or torch_npu.get_npu_format(model[0]) == NZ  # A cast drops it.


@later_generations_only
@pytest.mark.parametrize("name", ["FusedSGD", "FusedLAMB"])
def test_fsdp2_with_its_shards_on_the_host_computes_on_the_npu(rank, name):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    model, plain = (nn.Linear(4, 6) for _ in range(2))
    plain.load_state_dict(model.state_dict())
    mesh = dist.device_mesh.init_device_mesh("npu", (2,))
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
    optimizer, oracle = (getattr(optimizers, name)(x.parameters(), lr=1) for x in (model, plain))
    initialize(model, optimizer, opt_level="O1", dynamic_init_scale=8)
    for overflows in (True, False):
        optimizer.zero_grad()
        y = model(torch.ones(1, 4).npu())
        assert y.dtype is torch.float16
        backward(y.float().sum() * (1e9 if overflows and rank else 1), optimizer)
        norm = optimizer.clip_optimizer_grad_norm_fused(1.0)
        optimizer.step()
        assert amp.last_step_skipped(optimizer) == overflows
    assert norm.item() == pytest.approx(30**0.5)
    for param in plain.parameters():
        param.grad = torch.full_like(param, 30**-0.5)
    oracle.step()
    torch.testing.assert_close(model.weight.to_local(), plain.weight.chunk(2)[rank])


def test_our_own_group_is_hccls_too_with_the_scripts_timeout(rank):
    source = dist.new_group(timeout=timedelta(seconds=2000))
    own, total = own_group(source), torch.ones(1, device=apex_adapt.device())
    assert (own is source, dist.get_backend(own)) == (False, "hccl")
    assert own._get_backend(total.device).options._timeout == timedelta(seconds=2000)
    before = count_other_collectives(source)
    dist.all_reduce(total, group=own)
    assert (total.item(), count_other_collectives(source)) == (2, before)
    dist.all_reduce(total)
    assert count_other_collectives(source) > before
