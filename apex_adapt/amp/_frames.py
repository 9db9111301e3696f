"""Keeps amp's own frames from the compiler, which takes each frame that starts after a graph break.

`torch.compiler.disable` does the same, but costs microseconds, and these run once per op or module.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

_frames: Any = torch._C._dynamo.eval_frame

set_compiler = _frames.set_eval_frame
"""Takes what compiles this thread's new frames, or None, and returns what did."""


def skip(function: Callable[..., Any]) -> None:
    """The compiler starts no graph at this function, but may inline it or compile what it calls."""
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(*actions))
    else:  # before torch 2.7
        _frames.skip_code(function.__code__)


def under(compiler: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the frames that it starts going to `compiler`, or with None to nobody."""

    def call(*args: Any, **kwargs: Any) -> Any:
        before = set_compiler(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(before)

    skip(call)
    return call
