"""What follows backward by hooks is set up on the default stream, and captured on another."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex_adapt import amp
from tests.combine.test_overlap import training


@pytest.fixture
def one_rank(gpu):
    backend = "nccl" if gpu.is_real else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("scheme", ["combine_ddp", "apex", "sharded", "in_backward"])
def test_replays_train_as_the_iteration_does(gpu, one_rank, scheme):
    if scheme == "sharded" and not gpu.is_real:
        pytest.skip("an emulated graph replays no collective")

    def run(captured):
        torch.manual_seed(0)
        model, x = nn.Linear(8, 4).to(gpu.device), torch.randn(2, 8).to(gpu.device)
        iterate = training(scheme, model, capturable=True)
        for _ in range(3):
            iterate(x)
        step = gpu.capture(lambda: iterate(x)).replay if captured else lambda: iterate(x)
        for _ in range(3):
            x.add_(1)
            step()
        amp.reset()
        return model.state_dict()

    torch.testing.assert_close(run(captured=True), run(captured=False))
