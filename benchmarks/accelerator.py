"""Updates that need the memory and the speed of an accelerator."""

from __future__ import annotations

from typing import Iterator

import torch

import apex_adapt
from apex_adapt import optimizers
from apex_adapt._bench.contenders import HYPERPARAMETERS
from apex_adapt._bench.timing import interleave, timed
from apex_adapt._bench.update import against_stock, gpt2_shapes, parameters

from .results import Row


def gpt2() -> Iterator[Row]:
    """Unscale, clip, AdamW and zero_grad on GPT-2's parameter shapes."""
    return against_stock("GPT-2's shapes", gpt2_shapes(layers=12), rounds=50)


def billion(tensors: int = 100, length: int = 10**7) -> Iterator[Row]:
    """`FusedAdam.step()` on a billion parameters, against the bandwidth of a copy.

    AdamW moves 28 bytes per parameter and a copy 8. The whole takes 18 GB.
    """
    params = list(parameters([(length,)] * tensors).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    count = tensors * length
    source, target = torch.ones(2, count // 4, device=apex_adapt.device())

    def copy() -> None:
        for _ in range(4):
            target.copy_(source)

    step = optimizers.FusedAdam(params, **HYPERPARAMETERS).step
    times = interleave({"ours": timed(step), "copy": timed(copy)}, rounds=21)
    rate, limit = 28 * count / times["ours"] / 1e9, 8 * count / times["copy"] / 1e9
    figures = {
        "Step (ms)": times["ours"] * 1e3,
        "Step (GB/s)": rate,
        "Copy (GB/s)": limit,
        "Share of a copy's (%)": 100 * rate / limit,
    }
    yield Row(f"{count:,} parameters", figures)
