"""A language model's head, beside torch's chunked loss, TRL's head and the unfused forms."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator, Mapping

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
TRL_CLASSES = 32768  # of a tile, as its trainers set it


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


def inputs() -> tuple[Tensor, Tensor, int]:
    """The hidden states, the weight, and the rows of a chunk."""
    device = apex_adapt.device()
    rows, features, classes, chunk_size = ON_A_CPU if device.type == "cpu" else ON_AN_ACCELERATOR
    half = torch.bfloat16 if runtime().profile.supports_bfloat16 else torch.float16
    dtype = torch.float32 if device.type == "cpu" else half
    weight = (random(dtype, classes, features).detach() / features**0.5).requires_grad_()
    return random(dtype, rows, features), weight, chunk_size


def describe(hidden: Tensor, weight: Tensor) -> str:
    return f"{len(hidden)} x {weight.shape[1]} x {len(weight)} {str(weight.dtype)[6:]}"


def compare(runs: Mapping[str, Callable[[], None]]) -> dict[str, float]:
    times = interleave({name: timed(run) for name, run in runs.items()}, rounds=5, warmup=1)
    ours = times.pop("Ours")
    return {
        "Ours (ms)": ours * 1e3,
        **{f"{name} (x ours)": time / ours for name, time in times.items()},
        **{f"{name} (MiB)": peak_memory(run) for name, run in runs.items()},
    }


def head_loss() -> Iterator[Row]:
    """The head and its loss alone.

    Forward plus backward, as medians of interleaved runs with the default allocator. torch's
    `F.linear_cross_entropy` gets the same chunk size as ours. Memory is the peak beyond the inputs,
    and includes their gradients.
    """
    hidden, weight, chunk_size = inputs()
    rows = len(hidden)
    for ignored in (0, 50):
        labels = torch.randint(len(weight), (rows,), device=hidden.device)
        labels.view(4, -1)[:, : rows // 4 * ignored // 100] = -100  # the prompts of four samples
        runs = {
            name: partial(train, loss, hidden, weight, labels)
            for name, loss in contenders(chunk_size).items()
        }
        shape = describe(hidden, weight)
        yield Row(f"{shape}, {ignored}% of the labels ignored", compare(runs))


def log_probs() -> Iterator[Row]:
    """Per-token log-probabilities and entropy.

    Forward plus backward of both, measured as the head's loss is. TRL's head has its own tiles.
    """
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction

    def ours() -> Any:
        return layers.linear_log_probs(hidden, weight, labels, entropy=True)[:2]

    def trl() -> Any:
        options = 1.0, TRL_CLASSES, None, 1.0, ("entropy",)
        return ChunkedLogProbFunction.apply(hidden, weight, None, labels, *options)[:2]

    def all_logits() -> Any:
        log_p = F.linear(hidden, weight).float().log_softmax(1)
        return log_p.gather(1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)

    def both_ways(scores: Callable[[], Any]) -> None:
        torch.autograd.grad(scores(), (hidden, weight), upstream)

    hidden, weight, _ = inputs()
    labels = torch.randint(len(weight), (len(hidden),), device=hidden.device)
    upstream = tuple(torch.randn(2, len(hidden), device=hidden.device))
    scorers = {"Ours": ours, "TRL": trl, "Unfused": all_logits}
    runs = {name: partial(both_ways, scores) for name, scores in scorers.items()}
    yield Row(describe(hidden, weight), compare(runs))
