"""The separate Python that has torch_npu, which `.ci/npu.sh` sets up."""

import os
import re
import sys

import pytest

from tests.training import ROOT, run_python

VENV = ROOT / ".venv-npu"
PYTHON = VENV / "bin" / "python"
LONG_TERM = VENV / "long-term" / "torch_npu"  # version 2.7.1, for reading
LONG_TERM_PYTHON = ROOT / ".venv-npu-lts" / "bin" / "python"  # which runs that version
TRITON = VENV / "triton"  # off the path, so that the backend is tested without it too
EXTENSION = ROOT / "build" / "npu"  # built apart, so that the checkout is tested without it too

needs_torch_npu = pytest.mark.skipif(
    not (os.environ.get("CI") or LONG_TERM.exists()),
    reason="needs torch_npu in an environment of its own: run `bash .ci/npu.sh`",
)
needs_triton = pytest.mark.skipif(
    not ((os.environ.get("CI") and sys.version_info[:2] <= (3, 11)) or TRITON.exists()),
    reason="needs triton-ascend, which is for Python 3.11 at most: run `bash .ci/npu.sh`",
)


def simulate(chip, *args, env=None, python=PYTHON):
    """Returns what a new process prints on the simulated `chip`."""
    return run_python("-m", "tests.backends.npu.simulator", chip, *args, env=env, python=python)


def count_passed(chip, *args, **how):
    """Runs pytest on the simulated `chip`, and fails if a test does."""
    options = ["-q", "--tb=short", "-p", "no:cacheprovider"]
    output = simulate(chip, "-m", "pytest", *options, *args, **how)
    return int(re.search(r"(\d+) passed", output)[1])
