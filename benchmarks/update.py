"""The update against the limit of memory bandwidth, its cost in Python, and how its time grows."""

from __future__ import annotations

import gc
import sys
from functools import partial
from typing import Any, Callable, Iterator
from unittest import mock

import torch

import apex_adapt
from apex_adapt import amp, optimizers
from apex_adapt._bench.contenders import HYPERPARAMETERS, Ours
from apex_adapt._bench.timing import Trial, interleave, timed
from apex_adapt._bench.update import (
    DISTILGPT2,
    SMALL_TENSORS,
    VARIANTS,
    gpt2_shapes,
    parameters,
    update_trial,
)

from .results import Row


def step() -> Iterator[Row]:
    """`FusedAdam.step()` alone, against the limit of memory.

    In fp32. Adam reads four values per parameter and writes three. An in-place multiply, which
    reads and writes one, shows what the memory can do.
    """
    ours, stock = (list(parameters(DISTILGPT2).parameters()) for _ in range(2))
    for param in ours + stock:
        param.grad = torch.randn_like(param)
    count = sum(param.numel() for param in ours)
    plain = torch.ones(count, device=apex_adapt.device())
    trials = {
        "ours": timed(optimizers.FusedAdam(ours, **HYPERPARAMETERS).step),
        "stock": timed(torch.optim.AdamW(stock, fused=True, **HYPERPARAMETERS).step),
        "multiply": timed(lambda: plain.mul_(1.0001)),
    }
    times = interleave(trials, rounds=21)
    figures = {
        "Ours (ms)": times["ours"] * 1e3,
        "torch fused (ms)": times["stock"] * 1e3,
        "Ours (GB/s)": 28 * count / times["ours"] / 1e9,
        "Multiply (GB/s)": 8 * count / times["multiply"] / 1e9,
    }
    yield Row("distilgpt2's shapes", figures)


def python_calls() -> Iterator[Row]:
    """The Python calls of an update.

    Calls of functions of the `apex_adapt` package in one `scale_loss`, clip, `step` and `zero_grad`
    on GPT-2's 148 tensors, from `sys.setprofile`. A generator counts each time that it resumes.
    """
    for level in ("O1", "O2"):
        calls = {}
        for variant in ("Default", "combine_grad"):
            model = parameters(gpt2_shapes(layers=12, width=4))
            trial = update_trial(Ours(model, level, **VARIANTS[variant]))
            for _ in range(3):
                trial()
            with mock.patch("apex_adapt._bench.update.now", float):  # The clock makes calls too.
                calls[variant] = _calls_in(trial)
        yield Row(level, calls)


def _calls_in(action: Callable[[], object]) -> int:
    calls = 0

    def count(frame: Any, event: str, _: object) -> None:
        nonlocal calls
        module = frame.f_globals.get("__name__", "")
        calls += event == "call" and module.startswith("apex_adapt.") and "_bench" not in module

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def scaling() -> Iterator[Row]:
    """How time grows with size.

    The time of the larger case over that of the smaller, which is 10 where growth is linear.
    torch's own `add_param_group` is quadratic, so those two rows are of the time beyond it.
    """
    cases = {
        "16M to 160M parameters": ([(160_000,)] * 100, [(1_600_000,)] * 100),
        "2,000 to 20,000 tensors": (SMALL_TENSORS, SMALL_TENSORS * 10),
    }
    for name, sizes in cases.items():
        for level in ("O1", "O2"):
            one, ten = (update_trial(Ours(parameters(shapes), level)) for shapes in sizes)
            yield _growth(f"The update at {level}, {name}", one, ten, rounds=15)
            del one, ten
            amp.reset()
    for kind in (optimizers.FusedAdam, torch.optim.AdamW):
        one, ten = (partial(_add_groups, kind, count) for count in (100, 1000))
        yield _growth(f"{kind.__name__}.add_param_group at O2, 100 to 1,000 times", one, ten)
    one, ten = (partial(_initialize_optimizers, count) for count in (40, 400))
    yield _growth("initialize at O2, with 40 to 400 optimizers", one, ten)


def _growth(case: str, one: Trial, ten: Trial, rounds: int = 5) -> Row:
    gc.freeze()  # or one pass of the collector over torch's own objects would outweigh a case
    times = interleave({"one": one, "ten": ten}, rounds)
    gc.unfreeze()
    return Row(case, {"Larger (ms)": times["ten"] * 1e3, "Growth": times["ten"] / times["one"]})


def _add_groups(kind: Any, count: int) -> float:
    model = parameters([(4,)] * (count + 1))
    first, *others = model.parameters()
    optimizer = amp.initialize(model, kind([first]), opt_level="O2", verbosity=0)[1]
    original, in_torch = torch.optim.Optimizer.add_param_group, []

    def add_and_time(*arguments: Any) -> None:
        in_torch.append(timed(partial(original, *arguments))())

    with mock.patch.object(torch.optim.Optimizer, "add_param_group", add_and_time):
        seconds = timed(lambda: [optimizer.add_param_group({"params": [x]}) for x in others])()
    amp.reset()
    return seconds - sum(in_torch)


def _initialize_optimizers(count: int) -> float:
    model = parameters([(4,)] * count)
    many = [optimizers.FusedAdam([param]) for param in model.parameters()]
    seconds = timed(lambda: amp.initialize(model, many, opt_level="O2", verbosity=0))()
    amp.reset()
    return seconds
