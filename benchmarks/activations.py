"""What a decoder layer of Llama-3-8B keeps for backward, and what it moves. Counted, not timed."""

from __future__ import annotations

import copy
import gc
import re
from contextlib import nullcontext
from importlib import import_module
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from apex_adapt import layers

from .results import Row

WIDTH = 512  # an eighth of the model's, as its other sizes are
_NO_TRAFFIC = re.compile("::(add|b)?mm|scaled_dot_product|empty|_unsafe_view")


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
        attn_implementation="sdpa",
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
    events: Any = profiler.profiler.kineto_results.events()
    return sum(event.nbytes() for event in events if event.name() == "[memory]")


def saved_widths(way: str, tokens: int, fuse: bool = True, recompute: bool = True) -> float:
    """The bytes that one more layer keeps for each further token, over the model's width."""

    def kept_for_more_tokens(depth: int) -> int:
        model = _llama(depth).to(torch.float32 if way == "autocast" else torch.bfloat16)
        if way == "LoRA":
            peft = import_module("peft")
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


class _Traffic(TorchDispatchMode):
    """The ops outside matmuls and attention that touch memory, and the bytes that they touch."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or _NO_TRAFFIC.search(op.name())):
            tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
            self.sizes.append(sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors))
        return result


def _eager_traffic(layer: nn.Module, step: Callable[[Any], None]) -> list[int]:
    with _Traffic() as traffic:
        step(layer)
    return traffic.sizes


def _compiled_traffic(layer: nn.Module, step: Callable[[Any], None]) -> list[int]:
    """By the compiler's own account of each kernel that it generates."""
    from torch._inductor import config

    sizes: list[int] = []

    def note(nodes: list[Any]) -> list[Any]:
        generated = (n for n in nodes if not n.is_extern() and "Nop" not in type(n).__name__)
        sizes.extend(node.get_read_write_buffers_sizes() for node in generated)
        return nodes

    with config.patch(_post_fusion_custom_pass=note, force_disable_caches=True):
        step(torch.compile(layer, fullgraph=True))
    return sizes


def launches_and_bytes(tokens: int = 128) -> Iterator[Row]:
    """Launches and memory traffic of a layer of Llama-3-8B, outside matmuls and attention.

    Forward and backward in bf16, counted on a CPU at an eighth of the width. The bytes are those
    that each op reads and writes, per token, in widths. The compiler's are those of the loops that
    it fuses for a CPU, and it may fuse otherwise for a GPU.
    """
    model: Any = _llama(1).bfloat16()
    x = torch.randn(1, tokens, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    tables, incoming = model.rotary_emb(x, torch.arange(tokens)[None]), torch.randn_like(x)

    def step(layer: Any) -> None:
        y = layer(x, attention_mask=None, position_embeddings=tables)
        torch.autograd.grad(y, [x, *layer.parameters()], incoming)

    def fused(recompute: bool) -> nn.Module:
        layer = copy.deepcopy(model.layers[0])
        layers.fuse_layers(layer, recompute=recompute)
        return layer

    for name, count, layer in (
        ("Stock PyTorch", _eager_traffic, model.layers[0]),
        ("apex-adapt", _eager_traffic, fused(True)),
        ("apex-adapt, recompute=False", _eager_traffic, fused(False)),
        ("torch.compile", _compiled_traffic, model.layers[0]),
    ):
        sizes = count(layer, step)
        yield Row(name, {"Launches": len(sizes), "Bytes (widths)": sum(sizes) / tokens / WIDTH})
