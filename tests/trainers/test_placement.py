"""Lightning on a device that it does not know: the simulated NPU."""

from pathlib import Path

import lightning
import pytest
import torch

from apex_adapt import optimizers
from apex_adapt.integrations.lightning import AmpFabric, AmpPrecision, placement
from tests.backends.npu.environment import needs_torch_npu, simulate

O2 = {"opt_level": "O2", "dynamic_init_scale": 128.0, "verbosity": 0}


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.seen = torch.nn.Linear(4, 1), []

    def training_step(self, x):
        loss = (self.net(x) - 1).square().mean()
        self.seen.append((loss.device.type, loss.item()))
        return loss

    def configure_optimizers(self):
        return optimizers.FusedSGD(self.parameters(), lr=0.05)


def check_training_on(kind):
    batches, plain, expected = [torch.ones(2, 4)] * 3, Regression(), []
    oracle = torch.optim.SGD(plain.parameters(), lr=0.05)
    for x in batches:
        oracle.zero_grad()
        plain.training_step(x).backward()
        oracle.step()
        expected.append((kind, pytest.approx(plain.seen[-1][1], rel=1e-2)))

    module, plugin = Regression(), AmpPrecision(**O2)
    trainer = lightning.Trainer(**placement(1), plugins=[plugin], max_epochs=1, barebones=True)
    trainer.fit(module, iter(batches))
    assert module.seen == expected

    module, fabric = Regression(), AmpFabric(devices=1, **O2)
    module, optimizer = fabric.setup(module, module.configure_optimizers())
    for x in batches:
        optimizer.zero_grad()
        fabric.backward(module.training_step(fabric.to_device(x)))
        optimizer.step()
    assert module.seen == expected


def test_lightning_trains_on_a_cpu_profile():
    check_training_on("cpu")


@needs_torch_npu
def test_lightning_trains_on_the_npu():
    env = {"PYTHONPATH": str(Path(lightning.__file__).parents[1]), "APEX_ADAPT_PROFILE": ""}
    simulate("a2", "-c", f"from {__name__} import on_the_npu; on_the_npu()", env=env)


def on_the_npu():
    check_training_on("npu")
    strategy = lightning.Trainer(**placement([1, 0]), barebones=True).strategy
    assert strategy.parallel_devices == [torch.device("npu", 1), torch.device("npu", 0)]
    assert strategy.process_group_backend == "hccl"
    assert AmpFabric(devices=2, strategy="ddp").strategy.process_group_backend == "hccl"
    assert AmpFabric(accelerator="cpu").device.type == "cpu"
    with pytest.raises(ValueError, match="npu devices; got 99"):
        placement(99)
