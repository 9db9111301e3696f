"""The training run behind the recorded loss curves."""

from __future__ import annotations

import torch
from torch import nn

import apex_adapt
from apex_adapt import amp
from apex_adapt.optimizers import FusedOptimizer
from examples.text import Windows
from examples.tiny_lm import next_token_loss


def train_in_bf16(
    model: nn.Module, optimizer: FusedOptimizer, windows: Windows, steps: int
) -> list[float]:
    """The loss of each step at O2, with a clip to 1 and a rate that falls linearly to 0."""
    amp.initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16, verbosity=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    losses = []
    for _ in range(steps):
        tokens, targets = windows.sample(apex_adapt.device())
        output = model(tokens)
        loss = next_token_loss(getattr(output, "logits", output), targets)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.clip_optimizer_grad_norm_fused(1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    amp.reset()
    return losses
