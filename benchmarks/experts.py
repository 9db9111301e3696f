"""A mixture of experts, beside transformers' grouped matmuls."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, Iterator

import torch
from torch import Tensor

import apex_adapt
from apex_adapt import layers
from apex_adapt._bench.timing import interleave, timed

from .layers import random
from .results import Row

# Tokens, features, an expert's width, experts, and those of a token. The second is Qwen3-30B-A3B.
ON_A_CPU, ON_AN_ACCELERATOR = (1024, 512, 192, 128, 8), (8192, 2048, 768, 128, 8)


def saved_bytes(module: Any, *inputs: Tensor) -> int:
    """Those of the distinct storages that backward keeps, but for the module's weights."""
    sizes = {}

    def note(x: Tensor) -> Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = module(*inputs)
    del result
    for param in module.parameters():
        sizes.pop(param.data_ptr(), None)
    return sum(sizes.values())


def train(module: Any, upstream: Tensor, hidden: Tensor, index: Tensor, weights: Tensor) -> None:
    torch.autograd.grad(
        module(hidden, index, weights), (hidden, weights, *module.parameters()), upstream
    )


def experts() -> Iterator[Row]:
    """One layer of experts, at Qwen3-30B-A3B's proportions.

    Forward plus backward, as medians of interleaved runs, against transformers' `grouped_mm`. The
    bytes that each keeps for backward are counted.
    """
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    device = apex_adapt.device()
    tokens, features, width, count, k = ON_A_CPU if device.type == "cpu" else ON_AN_ACCELERATOR
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    sizes = {"hidden_size": features, "moe_intermediate_size": width, "num_experts": count}
    theirs = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))
    for param in theirs.to(device, dtype).parameters():
        torch.nn.init.normal_(param, std=0.02)
    ours = copy.deepcopy(theirs)
    layers.fuse_layers(ours)

    hidden = random(dtype, tokens, features)
    weights, index = random(dtype, tokens, count).detach().softmax(1).topk(k)
    inputs, upstream = (hidden, index, weights.requires_grad_()), torch.randn_like(hidden)
    modules = {"Ours": ours, "transformers": theirs}
    runs = {name: timed(partial(train, each, upstream, *inputs)) for name, each in modules.items()}
    times = interleave(runs, rounds=5, warmup=1)
    figures = {
        "Ours (ms)": times["Ours"] * 1e3,
        "transformers (x ours)": times["transformers"] / times["Ours"],
        **{
            f"{name} (KiB saved a token)": saved_bytes(module, *inputs) / tokens / 1024
            for name, module in modules.items()
        },
    }
    shape = f"{tokens} x {features} x {width} {str(dtype)[6:]}"
    yield Row(f"{shape}, {k} of {count} experts", figures)
