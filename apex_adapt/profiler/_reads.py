"""Marks each read of a tensor's value by the host with the line of source that caused it.

The marks are made in the dispatcher, so they catch implicit reads such as boolean indexing, and
other ops pay nothing for them.
"""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from typing import Any, Callable, ContextManager, Iterator

import torch

from .. import _torch
from ..dispatch import _patches
from . import _marks
from ._costs import READS

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    runpy.run_path.__code__.co_filename,
)


def marked() -> ContextManager[None]:
    ops = (getattr(torch.ops.aten, name).default for name in READS)
    return _patches.marked_reads({op: _kernel(op) for op in ops})


def callers() -> Iterator[str]:
    """file:line of each caller outside torch and this package, the innermost first."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            yield f"{frame.f_code.co_filename}:{line}"


def _kernel(op: Any) -> Callable[..., Any]:
    def kernel(keys: _torch.DispatchKeySet, *args: Any) -> Any:
        _marks.end(_marks.begin(_marks.Line(next(callers(), ""))))
        return op.redispatch(keys.remove(_torch.DispatchKey.BackendSelect), *args)

    return kernel
