"""Runs the tests in on_device/ once per simulated chip, and checks which profile a chip gets."""

import os
import re
import subprocess

import pytest

from apex_adapt.dispatch._profile import load_profile
from apex_adapt.dispatch._registry import shipped_profiles
from tests.backends.npu.environment import PYTHON, count_passed, needs_torch_npu, simulate
from tests.training import ROOT

SATURATION = {"INF_NAN_MODE_FORCE_DISABLE": "1"}
SLOW = pytest.mark.exhaustive
TRAINING = ["-k", "not long_term and not conforms"]


@needs_torch_npu
@pytest.mark.parametrize(
    ("chip", "env", "selection", "at_least"),
    [
        pytest.param("a2", {}, TRAINING, 250, id="a2"),
        pytest.param("a2", SATURATION, ["-k", "overflow or register or idle"], 25, id="saturating"),
        pytest.param("a2", {}, ["-k", "long_term or conforms"], 350, marks=SLOW, id="conformance"),
        pytest.param("a3", {}, ["-k", "not long_term and not many_rows"], 600, marks=SLOW, id="a3"),
        pytest.param(
            "950", {}, ["-k", "not long_term and not many_rows"], 600, marks=SLOW, id="950"
        ),
        pytest.param("910a", {}, [], 400, marks=SLOW, id="910a"),
    ],
)
def test_the_device_tests_pass(chip, env, selection, at_least):
    assert count_passed(chip, "tests/backends/npu/on_device", *selection, env=env) >= at_least


@pytest.mark.parametrize(
    ("profiles", "chips"),
    [
        (["ascend-910a"], "910A 910B 910ProA 910ProB 910PremiumA"),
        (["ascend-a2"], "910B1 910B2 910B2C 910B3 910B4 910B4-1"),
        (["ascend-a3"], "910_9362 910_9372 910_9381 910_9391"),
        (["ascend-950"], "950PR_9599 950DT_9581"),
        ([], "310B1 310P3"),
    ],
)
def test_a_chip_fits_one_profile_at_most(profiles, chips):
    ascend = [load_profile(name) for name in shipped_profiles() if name.startswith("ascend-")]
    for chip in chips.split():
        assert [p.name for p in ascend if not p.mismatch({"chip": f"Ascend{chip}"})] == profiles


@needs_torch_npu
@pytest.mark.parametrize(
    ("chip", "message"),
    [
        ("Ascend310P3", "plain torch: it has chip=Ascend310P3"),
        ("Ascend999", "Install one that supports this chip"),
    ],
)
def test_an_unknown_chip_gets_one_message(chip, message):
    script = (
        "import warnings, apex_adapt\n"
        "warnings.showwarning = lambda message, *rest: print(message)\n"
        "apex_adapt.collectives(), apex_adapt.collectives()\n"
    )
    assert simulate(chip, "-c", script).count(message) == 1


@needs_torch_npu
@SLOW
def test_the_script_for_real_hardware_writes_a_report(tmp_path):
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.write_text(
        "#!/bin/sh\n"
        f'[ "$1 $2" = "-m pip" ] && exec "{PYTHON}" "$@"\n'
        f'exec "{PYTHON}" -m tests.backends.npu.simulator 910a "$@"\n'
    )
    python.chmod(0o755)
    settings = {"APEX_ADAPT_VENV": str(tmp_path), "REPORT": str(tmp_path / "report.md")}
    command = ["bash", "scripts/check_hardware.sh", "ascend-910a", "tests"]
    subprocess.run(command, cwd=ROOT, env={**os.environ, **settings}, check=True)
    report = (tmp_path / "report.md").read_text()
    assert re.search(r"(?s)\| tests \| passed .*torch.npu +2\.13\.0.*\d\d passed", report)


@needs_torch_npu
def test_an_npu_that_poses_as_cuda_is_still_an_npu():
    script = (
        "import apex_adapt, torch, torch_npu.contrib.transfer_to_npu\n"
        "print(torch.cuda.is_available(), apex_adapt.device(), apex_adapt.collectives())"
    )
    assert "True npu:0 hccl" in simulate("a2", "-c", script)


@needs_torch_npu
def test_a_rank_starts_its_own_card():
    script = "import apex_adapt, torch; print(apex_adapt.device(), torch.npu.current_device())"
    assert "npu:1 1" in simulate("a2", "-c", script, env={"LOCAL_RANK": "1"})
