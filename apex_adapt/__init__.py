"""Mixed precision, loss scaling, combined grads and fused optimizers, on any device."""

from importlib import import_module as _import_module
from typing import Any as _Any

from . import _startup  # noqa: F401  # isort: skip
from . import amp, combine, dispatch, layers, optimizers
from .dispatch import collectives, device, explain, use_profile

__version__ = "0.2.0"

__all__ = [
    "amp",
    "collectives",
    "combine",
    "device",
    "dispatch",
    "explain",
    "integrations",
    "layers",
    "optimizers",
    "parallel",
    "profiler",
    "sparsity",
    "use_profile",
]


def __getattr__(name: str) -> _Any:
    """The other packages in `__all__` load at first use, which keeps this import quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f".{name}", __name__)
