"""What a profiler needs of a backend: the device's events, and ranges for the vendor's tools."""

from __future__ import annotations

import json
import re
import tempfile
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, ContextManager, Dict, Iterable, Iterator

import torch

from .. import _torch

Event = Dict[str, Any]

_OPENING = re.compile(r'(^\s*|"traceEvents"\s*:\s*)\[\s*')
_SEPARATOR = re.compile(r"[\s,]*")


class Tracing:
    """Every `Backend` has these. The defaults serve any device that torch's own profiler knows."""

    def record(self, device: torch.device) -> ContextManager[Iterable[Event]]:
        """Profiles a block, with shapes. Afterwards its events can be read, once.

        They are in the form of `torch.profiler`'s Chrome trace.
        """
        known = torch.profiler.ProfilerActivity
        activities = {known.CPU, getattr(known, device.type.upper(), known.CPU)}
        if _torch.kineto_available():
            options = {"record_shapes": True, **_for_export_only()}
            return exported_events(torch.profiler.profile(activities=activities, **options))
        if device.type != "cpu":
            raise RuntimeError(
                f"this torch was built without Kineto, so it cannot time kernels on {device}. "
                "Install torch from PyPI."
            )
        return _host_events()

    def annotate(self, label: str) -> ContextManager[object]:
        """A range for the vendor's own tools to show."""
        return nullcontext()


def _for_export_only() -> dict[str, Any]:
    """Newer torches can leave out their own list of the events, which is slow to make and free."""
    config: Any = _torch.ExperimentalConfig
    return {"experimental_config": config(trace_only=True)} if hasattr(config, "trace_only") else {}


@contextmanager
def exported_events(profiler: Any) -> Iterator[Iterable[Event]]:
    """Runs a profiler with torch's interface. The events are those of its Chrome trace."""
    exports: list[str] = []
    with profiler:
        yield chain.from_iterable(map(_parsed, exports))  # lazy, so it sees what is added below
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        profiler.profiler = None  # its results, which a cycle would keep until the next collection
        exports.append(path.read_text("utf-8", "replace") if path.exists() else "")


def _parsed(text: str) -> Iterator[Event]:
    """One event at a time, as all of them at once would take five times the size of the text."""
    decoder, before = json.JSONDecoder(strict=False), _OPENING.search(text)
    try:
        while before is not None and not text.startswith("]", before.end()):
            event, end = decoder.raw_decode(text, before.end())
            yield event
            before = _SEPARATOR.match(text, end)
    except ValueError:
        before = None
    if before is None:
        raise RuntimeError(
            "the device's profiler wrote no readable trace. Its own messages may say why. With "
            "some torches, a quote in a record_function's name does this."
        )


@contextmanager
def _host_events() -> Iterator[list[Event]]:
    """Without Kineto, as in some builds of conda-forge, torch exports only names and times."""
    events: list[Event] = []
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        yield events
    origin = profiler.kineto_results.trace_start_ns()
    for event in profiler.kineto_results.events():
        is_range = event.scope() == _torch.RecordScope.USER_SCOPE.value
        args = {
            "Input Dims": event.shapes(),
            "Input type": event.dtypes(),
            "Concrete Inputs": list(map(str, event.concrete_inputs())),
            "Sequence number": event.sequence_nr(),
            "Fwd thread id": event.fwd_thread_id(),
        }
        events.append(
            {
                "ph": "X",
                "cat": "user_annotation" if is_range else "cpu_op",
                "name": event.name(),
                "tid": event.start_thread_id(),
                "ts": (event.start_ns() - origin) / 1000,
                "dur": event.duration_ns() / 1000,
                "args": args,
            }
        )
