"""Runs trainers/ in the environment that has its libraries, which `.ci/trainers.sh` sets up."""

from tests.backends.cuda.tools import skip_for
from tests.training import ROOT, run_python

PYTHON = ROOT / ".venv-trainers/bin/python"


def test_the_current_trainers_and_models():
    skip_for(None if PYTHON.exists() else "needs the trainers: run `bash .ci/trainers.sh`")
    options = ["-q", "-p", "no:cacheprovider", "--durations=10"]
    output = run_python("-m", "pytest", *options, "tests/trainers", python=PYTHON)
    assert " skipped" not in output.splitlines()[-1]
