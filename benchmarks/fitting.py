"""The memory that it takes to fine-tune Llama-3-8B, and that saving it changes no loss."""

from __future__ import annotations

import gc
from contextlib import nullcontext
from importlib import import_module
from typing import Any, Callable, Iterator, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import apex_adapt
from apex_adapt import amp, layers, optimizers
from apex_adapt._bench.timing import Trial, interleave, timed
from apex_adapt.amp import _widen
from apex_adapt.optimizers import _offload
from examples.text import read_text

from .results import Row

_GB = 64 / 1e9  # Each size is an eighth of the real one, so each tensor has 1/64 of its bytes.
_TOKENS = 512


class Way(NamedTuple):
    ours: bool = True
    lora: bool = False
    checkpoints: bool = False
    in_backward: bool = False
    offload: bool = False


def _llama(way: Way) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=16_032,
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=32,
        num_attention_heads=4,
        num_key_value_heads=1,
        use_cache=False,
        attn_implementation="sdpa",
    )
    model = LlamaForCausalLM(config).to(torch.bfloat16 if way.ours or way.lora else torch.float32)
    if way.checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if way.lora:
        peft = import_module("peft")  # A rank of 16 is scaled as the widths are.
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    return model.to(apex_adapt.device())


def _trainer(way: Way) -> Callable[[int], None]:
    """Returns a function that trains for one step on that many tokens."""
    model, device = _llama(way), apex_adapt.device()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer: Any = torch.optim.AdamW(params, fused=True)
    if way.ours:
        layers.fuse_layers(model, loss=True)
        optimizer = optimizers.FusedAdamW(params, storage="8bit", offload=way.offload)
        if way.in_backward:
            optimizer.step_in_backward(max_grad_norm=1.0)
    amp.initialize(model, optimizer, way.ours, "O2", loss_scale=1, verbosity=0, combine_grad=False)
    _widen.widen(set())  # An accelerator makes no fp32 copies for its matmuls.

    def step(tokens: int) -> None:
        ids = torch.randint(16_032, (1, tokens)).to(device)
        casts = not (way.ours or way.lora)
        with torch.autocast(device.type, torch.bfloat16) if casts else nullcontext():
            loss = model(ids, labels=ids).loss
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _host_peak(work: Callable[[], object]) -> tuple[int, int]:
    """The most that torch's allocator has out during `work`, and what is left, in added bytes."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
        gc.collect()
    events: Any = profiler.profiler.kineto_results.events()
    changes = sorted((x.start_ns(), x.nbytes()) for x in events if x.name() == "[memory]")
    totals = torch.tensor([size for _, size in changes]).cumsum(0)
    return int(totals.max()), int(totals[-1])


def _peak(way: Way) -> float:
    steps: list[Callable[[int], None]] = []

    def warm_up() -> None:
        steps.append(_trainer(way))
        steps[0](2)

    held = _host_peak(warm_up)[1]
    peak = held + _host_peak(lambda: steps[0](_TOKENS))[0]
    amp.reset()
    steps.clear()
    gc.collect()
    return peak * _GB


def fitting() -> Iterator[Row]:
    """The peak memory of a step of Llama-3-8B on 4,096 tokens, with AdamW.

    Counted at torch's allocator on a model of an eighth of each size, whose tensors have 1/64 of
    their real bytes, and given at full scale. Ours is bf16 at O2, with `fuse_layers(loss=True)` and
    `storage="8bit"`. Stock is autocast, or for LoRA a bf16 base with PEFT's fp32 adapters.
    """
    for name, way in (("Whole model", Way()), ("LoRA of rank 16", Way(lora=True))):
        yield Row(name, {"Stock (GB)": _peak(way._replace(ours=False)), "Ours (GB)": _peak(way)})
    way = Way(checkpoints=True)
    stock = _peak(way._replace(ours=False))
    yield Row("Whole model, checkpointing", {"Stock (GB)": stock, "Ours (GB)": _peak(way)})
    ours = _peak(way._replace(in_backward=True))
    yield Row("The same, with step_in_backward", {"Stock (GB)": stock, "Ours (GB)": ours})


def fitting_losses(steps: int = 6) -> Iterator[Row]:
    """A fine-tune of the published SmolLM2-135M with each way to save memory.

    Six steps on 256 tokens of Python's language reference, at O2 in bf16 with `storage="8bit"`.
    On a CPU, offloading only adds its copies.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, device = "HuggingFaceTB/SmolLM2-135M", apex_adapt.device()
    text = AutoTokenizer.from_pretrained(name)(read_text(None)[:20_000], return_tensors="pt")
    batches = text.input_ids[:, : steps * 256].to(device).split(256, dim=1)

    def trial(way: Way, recompute: bool, losses: list[float]) -> Trial:
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        layers.fuse_layers(model.to(device).train(), loss=True, recompute=recompute)
        optimizer = optimizers.FusedAdamW(
            model.parameters(), lr=1e-4, storage="8bit", offload=way.offload
        )
        amp.initialize(model, optimizer, opt_level="O2", verbosity=0, combine_grad=False)
        if way.in_backward:
            optimizer.step_in_backward()

        def step() -> None:
            tokens = batches[len(losses)]
            loss = model(tokens, labels=tokens, use_cache=False).loss
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

        return timed(step)

    ways = {
        "recompute=False": (Way(), False),
        "Default": (Way(), True),
        "step_in_backward": (Way(in_backward=True), True),
        "offload=True": (Way(offload=True), True),
    }
    losses: dict[str, list[float]] = {case: [] for case in ways}
    trials = {case: trial(*way, losses[case]) for case, way in ways.items()}
    for case, seconds in interleave(trials, steps - 1, warmup=1).items():
        first, last = (f"{losses[case][index]:.6f}" for index in (0, -1))
        yield Row(case, {"First loss": first, "Last loss": last, "Step (ms)": seconds * 1e3})


class _Copies(TorchDispatchMode):
    """The bytes that go between the host and the device."""

    def __init__(self) -> None:
        super().__init__()
        self.to_host = self.to_device = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if op in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            self.to_host += result.nbytes * (result.is_cpu and not tensors[-1].is_cpu)
            self.to_device += result.nbytes * (tensors[-1].is_cpu and not result.is_cpu)
        return result


def fitting_offloaded() -> Iterator[Row]:
    """The same with checkpointing and `offload=True`.

    Counted and scaled in the same way. The device's peak is its allocator's. The host's is the
    bytes of the weights' twins, their gradients and their state as the step begins.
    """
    device: Any = getattr(torch, apex_adapt.device().type)
    step, copies, on_host = _trainer(Way(checkpoints=True, offload=True)), _Copies(), []

    def count(optimizer: Any, *_: object) -> None:
        own = optimizer._gradients.own
        state = [x for entry in optimizer.state.values() for x in entry.values()]
        on_host.append(sum(x.nbytes for x in [*own.weights, *own.read()[0].tensors, *state]))

    # This scratch memory has a fixed size, which must be scaled as the model is.
    with patch.object(_offload, "_CHECKED_AT_ONCE", _offload._CHECKED_AT_ONCE // 64):
        step(2)
        device.reset_peak_memory_stats()
        with copies, register_optimizer_step_pre_hook(count):
            step(_TOKENS)
    figures = {
        "Device (GB)": device.max_memory_allocated() * _GB,
        "Host (GB)": on_host[0] * _GB,
        "To the host (GB)": copies.to_host * _GB,
        "To the device (GB)": copies.to_device * _GB,
    }
    yield Row("Whole model, checkpointing, offload", figures)
