"""`apex-adapt run`, on scripts that name one vendor's device throughout."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.npu.environment import needs_torch_npu, simulate
from tests.training import ROOT

COMMAND = Path(sys.executable).with_name("apex-adapt")
SCRIPTS = Path(__file__).with_name("scripts")
FOR_CUDA, FOR_ASCEND = SCRIPTS / "written_for_cuda.py", SCRIPTS / "written_for_ascend.py"
NOTICE = "apex-adapt run: profile cpu; redirecting cuda and npu to cpu, and nccl and hccl to gloo\n"


def execute(*words, status=0, **env):
    env = {**os.environ, "OMP_NUM_THREADS": "1", **env}
    result = subprocess.run(
        list(map(str, words)), env=env, cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def losses(output, device):
    found = [float(loss) for loss in re.findall(rf"^loss (\S+) on {device}$", output, re.MULTILINE)]
    assert len(found) == 8
    assert found[-1] < 0.6 * found[0]
    return found


@functools.lru_cache(maxsize=None)
def losses_on_the_cpu(*script):
    return losses(execute(COMMAND, "run", "--profile", "cpu", *script).stdout, "cpu")


def test_each_redirection_works_beside_another_apex_and_sitecustomize(tmp_path):
    (tmp_path / "apex.py").write_text("raise ImportError('another apex')")
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    words = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--noconftest",
        SCRIPTS / "redirections.py",
        SCRIPTS / "old_scripts.py",
    ]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(tmp_path)}
    result = execute(COMMAND, "run", "--profile", "cpu", *words, **hidden)
    assert (" passed" in result.stdout, result.stderr) == (True, NOTICE)


def test_what_ascend_scripts_take_for_granted_is_there():
    pytest_words = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest"]
    words = [COMMAND, "run", "--profile=cpu", *pytest_words, SCRIPTS / "ascend_names.py"]
    assert " passed" in execute(*words, CUDA_VISIBLE_DEVICES="").stdout


def test_a_script_for_cuda_trains_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = execute(*torchrun, *loopback, "--no-python", COMMAND, "run", "--profile=cpu", FOR_CUDA)
    losses(result.stdout, "cpu")
    assert "ranks agree over gloo" in result.stdout
    assert result.stderr.count(NOTICE) == 1


def test_a_script_for_ascend_trains_in_the_workers_that_it_spawns():
    losses_on_the_cpu(FOR_ASCEND, 2)


@needs_torch_npu
def test_a_script_for_cuda_trains_on_the_simulated_npu_as_on_the_cpu():
    output = simulate("a2", "-m", "apex_adapt_cli", "run", FOR_CUDA)
    assert "profile ascend-a2 on npu:0" in output
    assert losses(output, "npu") == pytest.approx(losses_on_the_cpu(FOR_CUDA), abs=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("script", [(FOR_CUDA,), (FOR_ASCEND, 1)], ids=["cuda", "ascend"])
def test_either_script_trains_on_a_gpu_as_on_the_cpu(script, real_gpu):
    output = execute(COMMAND, "run", *script).stdout
    assert "profile cuda" in output
    assert losses(output, "cuda") == pytest.approx(losses_on_the_cpu(*script), abs=5e-3)


def test_the_scripts_status_is_passed_on_and_its_profile_outlasts_a_change_of_folder(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: reference")
    script = "import os, sys, apex_adapt; os.chdir('/'); print(apex_adapt.explain()); sys.exit(7)"
    (tmp_path / "train.py").write_text(script)
    profile = os.path.relpath(tmp_path / "mine.yaml", ROOT)
    result = execute(COMMAND, "run", "--profile", profile, tmp_path / "train.py", status=7)
    assert "backend      reference" in result.stdout


def test_an_installed_module_counts_as_the_script_and_may_choose_how_it_spawns(tmp_path):
    package = tmp_path / "site-packages/trainer"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("import torch, torch_npu; print(torch.npu.is_available())")
    (package / "__main__.py").write_text("import multiprocessing as m; m.set_start_method('spawn')")
    words = ["--profile=cpu", "-m", "trainer"]
    assert execute(COMMAND, "run", *words, PYTHONPATH=str(package.parent)).stdout == "True\n"


def test_a_bad_profile_is_refused_before_the_script_starts():
    result = execute(COMMAND, "run", "--profile", "nothing", FOR_CUDA, status=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert "'nothing' is neither" in result.stderr
