"""What a decoder layer of Llama-3-8B keeps for backward, and what it moves. Counted, not timed."""

from __future__ import annotations

import gc
from contextlib import nullcontext
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from apex_adapt import layers

from .results import Row

WIDTH = 512  # an eighth of the model's, as its other sizes are


def _llama(depth: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        vocab_size=8,
        hidden_size=WIDTH,
        intermediate_size=1792,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=1,
        use_cache=False,
    )
    return LlamaModel(config)


def _live_bytes(work: Callable[[], Tensor]) -> int:
    """What torch's allocator has handed out during `work`, and not had back by its end."""
    gc.disable()  # A collection would free what earlier work left behind.
    try:
        with torch.profiler.profile(profile_memory=True) as profiler:
            result = work()
    finally:
        gc.enable()
    del result
    events: Any = profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


def saved_widths(way: str, tokens: int, fuse: bool = True, recompute: bool = True) -> float:
    """The bytes that one more layer keeps for each further token, over the model's width."""

    def kept_for_more_tokens(depth: int) -> int:
        model = _llama(depth).to(torch.float32 if way == "autocast" else torch.bfloat16)
        if way == "LoRA":
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        if fuse:
            layers.fuse_layers(model, recompute=recompute)

        def forward(count: int) -> Tensor:
            ids = torch.zeros(count, tokens, dtype=torch.long)
            with torch.autocast("cpu", torch.bfloat16) if way == "autocast" else nullcontext():
                return model(ids).last_hidden_state

        forward(1)
        return _live_bytes(lambda: forward(2)) - _live_bytes(lambda: forward(1))

    return (kept_for_more_tokens(2) - kept_for_more_tokens(1)) / tokens / WIDTH


def saved_activations() -> Iterator[Row]:
    """Bytes that Llama-3-8B keeps for backward, per token and layer, in widths.

    Counted at torch's allocator, on a model of an eighth of the width, where each figure is the
    same but for LoRA's: its rank of 16 is not scaled. The adapters are PEFT's, in fp32, on all
    linear layers.
    """
    for way in ("bf16", "autocast", "LoRA"):
        yield Row(
            way,
            {
                "Stock": saved_widths(way, 32, fuse=False),
                "recompute=False": saved_widths(way, 32, recompute=False),
                "apex-adapt": saved_widths(way, 32),
            },
        )
