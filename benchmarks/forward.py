"""What amp's casts cost a forward pass."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any, Iterator

import torch
from torch import nn

import apex_adapt
from apex_adapt import amp
from apex_adapt._bench.timing import interleave, timed

from .results import Row


def forward_cost(widths: tuple[int, ...] = (64, 768), rounds: int = 30) -> Iterator[Row]:
    """A forward pass under amp, against stock torch in the same dtypes.

    The model is a Llama of four layers, in bf16. At width 64 nearly all of its time is Python's.
    Stock is autocast at O1, and at O2 a model converted by hand. Both use the same kernels.
    """
    from transformers import LlamaConfig, LlamaModel

    device = apex_adapt.device()
    tokens = torch.randint(256, (1, 64) if device.type == "cpu" else (8, 512)).to(device)
    for width in widths:
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=4,
            num_attention_heads=4,
            use_cache=False,
        )
        for level in ("O1", "O2"):
            ours = LlamaModel(config).to(device)
            stock = copy.deepcopy(ours) if level == "O1" else copy.deepcopy(ours).bfloat16()
            optimizer = torch.optim.SGD(ours.parameters())
            amp.initialize(ours, optimizer, opt_level=level, half_dtype="bf16", verbosity=0)
            run_stock = partial(_autocast, stock) if level == "O1" else stock
            trials = {"ours": partial(ours, tokens), "stock": partial(run_stock, tokens)}
            seconds = interleave({name: timed(call) for name, call in trials.items()}, rounds)
            amp.reset()
            figures = {
                "Stock (ms)": 1e3 * seconds["stock"],
                "Ours (ms)": 1e3 * seconds["ours"],
                "Speed (x)": seconds["stock"] / seconds["ours"],
            }
            yield Row(f"{level}, width {width}", figures)


def _autocast(model: nn.Module, tokens: torch.Tensor) -> Any:
    """amp's filter, which is on for the thread, must not slow the stock model."""
    with amp.disable_casts(), torch.autocast(tokens.device.type, torch.bfloat16):
        return model(tokens)
