"""Our own ranges in torch's profiler.

A range is named only by a number, as torch does not escape names in its export. What the number
stands for is kept here.
"""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple

import torch

from .. import _torch
from ._costs import Cost

PREFIX = "apex_adapt#"


class Module(NamedTuple):
    name: str


class Call(NamedTuple):
    """A function that pyprof's interface has wrapped."""

    name: str
    stack: str


class Line(NamedTuple):
    """The file:line that caused the enclosing read by the host."""

    source: str


@dataclass
class Fused:
    """One of our own ops. It has a cost once it has returned, unless `skip` was set."""

    name: str
    cost: Cost | None = None
    skip: torch.Tensor | None = None  # read afterwards, as it lies on the device


STEP = "step"  # the end of an optimizer's step
END = "end"
HIDDEN = "hidden"  # work done only for the sake of watching

active: list[Any] | None = None
"""The meanings of the numbers, while a profile is recording."""


def begin(meaning: object) -> Any:
    if active is None:
        return None
    active.append(meaning)
    # `record_function` takes several times as long, and is itself an op.
    return _torch.enter_range(f"{PREFIX}{len(active) - 1}")


def end(handle: Any) -> None:
    if handle is not None:
        _torch.exit_range(handle)


@contextmanager
def marked(meaning: object) -> Iterator[None]:
    handle = begin(meaning)
    try:
        yield
    finally:
        end(handle)
