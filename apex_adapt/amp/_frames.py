"""Keeps amp's own frames from the compiler, which takes each frame that starts after a graph break.

`torch.compiler.disable` does the same, but costs microseconds, and these run once per op or module.
"""

from __future__ import annotations

from typing import Any, Callable

from .. import _torch


def under(compiler: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the frames that it starts going to `compiler`, or with None to nobody."""

    def call(*args: Any, **kwargs: Any) -> Any:
        before = _torch.set_frame_compiler(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            _torch.set_frame_compiler(before)

    _torch.skip_frames_of(call)
    return call
