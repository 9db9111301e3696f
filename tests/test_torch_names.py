"""The private names of torch. The aliases among them are checked by importing `_torch`."""

import pydoc

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex_adapt import _torch


def stepped_optimizer():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    return optimizer


def sharded_tensor():
    tensor = pydoc.locate("torch.distributed.tensor.DTensor")
    tensor = tensor or pydoc.locate("torch.distributed._tensor.DTensor")  # torch 2.4
    return tensor.from_local(torch.ones(1), dist.device_mesh.init_device_mesh("cpu", (1,)))


def pipeline_schedule():
    pipelining = pytest.importorskip("torch.distributed.pipelining")
    if torch.__version__ < "2.7":
        pytest.skip("the integration needs torch 2.7")
    stage = pipelining.PipelineStage(nn.Linear(1, 1), 0, 1, torch.device("cpu"))
    return pipelining.ScheduleGPipe(stage, 1)


OWNERS = {
    "Tensor": lambda: torch.ones(1),
    "DTensor": sharded_tensor,
    "autograd.Node": lambda: torch.ones(1, requires_grad=True).exp().grad_fn,
    "OpOverload": lambda: torch.ops.aten.add.Tensor,
    "Library": lambda: torch.library.Library,
    "Module": nn.Module,
    "OptimizedModule": lambda: torch.compile(nn.Identity(), backend="eager"),
    "DistributedDataParallel": lambda: nn.parallel.DistributedDataParallel(nn.Linear(1, 1)),
    "Reducer": lambda: dist.Reducer,
    "PipelineSchedule": pipeline_schedule,
    "Optimizer": stepped_optimizer,
    "GradScaler": lambda: torch.amp.GradScaler("cpu"),
}


@pytest.fixture(scope="module")
def _one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("name", _torch.ATTRIBUTES)
def test_torch_has_each_private_attribute(name):
    owner = OWNERS[name]() if name in OWNERS else pydoc.locate(name)
    assert [each for each in _torch.ATTRIBUTES[name] if not hasattr(owner, each)] == []
