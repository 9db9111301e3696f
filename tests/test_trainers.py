"""Runs trainers/ in the environment that has its libraries, which `.ci/trainers.sh` sets up."""

import re

from apex_adapt.integrations._require import OLDEST
from tests.backends.cuda.tools import skip_for
from tests.training import ROOT, run_python

PYTHON = ROOT / ".venv-trainers/bin/python"
OLDEST_RELEASES = ROOT / ".venv-trainers/oldest"


def run_pytest(*args, env=None):
    skip_for(None if OLDEST_RELEASES.exists() else "needs the trainers: run `bash .ci/trainers.sh`")
    options = ["-q", "-p", "no:cacheprovider", "--durations=10"]
    output = run_python("-m", "pytest", *options, *args, python=PYTHON, env=env)
    assert " skipped" not in output.splitlines()[-1]


def test_the_current_trainers_and_models():
    run_pytest("tests/trainers")


def test_the_oldest_trainers_that_are_allowed():
    # The current releases' pytest plugins are still on the path, but not their code.
    env = {"PYTHONPATH": str(OLDEST_RELEASES), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # Lightning 2.2 itself does not resume exactly from the middle of an epoch.
    chosen = "our_kernels or an_overflow or (resumed and not lightning)"
    run_pytest("tests/trainers/test_integrations.py", "-k", chosen, env=env)


def test_the_oldest_releases_are_the_same_wherever_they_are_named():
    extras, pins = ((ROOT / x).read_text() for x in ("pyproject.toml", ".ci/trainers_oldest.txt"))
    for name, version in OLDEST.items():
        assert f'\n{name} = ["{name}>={version}"' in extras
        assert re.search(rf"^{name}=={version}\.0$", pins, re.MULTILINE)
