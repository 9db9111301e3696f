"""A language model cut into one pipeline stage per rank, in fp16 with loss scaling.

torchrun --nproc-per-node 2 -m examples.pipeline
"""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from apex_adapt import amp, optimizers, parallel
from apex_adapt.integrations import pipelining

from .text import Windows, read_text
from .tiny_lm import Block, as_bytes, next_token_loss

WIDTH, MICROBATCHES = 64, 4


def build_stage(rank: int, ranks: int) -> nn.Module:
    parts: list[nn.Module] = [Block(WIDTH)]
    if rank == 0:
        parts.insert(0, nn.Embedding(256, WIDTH))
    if rank == ranks - 1:
        parts += [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)]
    return nn.Sequential(*parts)


def train(device: torch.device, steps: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = build_stage(rank, ranks).to(device)
    optimizer = optimizers.FusedAdam(model.parameters(), lr=3e-3)
    stage = PipelineStage(model, rank, ranks, device)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=next_token_loss)
    pipelining.with_amp(schedule, optimizer, opt_level="O2", half_dtype=torch.float16)

    data = Windows(as_bytes(read_text(None)), batch_size=16, length=32)
    for step in range(1, steps + 1):
        x, y = data.sample(device)  # every rank draws the same batch
        inputs = [x] if stage.is_first else []
        losses: list[torch.Tensor] = []
        optimizer.zero_grad()
        schedule.step(*inputs, target=y, losses=losses)
        pipelining.clip_grad_norm_(optimizer, 1.0)
        optimizer.step()
        if stage.is_last:
            loss = torch.stack(losses).mean().item()
            print(f"step {step:3}  loss {loss:.4f}  loss scale {amp.get_loss_scale():g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    train(parallel.init_process_group(), args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
