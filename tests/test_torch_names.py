"""The private names of torch."""

import pydoc
import subprocess
import sys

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


def joined_wrapper():
    wrapper = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    with wrapper.join():
        pass
    return wrapper


# The code looks for these before it uses them.
SINCE = {"_input_metadata": "2.5", "_grouped_mm": "2.8"}
OWNERS = {
    "Tensor": lambda: torch.ones(1),
    "DTensor": sharded_tensor,
    "autograd.Node": lambda: nn.GELU()(torch.ones(1, requires_grad=True)).grad_fn,
    "autograd.Function": lambda: type("Function", (torch.autograd.Function,), {}),
    "OpOverload": lambda: torch.ops.aten.add.Tensor,
    "Library": lambda: torch.library.Library,
    "Module": nn.Module,
    "OptimizedModule": lambda: torch.compile(nn.Identity(), backend="eager"),
    "DistributedDataParallel": joined_wrapper,
    "ProcessGroup": lambda: dist.group.WORLD,
    "Backend": lambda: dist.group.WORLD._get_backend(torch.device("cpu")),
    "Backend.Options": lambda: OWNERS["Backend"]().options,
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
    names = [each for each in _torch.ATTRIBUTES[name] if torch.__version__ >= SINCE.get(each, "2")]
    assert [each for each in names if not hasattr(owner, each)] == []


def test_torch_has_each_name_with_an_alias():
    values = [*vars(_torch).values(), *_torch.foreach_supported_types]
    assert [each.__name__ for each in values if isinstance(each, _torch.Missing)] == []


WITHOUT_A_NAME = """
import torch
del torch._C._profiler._ExperimentalConfig, torch._C._autograd._record_function_with_args_enter
from apex_adapt import amp, optimizers, profiler

model = torch.nn.Linear(2, 2)
model, optimizer = amp.initialize(model, optimizers.FusedAdam(model.parameters()), opt_level="O2")
with amp.scale_loss(model(torch.ones(2)).sum(), optimizer) as scaled:
    scaled.backward()
optimizer.step()
print("trained")
with profiler.profile():
    pass
"""


def test_a_missing_name_breaks_only_its_feature():
    run = subprocess.run([sys.executable, "-c", WITHOUT_A_NAME], capture_output=True, text=True)
    assert "trained" in run.stdout
    assert "this feature of apex-adapt needs torch._C._" in run.stderr
