"""amp inside other libraries' training loops. docs/trainers.md has an example of each.

A module here imports its framework, so each loads at first use.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

__all__ = ["accelerate", "lightning", "pipelining", "transformers"]


def __getattr__(name: str) -> _Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f".{name}", __name__)
