"""What a benchmark yields, and the JSON files in which a run is recorded.

A benchmark is a generator of `Row`s. Its docstring is its method: the first line is the title of
its table on the performance page, and the rest says what is measured and how.
"""

from __future__ import annotations

import inspect
import json
import platform
import re
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import torch

import apex_adapt

FOLDER = Path(__file__).parent / "recorded"


class Row(NamedTuple):
    """One case, with a figure per column. A column's name has its unit, as in "Ours (ms)"."""

    case: str
    figures: Mapping[str, float | str]

    def __str__(self) -> str:
        cells = (f"{column} {formatted(value)}" for column, value in self.figures.items())
        return f"{self.case}: {', '.join(cells)}"


Benchmark = Callable[[], Iterable[Row]]


def formatted(figure: float | str) -> str:
    """A whole number as it is, and any other to three significant digits."""
    if isinstance(figure, str):
        return figure
    if isinstance(figure, int) or abs(figure) >= 100:
        return f"{figure:,.0f}"
    return f"{figure:#.3g}".rstrip(".")


def machine() -> dict[str, Any]:
    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "device": apex_adapt.explain().splitlines()[1],
        "processor": processor[1] if processor else platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def record(benchmark: Benchmark, rows: Sequence[Row]) -> Path:
    """Replaces this kind of device's recorded run of `benchmark`."""
    title, _, method = (inspect.getdoc(benchmark) or "").partition("\n")
    run = {
        "title": title.rstrip("."),
        "method": method.strip(),
        "machine": machine(),
        "rows": [{"case": row.case, "figures": dict(row.figures)} for row in rows],
    }
    path = FOLDER / apex_adapt.device().type / f"{benchmark.__name__}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1) + "\n")
    return path
