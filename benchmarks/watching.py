"""What the profiler costs: per iteration, in memory, and per op of a report."""

from __future__ import annotations

import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import nn

import apex_adapt
from apex_adapt import amp, profiler
from apex_adapt._bench.contenders import Ours
from apex_adapt._bench.timing import Trial, interleave

from .iteration import iteration_trial
from .results import Row

Watch = Callable[[nn.Module], ContextManager[Any]]

_WATCHES: dict[str, Watch] = {
    "plain": nullcontext,
    "profile": profiler.profile,
    "numerics": profiler.numerics,
}


def overhead() -> Iterator[Row]:
    """What the profiler adds to an iteration.

    The model has distilgpt2's architecture. Its weights are random, which changes no time.
    """
    from transformers import GPT2Config, GPT2LMHeadModel

    device = apex_adapt.device()
    shape = (1, 64) if device.type == "cpu" else (16, 512)
    x, y = torch.randint(256, (2, *shape)).to(device)
    for level in ("O1", "O2"):
        with device:
            model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
        iteration = iteration_trial(Ours(model, level), (x, y))
        trials = {name: _second_of_two(iteration, watch, model) for name, watch in _WATCHES.items()}
        times = interleave(trials, rounds=5, warmup=0)
        plain = times.pop("plain")
        ratios = {f"With {name} (times that)": seconds / plain for name, seconds in times.items()}
        yield Row(f"{level}, batch {shape}", {"Plain (ms)": plain * 1e3, **ratios})
        amp.reset()


def _second_of_two(iteration: Trial, watch: Watch, model: nn.Module) -> Trial:
    """The second includes the settling of the first."""

    def trial() -> float:
        with watch(model):
            iteration()
            return iteration()

    return trial


def large_report() -> Iterator[Row]:
    """The time that a large profile takes.

    The second figure is that of saving the trace, loading it, and writing every form of the report.
    """
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(125)))
    model, x = model.to(apex_adapt.device()), torch.ones(4, 8, device=apex_adapt.device())
    for iterations in (25, 102):
        with profiler.profile(model) as report:
            for _ in range(iterations):
                model(x).sum().backward()
            times = [time.perf_counter()]
        times.append(time.perf_counter())
        with tempfile.TemporaryDirectory() as folder:
            report.save(Path(folder, "trace.json"))
            report = profiler.load(Path(folder, "trace.json"))
            report.table()
            for save in (report.save_html, report.save_csv, report.save_chrome_trace):
                save(Path(folder, "output"))
        times.append(time.perf_counter())
        figures = {"Ending the block (s)": times[1] - times[0], "Reports (s)": times[2] - times[1]}
        yield Row(f"{len(report.ops):,} ops", figures)
