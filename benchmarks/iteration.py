"""Whole iterations of a transformer: forward, backward and the update."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor, nn

import apex_adapt
from apex_adapt import amp
from apex_adapt._bench.contenders import Ours, Stock
from apex_adapt._bench.timing import Trial, interleave, timed
from examples.tiny_lm import TinyLM, next_token_loss

from .results import Row


def iteration_trial(contender: Ours | Stock, batch: tuple[Tensor, Tensor]) -> Trial:
    def iteration() -> None:
        with contender.forward_context():
            output = contender.model(batch[0])
            loss = next_token_loss(getattr(output, "logits", output).float(), batch[1])
        contender.update(loss)

    return timed(iteration)


def random_batch(size: int) -> tuple[Tensor, Tensor]:
    x, y = torch.randint(256, (2, size, 64)).to(apex_adapt.device())
    return x, y


def real_model() -> Iterator[Row]:
    """An iteration of distilgpt2 with amp alone, in fp16.

    64 tokens, and no fused layers. Stock is autocast or fp32 master copies, with `GradScaler` and
    fused AdamW. In one process it gets amp's op lists and half matmuls too, which favours it.
    """
    from transformers import AutoModelForCausalLM

    def model() -> nn.Module:
        loaded = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
        return loaded.to(apex_adapt.device()).train()

    batch = random_batch(1)
    for level in ("O1", "O2"):
        contenders: dict[str, Ours | Stock] = {
            "stock": Stock(model(), level),
            "default": Ours(model(), level),
            "combine_grad": Ours(model(), level, combine_grad=True),
        }
        times = interleave({k: iteration_trial(c, batch) for k, c in contenders.items()}, rounds=21)
        figures = {
            "Stock (ms)": times["stock"] * 1e3,
            "Ours (ms)": times["default"] * 1e3,
            "With combine_grad (ms)": times["combine_grad"] * 1e3,
            "Speed (times stock's)": times["stock"] / times["default"],
        }
        yield Row(level, figures)
        amp.reset()


def against_fp32() -> Iterator[Row]:
    """An iteration of the demo's byte-level transformer in fp16, against fp32.

    1,024 tokens, and no fused layers. Stock fp16 is timed before `amp.initialize`, whose half
    matmuls on a CPU would serve it too.
    """
    batch, device = random_batch(16), apex_adapt.device()
    for level in ("O1", "O2"):
        stock = iteration_trial(Stock(TinyLM().to(device), level), batch)
        alone = interleave({"stock": stock}, rounds=3, warmup=1)["stock"]
        trials = {
            "fp32": iteration_trial(Stock(TinyLM().to(device), "O0"), batch),
            "ours": iteration_trial(Ours(TinyLM().to(device), level), batch),
        }
        times = interleave(trials, rounds=31)
        figures = {
            "Stock fp32 (ms)": times["fp32"] * 1e3,
            "Stock fp16 (ms)": alone * 1e3,
            "Ours (ms)": times["ours"] * 1e3,
            "Speed (times fp32's)": times["fp32"] / times["ours"],
        }
        yield Row(level, figures)
        amp.reset()
