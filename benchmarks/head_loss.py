"""A language model's head and its loss, beside torch's own chunked form and the unfused one."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import apex_adapt
from apex_adapt import layers
from apex_adapt._bench.timing import interleave, timed
from apex_adapt.dispatch._runtime import runtime

from .layers import peak_memory, random
from .results import Row

# Rows, features, classes, and the rows of a chunk, which are also our default for that shape.
ON_A_CPU, ON_AN_ACCELERATOR = (2048, 256, 49152, 512), (16384, 2048, 128256, 2048)


def unfused(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def contenders(chunk_size: int) -> dict[str, Callable[..., Tensor]]:
    found: dict[str, Any] = {"Ours": partial(layers.linear_cross_entropy, chunk_size=chunk_size)}
    if hasattr(F, "linear_cross_entropy"):  # since torch 2.13
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_size, chunking_method=None)
        found["F.linear_cross_entropy"] = partial(F.linear_cross_entropy, options=options)
    return {**found, "Unfused": unfused}


def train(loss: Callable[..., Tensor], hidden: Tensor, weight: Tensor, labels: Tensor) -> None:
    torch.autograd.grad(loss(hidden, weight, labels), (hidden, weight))


def head_loss() -> Iterator[Row]:
    """The head and its loss alone.

    Forward plus backward, as medians of interleaved runs with the default allocator. torch's
    `F.linear_cross_entropy` gets the same chunk size as ours. Memory is the peak beyond the inputs,
    and includes their gradients.
    """
    device = apex_adapt.device()
    rows, features, classes, chunk_size = ON_A_CPU if device.type == "cpu" else ON_AN_ACCELERATOR
    half = torch.bfloat16 if runtime().profile.supports_bfloat16 else torch.float16
    dtype = torch.float32 if device.type == "cpu" else half
    hidden = random(dtype, rows, features)
    weight = (random(dtype, classes, features).detach() / features**0.5).requires_grad_()
    for ignored in (0, 50):
        labels = torch.randint(classes, (rows,), device=device)
        labels.view(4, -1)[:, : rows // 4 * ignored // 100] = -100  # the prompts of four samples
        runs = {
            name: partial(train, loss, hidden, weight, labels)
            for name, loss in contenders(chunk_size).items()
        }
        times = interleave({name: timed(run) for name, run in runs.items()}, rounds=5, warmup=1)
        ours = times.pop("Ours")
        figures = {
            "Ours (ms)": ours * 1e3,
            **{f"{name} (x ours)": time / ours for name, time in times.items()},
            **{f"{name} (MiB)": peak_memory(run) for name, run in runs.items()},
        }
        shape = f"{rows} x {features} x {classes} {str(dtype)[6:]}"
        yield Row(f"{shape}, {ignored}% of the labels ignored", figures)
