"""The JSON files in which a run is recorded.

A benchmark is a generator of `Row`s. Its docstring is its method: the first line is the title of
its table on the performance page, and the rest says what is measured and how.
"""

from __future__ import annotations

import inspect
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

import torch

import apex_adapt
from apex_adapt._bench.rows import Row as Row

FOLDER = Path(__file__).parent / "recorded"


Benchmark = Callable[[], Iterable[Row]]


def title(benchmark: Benchmark) -> str:
    return (inspect.getdoc(benchmark) or "").partition("\n")[0].rstrip(".")


def machine() -> dict[str, Any]:
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "device": apex_adapt.explain().splitlines()[1],
        "processor": processor[1] if processor else platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "simulated": any(name.startswith("tests.backends.") for name in sys.modules),
    }


def record(benchmark: Benchmark, rows: Sequence[Row]) -> Path:
    """Replaces this kind of device's recorded run of `benchmark`."""
    run = {
        "title": title(benchmark),
        "method": (inspect.getdoc(benchmark) or "").partition("\n")[2].strip(),
        "machine": machine(),
        "rows": [{"case": row.case, "figures": dict(row.figures)} for row in rows],
    }
    path = FOLDER / apex_adapt.device().type / f"{benchmark.__name__}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n")
    return path
