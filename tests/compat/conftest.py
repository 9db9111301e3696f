import os
import sys
from collections import Counter
from importlib import import_module

import pytest

from apex_adapt.compat._map import MODULES
from apex_adapt.dispatch._registry import load_backend
from tests.backends.cuda.conftest import (  # noqa: F401
    emulated_gpu,
    emulation,
    real_gpu,
    use_strict_profile,
)
from tests.training import ROOT

# test_clients.py runs those in the environment that has the clients.
collect_ignore = [] if os.environ.get("APEX_ADAPT_CLIENTS") else ["clients"]


@pytest.fixture
def apex(monkeypatch):
    """The drop-in, for this test alone: other tests' libraries must not find it."""
    monkeypatch.syspath_prepend(ROOT / "dropin/src")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield import_module("apex")
    for name in MODULES:
        sys.modules.pop(name, None)


@pytest.fixture
def kernels(monkeypatch, profile_keys):
    """Counts the calls of the CPU's compiled kernels, by op or by rule. Nothing may fall back."""
    profile_keys(strict=True)
    backend, counts = load_backend("cpu"), Counter()

    def count(op):
        def counted(*args):
            counts[args[0].name if "update" in op or op == "run_layer" else op] += 1
            return kernel(*args)

        kernel = getattr(backend, op)
        monkeypatch.setitem(vars(backend), op, counted)

    for op in ("scale", "grad_stats", "update", "measure_and_update", "run_layer"):
        count(op)
    return counts
