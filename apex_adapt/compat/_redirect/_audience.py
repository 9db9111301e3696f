"""Shows each caller its own version of an attribute.

The script is told that its vendor's device is there. A library that asks is told the truth, or it
would call that vendor's kernels; what it then does with the device is still redirected. torch and
this package always see the originals.
"""

from __future__ import annotations

import sys
import sysconfig
from enum import IntEnum
from functools import lru_cache
from types import FrameType, ModuleType
from typing import Any, Mapping

_FRAMEWORK = ("torch", "torch_npu", "apex_adapt", "apex_adapt_backends")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")


class Caller(IntEnum):
    FRAMEWORK = 0
    LIBRARY = 1
    SCRIPT = 2


script_packages = {"__main__", "__mp_main__"}
"""These count as the script's own even if they are installed. Add to it before any is imported."""


def caller(frame: FrameType) -> Caller:
    name = frame.f_globals.get("__package__") or frame.f_globals.get("__name__")
    return _classify(name, frame.f_code.co_filename)


@lru_cache(maxsize=None)
def _classify(module: str | None, file: str) -> Caller:
    if module is None:  # as when torch.compile evaluates a guard
        return Caller.FRAMEWORK
    top = module.partition(".")[0]
    if top in _FRAMEWORK:
        return Caller.FRAMEWORK
    if top in script_packages:
        return Caller.SCRIPT
    if "/site-packages/" in file or "/dist-packages/" in file:
        return Caller.LIBRARY
    return Caller.FRAMEWORK if file.startswith(_STANDARD_LIBRARY) else Caller.SCRIPT


def show(module: ModuleType, replacements: Mapping[str, Any], to: Caller) -> None:
    """Replaces attributes of `module`, for callers of rank `to` and above."""
    add_to_class(module, **{name: _Shown(name, value, to) for name, value in replacements.items()})


def add_to_class(module: ModuleType, /, **members: Any) -> None:
    """Gives `module` a class of its own, on which descriptors and special methods work."""
    module.__class__ = type("module", (type(module),), members)


class _Shown:
    def __init__(self, name: str, value: Any, to: Caller) -> None:
        self._name, self._value, self._to = name, value, to

    def __get__(self, module: ModuleType | None, owner: type | None = None) -> Any:
        if module is None or caller(sys._getframe(1)) >= self._to:
            return self._value
        if self._name not in vars(module):
            raise AttributeError(self._name)
        return vars(module)[self._name]

    def __set__(self, module: ModuleType, value: Any) -> None:
        vars(module)[self._name] = self._value = value
