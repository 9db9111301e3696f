"""Whole training steps of transformers' Llama: forward, backward, clip and AdamW."""

from __future__ import annotations

import copy
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import nn

import apex_adapt
from apex_adapt import layers
from apex_adapt._bench.timing import interleave, timed

from .results import Row
from .training import (
    LARGE_VOCABULARY,
    SMOLLM2,
    Recipe,
    Result,
    Shape,
    Step,
    compare,
    ours,
    ours_compact,
    stock,
)

SMALL_VOCABULARY = Shape(8192, 512, 1536, 4, 8, (2, 512))
NARROW = Shape(64, 32, 96, 32, 4, (1, 4))
BILLION = Shape(49152, 2048, 8192, 12, 32, (4, 2048))


def llama(shape: Shape, **options: Any) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=shape.batch[1],
        use_cache=False,
        **options,
    )
    return LlamaForCausalLM(config)


def _smollm2(shape: Shape) -> nn.Module:
    return llama(shape, num_key_value_heads=shape.heads // 3, tie_word_embeddings=True)


def _smollm2_with_lora(shape: Shape) -> nn.Module:
    peft = import_module("peft")
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(_smollm2(shape), config)


def liger(model: nn.Module) -> Step:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)
    return stock(model, autocast=True)


def _rows(shape: Shape, results: Mapping[str, Result]) -> Iterator[Row]:
    """Each result beside the first."""
    first = next(iter(results.values()))
    for name, result in results.items():
        figures: dict[str, float | str] = {
            "Step (ms)": result.seconds * 1e3,
            "Tokens per second": shape.batch[0] * shape.batch[1] / result.seconds,
            "Speed (times stock's)": first.seconds / result.seconds,
            "Peak above the weights (MiB)": result.megabytes,
            "Memory (% of stock's)": 100 * result.megabytes / first.megabytes,
            "Last loss": f"{result.loss:.4f}",
        }
        if result.share_in_products is not None:
            figures["In matmuls and attention (%)"] = 100 * result.share_in_products
        yield Row(name, figures)


def _in_fp32(shape: Shape) -> Iterator[Row]:
    recipes: dict[str, Recipe] = {
        "Stock PyTorch": stock,
        "apex-adapt": ours,
        "torch.compile": partial(stock, compiled=True),
    }
    on_cpu = apex_adapt.device().type == "cpu"
    return _rows(shape, compare(llama, shape, recipes, rounds=7, profile=on_cpu))


def whole_step() -> Iterator[Row]:
    """The best case: a Llama whose head is three quarters of its work, in fp32.

    Forward, backward, clip and AdamW of transformers' Llama with a vocabulary of 49,152, width 256,
    an MLP of 768 and 4 layers, on 4 x 512 tokens. Stock is eager, with `AdamW(fused=True)`.
    apex-adapt is `fuse_layers(model, loss=True)` and `FusedAdam`. Each has its own process and the
    default allocator, and they take steps in turn; times are medians. On a CPU, memory is the
    process's resident peak, which for `torch.compile` includes the compiler.
    """
    return _in_fp32(LARGE_VOCABULARY)


def whole_step_small_vocabulary() -> Iterator[Row]:
    """A whole training step of a Llama whose vocabulary matters less, in fp32.

    As the other whole step, with a vocabulary of 8,192, width 512, an MLP of 1,536 and 4 layers, on
    2 x 512 tokens. The head has a quarter of the arithmetic here, and three quarters there.
    """
    return _in_fp32(SMALL_VOCABULARY)


def _beside_stock(build: Callable[[Shape], nn.Module], shape: Shape) -> Iterator[Row]:
    recipes: dict[str, Recipe] = {"Stock PyTorch": stock, "apex-adapt": ours}
    return _rows(shape, compare(build, shape, recipes, rounds=3))


def smollm2(shape: Shape = SMOLLM2) -> Iterator[Row]:
    """A whole training step of SmolLM2-135M, in fp32.

    The published model's shape, with random weights, on 1,024 tokens. Forward, backward, clip and
    AdamW: stock is eager, with `AdamW(fused=True)`, and apex-adapt is `fuse_layers(model,
    loss=True)` and `FusedAdam`. Each has its own process, and they take steps in turn.
    """
    return _beside_stock(_smollm2, shape)


def smollm2_lora(shape: Shape = SMOLLM2) -> Iterator[Row]:
    """A whole training step of SmolLM2-135M with LoRA, in fp32.

    As the step of the whole model, with PEFT's adapters of rank 16 on all linear layers.
    """
    return _beside_stock(_smollm2_with_lora, shape)


def smollm2_compiled(shape: Shape = SMOLLM2) -> Iterator[Row]:
    """The steps of SmolLM2-135M beside `torch.compile`.

    As the two steps beside eager, but stock is compiled, which takes minutes. The share in matmuls
    and attention is that of two more steps, from `torch.profiler`.
    """
    for name, build in (("whole", _smollm2), ("LoRA", _smollm2_with_lora)):
        recipes: dict[str, Recipe] = {
            f"torch.compile, {name}": partial(stock, compiled=True),
            f"apex-adapt, {name}": ours,
        }
        on_cpu = apex_adapt.device().type == "cpu"
        yield from _rows(shape, compare(build, shape, recipes, rounds=3, profile=on_cpu))


def host_bound(shape: Shape = NARROW) -> Iterator[Row]:
    """Forward and backward where the host is the limit.

    A Llama of 32 layers and width 32, on 4 tokens. Its kernels take no time to speak of, as for a
    small batch on an accelerator, so this is the cost of Python, the dispatcher and autograd.
    """

    def step(model: nn.Module) -> None:
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()

    device = apex_adapt.device()
    tokens, eager = torch.randint(shape.vocabulary, shape.batch).to(device), llama(shape).to(device)
    models = {"Stock PyTorch": eager, "apex-adapt": copy.deepcopy(eager)}
    layers.fuse_layers(models["apex-adapt"])
    seconds = interleave({name: timed(partial(step, m)) for name, m in models.items()}, 41, 3)
    for name, time in seconds.items():
        speed = seconds["Stock PyTorch"] / time
        yield Row(name, {"Time (ms)": time * 1e3, "Speed (times stock's)": speed})


def whole_step_bf16() -> Iterator[Row]:
    """A whole training step of a Llama, in bf16.

    The model and method of the whole step in fp32. Stock runs under `torch.autocast`. Its time is
    a fair one only on a processor that multiplies bf16 matrices.
    """
    recipes: dict[str, Recipe] = {
        "Stock PyTorch, autocast": partial(stock, autocast=True),
        "apex-adapt, autocast": partial(ours, autocast=True),
        'apex-adapt, O2 and storage="8bit"': ours_compact,
    }
    return _rows(LARGE_VOCABULARY, compare(llama, LARGE_VOCABULARY, recipes, rounds=5))


def whole_step_billion(shape: Shape = BILLION) -> Iterator[Row]:
    """A whole training step of a Llama of a billion parameters, in bf16.

    Vocabulary 49,152, width 2,048, an MLP of 8,192 and 12 layers, on 4 x 2,048 tokens. All but the
    O2 row keep fp32 weights under `torch.autocast`. The contenders run one after another, since no
    device holds them all; stock needs about 45 GB. Memory is what torch's allocator handed out.
    """
    recipes: dict[str, Recipe] = {
        "Stock PyTorch, autocast": partial(stock, autocast=True),
        "apex-adapt, autocast": partial(ours, autocast=True),
        'apex-adapt, O2 and storage="8bit"': ours_compact,
        "torch.compile, autocast": partial(stock, autocast=True, compiled=True),
    }
    has_liger = find_spec("liger_kernel") is not None
    if has_liger:
        recipes["Liger Kernel, autocast"] = liger
    results = {}
    for name, recipe in recipes.items():
        results.update(compare(llama, shape, {name: recipe}, rounds=11))
    yield from _rows(shape, results)
    if not has_liger:
        yield Row("Liger Kernel, autocast", {"Step (ms)": "liger-kernel is not installed"})
