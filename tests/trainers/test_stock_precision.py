"""Fused optimizers under Lightning's own mixed precision, with no integration."""

import lightning
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from apex_adapt.optimizers import FusedAdamW


class Task(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.net = kind, torch.nn.Linear(8, 8)

    def training_step(self, x, index):
        return self.net(x).float().square().mean()

    def configure_optimizers(self):
        return self.kind(self.parameters(), lr=0.1, eps=0.01)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_clips_as_it_does_with_torchs_adamw(precision):
    data = torch.randn(12, 8)
    tasks = Task(FusedAdamW), Task(torch.optim.AdamW)
    for task in tasks:
        scaler = torch.amp.GradScaler("cpu", init_scale=64) if precision == "16-mixed" else None
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            plugins=[MixedPrecision(precision, "cpu", scaler)],
            gradient_clip_val=0.05,
            barebones=True,
        ).fit(task, torch.utils.data.DataLoader(data, batch_size=4))
    torch.testing.assert_close(tasks[0].state_dict(), tasks[1].state_dict(), rtol=0, atol=1e-3)
