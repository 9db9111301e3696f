"""Each way in which torch_npu can be missing or broken gets one message, with its fix."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import apex_adapt
from apex_adapt.dispatch import ProfileError
from apex_adapt_backends import _ascend_setup
from tests.backends.npu.environment import PYTHON, needs_torch_npu, simulate
from tests.training import ROOT, run_python

without_torch_npu = pytest.mark.skipif(
    importlib.util.find_spec("torch_npu") is not None, reason="torch_npu is installed"
)
RETRY = "TORCH_DEVICE_BACKEND_AUTOLOAD=0"


def run(*command, **env):
    """Returns the exit status and both streams."""
    result = subprocess.run(
        list(map(str, command)), cwd=ROOT, env={**os.environ, **env}, capture_output=True, text=True
    )
    return result.returncode, result.stdout, result.stderr


@pytest.fixture
def mismatched(tmp_path):
    """The path of a torch_npu for another torch, which fails to import as such a one does."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('undefined symbol')")
    info = tmp_path / "torch_npu-2.1.0.post17.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: torch-npu\nVersion: 2.1.0.post17\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    if torch.__version__ < "2.5":
        pytest.skip("this torch does not load device extensions")
    return str(tmp_path)


@without_torch_npu
def test_an_ascend_profile_says_how_to_install_torch_npu():
    with pytest.raises(
        ProfileError, match=r"not installed\. Install the CPU build of torch, and then"
    ):
        apex_adapt.use_profile("ascend-a2")


def test_other_machines_hear_nothing_of_it():
    script = "import apex_adapt, sys; apex_adapt.device(); print('torch_npu' in sys.modules)"
    settings = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert run(sys.executable, "-c", script, **settings) == (0, "False\n", "")


def test_a_mismatched_torch_npu_is_named(mismatched):
    status, _, error = run(sys.executable, "-c", "import apex_adapt", PYTHONPATH=mismatched)
    message = error.splitlines()[-1]
    assert status == 1
    assert f"2.1.0.post17 does not match torch {torch.__version__}" in message
    assert "'torch==2.1.0' --index-url https://download.pytorch.org/whl/cpu" in message
    assert "undefined symbol" in message
    assert RETRY in message


def test_a_cuda_build_of_torch_is_named(mismatched, monkeypatch):
    info = Path(mismatched, "torch-2.1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Name: torch\nVersion: 2.1.0\n")
    library = Path(mismatched, "torch/lib/libtorch_cuda.so")
    library.parent.mkdir(parents=True)
    library.touch()
    monkeypatch.syspath_prepend(mismatched)
    assert re.search(r"2\.1\.0 is a CUDA build.*whl/cpu", _ascend_setup.diagnose())


def test_our_scripts_go_on_without_a_broken_torch_npu(mismatched):
    script = (
        "set -euo pipefail; source scripts/environment.sh; avoid_broken_torch_npu; "
        """"$VENV/bin/python" -c 'import apex_adapt; print(apex_adapt.device())'"""
    )
    status, output, error = run(
        "bash", "-c", script, PYTHONPATH=mismatched, APEX_ADAPT_VENV=sys.prefix
    )
    assert (status, output) == (0, f"{apex_adapt.device()}\n")
    assert error.count("does not match") == error.count(RETRY) == 1


@needs_torch_npu
def test_the_command_goes_on_where_cann_is_not_sourced():
    status, output, error = run(PYTHON, "-m", "apex_adapt_cli", "profiles", LD_LIBRARY_PATH="")
    assert (status, "ascend-a2" in output) == (0, True)
    assert error.count("set_env.sh") == 1
    assert RETRY in error


@needs_torch_npu
def test_an_ascend_profile_says_when_the_switch_is_all_that_is_wrong():
    script = (
        "import apex_adapt\n"
        "try: apex_adapt.use_profile('ascend-a2')\n"
        "except Exception as error: print(error)\n"
        "import torch_npu\n"
        "apex_adapt.use_profile('ascend-a2'); print(apex_adapt.device())"
    )
    output = simulate("a2", "-c", script, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert "Unset it, or import torch_npu" in output
    assert "npu:0" in output


@without_torch_npu
def test_the_extension_is_built_only_on_request_and_then_says_what_it_lacks(tmp_path):
    build = ["setup.py", "--quiet", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    others = {"APEX_CPP_EXT": "0", "APEX_CUDA_EXT": "0"}
    run_python(*build, env={**others, "APEX_NPU_EXT": ""})
    status, _, error = run(sys.executable, *build, **others, APEX_NPU_EXT="1")
    assert status == 1
    assert "torch_npu was not found" in error
    assert "--no-build-isolation" in error
