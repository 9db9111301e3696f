"""What a decoder layer of Llama-3-8B keeps for backward, and what it moves. Counted, not timed."""

from __future__ import annotations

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
_NO_TRAFFIC = re.compile("::(add|b)?mm|scaled_dot_product|empty|_unsafe_view|mkldnn::_is")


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
        self.within_products = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.name() == "aten::addmm.out":  # It reads the sum so far, which `mm` would not.
            self.within_products += result.nbytes
        elif not (op.is_view or _NO_TRAFFIC.search(op.name())):
            tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
            self.sizes.append(sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors))
        return result


def _eager_traffic(layer: nn.Module, step: Callable[[Any], None]) -> tuple[int, int]:
    with _Traffic() as traffic:
        step(layer)
    return len(traffic.sizes), sum(traffic.sizes) + traffic.within_products


def _compiled_traffic(layer: nn.Module, step: Callable[[Any], None]) -> tuple[int, int]:
    """By the compiler's own account of each kernel that it generates."""
    from torch._inductor import config

    sizes: list[int] = []

    def note(nodes: list[Any]) -> list[Any]:
        generated = (n for n in nodes if not n.is_extern() and "Nop" not in type(n).__name__)
        sizes.extend(node.get_read_write_buffers_sizes() for node in generated)
        return nodes

    with config.patch(_post_fusion_custom_pass=note, force_disable_caches=True):
        step(torch.compile(layer, fullgraph=True))
    return len(sizes), sum(sizes)


class _Stack(nn.Module):
    """A model's layers and its last norm."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.layers, self.norm = model.layers, model.norm

    def forward(self, x: Tensor, tables: Any) -> Any:
        for layer in self.layers:
            x = layer(x, attention_mask=None, position_embeddings=tables)
        return self.norm(x)


def layer_traffic(way: str, tokens: int, recompute: bool = True) -> tuple[int, float]:
    """The launches of one more layer, and its bytes per token over the model's width."""

    def of_depth(depth: int) -> tuple[int, int]:
        def step(stack: Any) -> None:
            torch.autograd.grad(stack(x, tables), [x, *stack.parameters()], incoming)

        model: Any = _llama(depth).bfloat16()
        x = torch.randn(1, tokens, WIDTH, dtype=torch.bfloat16, requires_grad=True)
        tables, incoming = model.rotary_emb(x, torch.arange(tokens)[None]), torch.randn_like(x)
        if way == "fused":
            layers.fuse_layers(model, recompute=recompute)
        return (_compiled_traffic if way == "compiled" else _eager_traffic)(_Stack(model), step)

    (launches, moved), (fewer_launches, less_moved) = of_depth(2), of_depth(1)
    return launches - fewer_launches, (moved - less_moved) / tokens / WIDTH


def launches_and_bytes(tokens: int = 128) -> Iterator[Row]:
    """Launches and memory traffic of a layer of Llama-3-8B, outside matmuls and attention.

    Forward and backward in bf16, counted on a CPU at an eighth of the width, as the difference
    between two layers and one: a layer's last add is fused with the norm after it. The bytes are
    those that each op reads and writes, per token, in widths, with the sum that a matmul reads to
    add to it. The compiler's are those of the loops that it fuses for a CPU, and it may fuse
    otherwise for a GPU.
    """
    for name, way, recompute in (
        ("Stock PyTorch", "stock", False),
        ("apex-adapt", "fused", True),
        ("apex-adapt, recompute=False", "fused", False),
        ("torch.compile", "compiled", False),
    ):
        launches, moved = layer_traffic(way, tokens, recompute)
        yield Row(name, {"Launches": launches, "Bytes (widths)": moved})
