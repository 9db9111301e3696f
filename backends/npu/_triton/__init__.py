"""Whether our Triton kernels are in use. Nothing imports Triton until they are."""

from __future__ import annotations

import warnings
from functools import lru_cache
from importlib import metadata
from typing import TYPE_CHECKING, Callable, Hashable

import torch

from apex_adapt.dispatch import FallbackError
from apex_adapt.dispatch._runtime import runtime

if TYPE_CHECKING:
    from ._ops import TritonOps

_failures: dict[str, str] = {}  # what failed, and how
_verdicts: dict[Hashable, str | None] = {}


def active() -> TritonOps | None:
    """The kernels, if the profile wants them and this machine can run them."""
    chosen = runtime().on(torch.device("npu"))
    if not chosen.profile.triton or chosen.saturates or _version() is None:
        return None
    return _the_ops() if passes("loading", (), _load) else None


def status() -> str:
    """For `explain` and `doctor`."""
    failed = "".join(f"; {name} failed: {how}" for name, how in _failures.items())
    return (_version() or "absent") + failed


def passes(name: str, variant: Hashable, trial: Callable[[], None]) -> bool:
    """Runs `trial` the first time that a variant of a kernel is asked for."""
    key = name, variant
    if key not in _verdicts:
        _verdicts[key] = problem = _problem_of(trial)
        if problem:
            _failures[name] = problem
            message = f"Triton on this NPU: {name} failed ({problem}), so torch's ops stand in"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    if _verdicts[key] and runtime().profile.strict:
        raise FallbackError(
            f"Triton on this NPU: {name} failed ({_verdicts[key]}). Profile "
            f"{runtime().profile.name!r} is strict; set `triton: false` or `strict: false`."
        )
    return not _verdicts[key]


def _problem_of(trial: Callable[[], None]) -> str | None:
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            trial()
    except torch.OutOfMemoryError:  # That says nothing of the kernel.
        raise
    except Exception as error:  # The compiler and its tools raise errors of every kind.
        lines = str(error).strip().splitlines() or [""]
        return f"{type(error).__name__}: {lines[-1]}"
    return None


def _load() -> None:
    """The scalars' place depends on these kernels, so they are tried before any other."""
    from . import _trials

    _trials.scalar_ops()


@lru_cache(maxsize=None)
def _the_ops() -> TritonOps:
    from ._ops import TritonOps

    return TritonOps()


@lru_cache(maxsize=None)
def _version() -> str | None:
    try:
        return metadata.version("triton-ascend")
    except metadata.PackageNotFoundError:
        return None
