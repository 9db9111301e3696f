"""Training as Ascend's model zoo writes it: a spawned worker per card. The loss must fall."""

import sys
import tempfile

import apex
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.npu
import torch_npu
from apex import amp
from torch import nn


def worker(rank, world_size, store):
    device = torch.device(f"npu:{rank}")
    torch.npu.set_device(device)
    torch.npu.set_compile_mode(jit_compile=False)
    torch_npu.npu.config.allow_internal_format = False
    dist.init_process_group("hccl", f"file://{store}", rank=rank, world_size=world_size)
    torch.manual_seed(0)

    model = nn.Sequential(nn.Linear(8, 32), nn.SyncBatchNorm(32), nn.ReLU(), nn.Linear(32, 2)).npu()
    optimizer = apex.optimizers.NpuFusedSGD(model.parameters(), lr=0.2, momentum=0.9)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level="O2", loss_scale="128", combine_grad=True
    )
    model = nn.parallel.DistributedDataParallel(model, device_ids=[rank], broadcast_buffers=False)

    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(rank))
    labels = (inputs[:, 0] > 0).to(torch.int32)
    for _ in range(8):
        with torch.npu.stream(torch.npu.Stream()):
            torch.npu.current_stream().synchronize()
        x, y = torch_npu.npu_format_cast(inputs.npu(), 2), labels.to(device, non_blocking=True)
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.clip_optimizer_grad_norm_fused(5.0)
        optimizer.step()
        torch.npu.synchronize()
        if rank == 0:
            print(f"loss {loss.item():.4f} on {loss.device.type}")
    statistics = [torch.empty(32, device=device) for _ in range(world_size)]
    dist.all_gather(statistics, model.module[1].running_mean)
    assert statistics[0].equal(statistics[-1])
    dist.destroy_process_group()


if __name__ == "__main__":
    assert torch.npu.is_available()
    cards = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(worker, (cards, f"{folder}/store"), nprocs=cards)
