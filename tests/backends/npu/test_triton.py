"""Runs the Triton kernels in the interpreter, and then lowers every variant that has run."""

import json

import pytest

from tests.backends.npu.environment import (
    PYTHON,
    TRITON,
    count_passed,
    needs_torch_npu,
    needs_triton,
    simulate,
)
from tests.backends.npu.simulator import VARIANTS_VARIABLE
from tests.training import run_python

pytestmark = [needs_torch_npu, needs_triton]

WITH_TRITON = {"PYTHONPATH": str(TRITON)}
KERNELS = "adopt_weights clip_factor count_steps grad_stats logit_loss scale update update_scale"
DEVICE_TESTS = "tests/backends/npu/on_device"


def lower(file):
    env = {**WITH_TRITON, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    return run_python("-m", "tests.backends.npu.lowering", str(file), env=env, python=PYTHON)


@pytest.mark.exhaustive
def test_the_kernels_are_right_and_fit_an_a2(tmp_path):
    variants = tmp_path / "variants.json"
    env = {**WITH_TRITON, VARIANTS_VARIABLE: str(variants)}
    assert count_passed("a2", f"{DEVICE_TESTS}/test_triton.py", env=env) >= 150
    assert f"lowered: {KERNELS}" in lower(variants)


def test_a_tile_that_is_too_large_is_refused(tmp_path):
    signature = dict(jobs="*i64", rows="*i64", count="i32")
    signature.update(dict.fromkeys(["numbers", "factor", "skip"], "*fp32"))
    constants = dict.fromkeys(["WEIGHT", "REMAINDER", "STEP", "A", "B", "C"])
    constants.update(TILE=65536, RULE="sgd", NARROW=False, BOUNDED=False)
    constants.update(GRAD={"dtype": "fp32"}, PARAM={"dtype": "fp32"})
    kernel = dict(module="apex_adapt_npu_kernels.update", name="update")
    variants = tmp_path / "variants.json"
    variants.write_text(json.dumps([dict(kernel, signature=signature, constants=constants)]))
    with pytest.raises(AssertionError, match="ub overflow"):
        lower(variants)


@pytest.mark.exhaustive
def test_the_doctor_reports_a_triton_that_does_not_work(tmp_path):
    script = (
        "import sys; from apex_adapt_backends.npu._triton import _launch\n"
        "from apex_adapt_cli import _checks; from apex_adapt import conformance\n"
        "_launch.count_steps = None\n"
        "few = [case for case in conformance.cases() if case.name == 'count_steps']\n"
        "conformance.cases = lambda: few\n"
        "_checks._main(_checks.Path(sys.argv[1]))"
    )
    simulate("a2", "-c", script, tmp_path / "report.json", env=WITH_TRITON)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["backends"]["npu"]["hardware"]["triton"] == "3.2.0"
    assert report["self_test"] == {"passed": 1, "failed": 0}
    (problem,) = report["problems"]
    assert "Triton on this NPU: loading failed" in problem


@pytest.mark.parametrize(
    ("chip", "env", "used"),
    [
        ("a3", {}, True),
        ("a2", {"INF_NAN_MODE_FORCE_DISABLE": "1"}, False),
        pytest.param("910a", {}, False, marks=pytest.mark.exhaustive),
    ],
)
def test_the_profile_chooses_the_kernels_where_the_chip_has_inf(chip, env, used):
    script = (
        "import apex_adapt; from apex_adapt_backends.npu import _triton\n"
        "print(apex_adapt.explain(), 'used:', _triton.active() is not None)"
    )
    said = simulate(chip, "-c", script, env={**WITH_TRITON, **env})
    assert "triton=3.2.0" in said
    assert f"used: {used}" in said
