"""torch_npu's ops for every other device, with torch_npu's names and signatures.

A result that only feeds one of the NPU's backward kernels is None here.
"""

from __future__ import annotations

from typing import Any, Callable

from . import _attention, _detection, _dropout, _plain, _transformer

__all__ = ["OPS"]

OPS: dict[str, Callable[..., Any]] = {
    name: getattr(module, name)
    for module in (_plain, _dropout, _transformer, _attention, _detection)
    for name in module.__all__
}
"""The one table of the ops. `apex-adapt run` installs it, and the tests and docs follow it."""
