"""The ways to train a language model that are compared, each run in a process of its own."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor, nn

import apex_adapt
from apex_adapt import amp, layers, optimizers
from apex_adapt._bench.contenders import HYPERPARAMETERS, MAX_NORM
from apex_adapt._bench.timing import interleave, timed

from .memory import megabytes

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::_scaled_dot_product", "mkldnn::")


class Shape(NamedTuple):
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    batch: tuple[int, int]


SMOLLM2 = Shape(49152, 576, 1536, 30, 9, (1, 1024))  # that of the published SmolLM2-135M
LARGE_VOCABULARY = Shape(49152, 256, 768, 4, 4, (4, 512))

Step = Callable[[Tensor], Tensor]  # trains on a batch of tokens, and returns the loss
Recipe = Callable[[nn.Module], Step]


def _autocast(enabled: bool) -> Any:
    return torch.autocast(apex_adapt.device().type, torch.bfloat16) if enabled else nullcontext()


def stock(model: nn.Module, autocast: bool = False, compiled: bool = False) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **HYPERPARAMETERS)
    forward = torch.compile(model) if compiled else model

    def step(tokens: Tensor) -> Tensor:
        with _autocast(autocast):
            loss = forward(tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def ours(model: nn.Module, autocast: bool = False) -> Step:
    layers.fuse_layers(model, loss=True)
    optimizer = optimizers.FusedAdam(model.parameters(), **HYPERPARAMETERS)

    def step(tokens: Tensor) -> Tensor:
        with _autocast(autocast):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.clip_optimizer_grad_norm_fused(MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def ours_compact(model: nn.Module) -> Step:
    """O2 in bf16, with the optimizer's state in 8 bits."""
    layers.fuse_layers(model, loss=True)
    optimizer = optimizers.FusedAdam(model.parameters(), storage="8bit", **HYPERPARAMETERS)
    amp.initialize(model, optimizer, opt_level="O2", half_dtype=torch.bfloat16, verbosity=0)

    def step(tokens: Tensor) -> Tensor:
        loss = model(tokens, labels=tokens).loss
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.clip_optimizer_grad_norm_fused(MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


class Result(NamedTuple):
    seconds: float
    megabytes: float
    """The peak above the weights: activations, gradients and the optimizer's state."""

    loss: float
    """That of the last step. Every recipe starts from the same weights and sees the same batch."""

    share_in_products: float | None


def compare(
    build: Callable[[Shape], nn.Module],
    shape: Shape,
    recipes: Mapping[str, Recipe],
    rounds: int,
    profile: bool = False,
) -> dict[str, Result]:
    """Trains with each recipe, a step at a time in turn. `profile` finds the share in products."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, context, _start, (build, shape, each)))
            for name, each in recipes.items()
        }

        def ask(name: str, method: str) -> Any:
            return workers[name].submit(_call, method).result()

        seconds = interleave({name: partial(ask, name, "step") for name in workers}, rounds, 1)
        return {
            name: Result(
                seconds[name],
                ask(name, "peak_megabytes"),
                ask(name, "last_loss"),
                ask(name, "share_in_products") if profile else None,
            )
            for name in workers
        }


class _Run:
    """One recipe's training, in its process."""

    def __init__(self, build: Callable[[Shape], nn.Module], shape: Shape, recipe: Recipe) -> None:
        self._device = apex_adapt.device()
        # The first optimizer of a process imports much of torch, which is no cost of a step.
        torch.optim.SGD([torch.zeros(1)]).step()
        torch.manual_seed(0)
        self._tokens = torch.randint(shape.vocabulary, shape.batch).to(self._device)
        model = build(shape).to(self._device).train()
        without_weights = self._megabytes(peak=False) - _megabytes_of(model)
        self._step = recipe(model)
        self._baseline = without_weights + _megabytes_of(model)
        self._losses: list[Tensor] = []

    def step(self) -> float:
        if len(self._losses) == 1:  # the first step also allocates state, and may compile
            self._reset_peak()
        return timed(lambda: self._losses.append(self._step(self._tokens)))()

    def last_loss(self) -> float:
        return self._losses[-1].item()

    def peak_megabytes(self) -> float:
        return self._megabytes(peak=True) - self._baseline

    def share_in_products(self) -> float:
        """On a CPU: the time inside matmuls and attention, over that of the profiled steps."""
        with torch.profiler.profile() as profiler:
            seconds = sum(self.step() for _ in range(2))
        events = (event for event in profiler.key_averages() if event.key.startswith(_PRODUCTS))
        return sum(event.self_cpu_time_total for event in events) / 1e6 / seconds

    def _megabytes(self, peak: bool) -> float:
        if self._device.type == "cpu":
            return megabytes("VmHWM" if peak else "VmRSS")
        module = getattr(torch, self._device.type)
        return (module.max_memory_allocated() if peak else module.memory_allocated()) / 2**20

    def _reset_peak(self) -> None:
        if self._device.type == "cpu":
            Path("/proc/self/clear_refs").write_text("5")
        else:
            getattr(torch, self._device.type).reset_peak_memory_stats()


def _megabytes_of(model: nn.Module) -> float:
    return sum(param.nbytes for param in model.parameters()) / 2**20


_run: _Run


def _start(*arguments: Any) -> None:
    global _run
    _run = _Run(*arguments)


def _call(method: str) -> Any:
    return getattr(_run, method)()
