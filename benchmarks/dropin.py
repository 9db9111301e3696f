"""What the `apex` names and `apex-adapt run` cost. Both need a new process."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Iterator

from .results import Row

_IMPORT = """
import time, torch
start = time.perf_counter()
import apex
first = time.perf_counter()
apex.amp, apex.optimizers, apex.normalization, apex.parallel, apex.fp16_utils
print(first - start, time.perf_counter() - start)
"""
_REDIRECT = """
import timeit, torch
from apex_adapt.compat._redirect import Target, redirect
x = torch.ones(4)
def times():
    calls = ("x.to('cpu')", "torch.empty(4, device='cpu')", "x + x")
    return [min(timeit.repeat(call, globals=globals(), number=5000)) / 5000 for call in calls]
before = times()
redirect(Target("cpu", "cpu", "gloo"))
print(*(after - plain for plain, after in zip(before, times())))
"""


def dropin() -> Iterator[Row]:
    """The cost of the `apex` names and of `apex-adapt run`.

    Medians over new processes. An import is timed after `import torch`. Much of the second row is
    one pass of Python's garbage collector over torch's objects.
    """
    imports = "import apex", "with amp, optimizers, normalization, parallel and fp16_utils"
    for case, seconds in zip(imports, _medians(_IMPORT, 7)):
        yield Row(case, {"Import (ms)": 1e3 * seconds})
    calls = "`.to` under run", "a factory under run", "any other op under run"
    for case, seconds in zip(calls, _medians(_REDIRECT, 3)):
        yield Row(case, {"Added per call (us)": 1e6 * seconds})


def _medians(script: str, rounds: int) -> list[float]:
    """The first round, which may write the bytecode, does not count."""
    shims = Path(__file__).parent.parent / "dropin/src"
    env = {**os.environ, "PYTHONPATH": str(shims), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", script]
    rows = [subprocess.check_output(command, env=env).split() for _ in range(1 + rounds)]
    return [statistics.median(map(float, column)) for column in zip(*rows[1:])]
