"""The host's resident memory, as Linux counts it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable, Iterator

from apex_adapt._bench.contenders import Ours
from examples.tiny_lm import TinyLM

from .iteration import iteration_trial, random_batch
from .results import Row


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def added_peak(work: Callable[[], object]) -> float:
    """The MiB that `work` holds at its peak, beyond what was resident before it."""
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before


def long_run() -> Iterator[Row]:
    """Growth in memory over a long run.

    The change in the resident size over 1,000 iterations of a small transformer.
    """
    for level in ("O1", "O2"):
        ours = Ours(TinyLM(width=64, layers=2), level, combine_grad=True)
        iteration, readings = iteration_trial(ours, random_batch(1)), []
        for steps in (100, 1000):
            for _ in range(steps):
                iteration()
            readings.append(megabytes("VmRSS"))
        yield Row(level, {"Growth (MiB)": f"{readings[1] - readings[0]:.1f}"})
