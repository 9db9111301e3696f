"""The kernels under the sanitizers, and proof that those would object."""

import ctypes
import os
import subprocess
import sys

import pytest

from tests.backends.cuda.emulator import build
from tests.backends.cuda.tools import skip_for
from tests.training import run_python

PLANTED = "tests/backends/cuda/planted_bugs.cu"


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.exhaustive
def test_the_kernels_are_clean(sanitizer, write_profile):
    skip_for(build.missing(sanitizer))
    emulator = ["-m", "tests.backends.cuda.emulator", "--sanitize", sanitizer]
    options = ["--quick"] if sanitizer == "thread" else []
    strict = {"APEX_ADAPT_PROFILE": str(write_profile("extends: cuda\nstrict: true"))}
    report = run_python(*emulator, "tests/backends/cuda/sanitized_run.py", *options, env=strict)
    assert "adam           cuda" in report
    assert "reference" not in report


@pytest.mark.parametrize(
    ("bug", "sanitizer", "report"),
    [
        ("bad_tail", "address", "heap-buffer-overflow"),
        ("misaligned_load", "address", "requires 16 byte alignment"),
        ("short_shared_array", "address", "heap-buffer-overflow"),
        ("missing_barrier", "thread", "data race"),
        ("shuffle_as_barrier", "thread", "data race"),
    ],
)
def test_a_sanitizer_catches_a_planted_bug(bug, sanitizer, report):
    skip_for(build.missing(sanitizer))
    library = str(build.library(PLANTED, sanitizer))

    def run(planted):
        script = f"import ctypes; ctypes.CDLL({library!r}).run_{bug}({planted})"
        environment = {**os.environ, **build.environment(sanitizer)}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    right, wrong = run(False), run(True)
    assert right.returncode == 0, right.stderr
    assert wrong.returncode != 0
    assert report in wrong.stderr
    assert "planted_bugs.cu" in wrong.stderr


@pytest.mark.parametrize("bug", ["lane_leaves_early", "too_much_shared_memory"])
def test_the_scheduler_fails_a_launch_that_a_gpu_could_not_finish(bug):
    skip_for(build.missing())
    run = ctypes.CDLL(str(build.library(PLANTED)))[f"run_{bug}"]
    run.restype = ctypes.c_bool
    assert [run(planted) for planted in (False, True, False)] == [True, False, True]
