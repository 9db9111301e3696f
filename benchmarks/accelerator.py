"""Updates that need the memory and the speed of an accelerator."""

from __future__ import annotations

import math
from typing import Iterator

import torch

import apex_adapt
from apex_adapt import optimizers
from apex_adapt._bench.contenders import HYPERPARAMETERS
from apex_adapt._bench.timing import interleave, timed
from apex_adapt._bench.update import against_stock, gpt2_shapes, parameters

from .results import Row


def gpt2() -> Iterator[Row]:
    """The update on GPT-2's shapes.

    Unscale, clip, AdamW and `zero_grad` for 124M parameters, as for distilgpt2's shapes. Each
    timing starts with the device idle, so it includes the host's time on both sides.
    """
    return against_stock(gpt2_shapes(layers=12), rounds=50)


def billion(tensors: int = 100, shape: tuple[int, int] = (2441, 4096)) -> Iterator[Row]:
    """`FusedAdam.step()` on a billion parameters, against the bandwidth of a copy.

    A step moves 28 bytes per parameter with fp32 weights and state. With bf16 weights it moves 18
    with `storage="16bit"`, and 12.06 with `"8bit"`. A copy moves 8. The whole takes 18 GB.
    """
    count = tensors * math.prod(shape)
    source, target = torch.ones(2, count // 4, device=apex_adapt.device())

    def copy() -> None:
        for _ in range(4):
            target.copy_(source)

    for storage, moved in {"fp32": 28, "16bit": 18, "8bit": 12.0625}.items():
        model = parameters([shape] * tensors).to(
            torch.float32 if storage == "fp32" else torch.bfloat16
        )
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        step = optimizers.FusedAdam(model.parameters(), storage=storage, **HYPERPARAMETERS).step
        times = interleave({"ours": timed(step), "copy": timed(copy)}, rounds=21)
        rate, limit = moved * count / times["ours"] / 1e9, 8 * count / times["copy"] / 1e9
        figures = {
            "Step (ms)": times["ours"] * 1e3,
            "Step (GB/s)": rate,
            "Share of a copy's (%)": 100 * rate / limit,
        }
        yield Row(f'storage="{storage}"', figures)
        del model, step
