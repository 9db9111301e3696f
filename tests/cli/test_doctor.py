import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training import ROOT

COMMAND = Path(sys.executable).with_name("apex-adapt")


def command(*args, **env):
    env = {**os.environ, "APEX_ADAPT_PROFILE": "cpu", **{k: str(v) for k, v in env.items()}}
    return subprocess.run([COMMAND, *args], env=env, capture_output=True, text=True, timeout=300)


def problems(**env):
    result = command("doctor", "--json", **env)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], result.stderr) == (1, False, "")
    return report, "\n".join(report["problems"])


@pytest.fixture
def shadow(tmp_path):
    """Puts a module of the test's own ahead of the installed one."""

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return {"PYTHONPATH": tmp_path}

    return write


def test_a_healthy_install_is_described():
    result = command("doctor", "--profile", "reference")
    assert result.returncode == 0, result.stdout
    for line in ["  torch ", "  cpu            ready on cpu", "set by --profile", "No problems"]:
        assert line in result.stdout
    assert "  adam           reference\n" in result.stdout
    assert "  failed         0\n" in result.stdout


@pytest.mark.parametrize(
    ("torch_source", "message"),
    [
        ("raise ModuleNotFoundError(name='torch')", "Run `pip install torch`"),
        ("raise OSError('libtorch_cpu.so: file too short')", "OSError: libtorch_cpu.so"),
        ("import os; os.abort()", "while importing torch and apex_adapt, Python was killed: Abort"),
        ("__version__ = '2.1.0'", "torch 2.1.0 is too old"),
    ],
)
def test_a_broken_torch_is_a_finding(torch_source, message, shadow):
    env = shadow("torch/__init__.py", torch_source)
    assert message in problems(**env)[1]


@pytest.mark.parametrize("provider", ["none", "apex-adapt", "another project"])
def test_it_says_whose_apex_would_be_imported(provider, shadow):
    if provider == "none" and importlib.util.find_spec("apex"):
        pytest.skip("an apex is installed")
    env = shadow("torch/__init__.py", "raise OSError")  # the rest of the report is not needed
    if provider != "none":
        ours = (ROOT / "dropin/src/apex/__init__.py").read_text()
        shadow("apex/__init__.py", ours if provider == "apex-adapt" else "import os; os.abort()")
    assert f"import apex\n  provider       {provider}\n" in command("doctor", **env).stdout


def test_the_other_commands_point_to_the_doctor(shadow):
    result = command("profiles", **shadow("torch/__init__.py", "raise OSError('too short')"))
    assert (result.returncode, result.stderr.splitlines()) == (
        1,
        ["apex-adapt: too short", "Run `apex-adapt doctor` for the fix."],
    )


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch loads no device extensions")
def test_a_broken_device_extension_is_named_and_bypassed(shadow):
    shadow("torch_acme.py", "raise ImportError('no driver')")
    shadow("acme-1.dist-info/METADATA", "Name: acme\nVersion: 1")
    env = shadow("acme-1.dist-info/entry_points.txt", "[torch.backends]\nacme = torch_acme:load")
    report, found = problems(**env)
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in found
    assert report["self_test"]["failed"] == 0
    listing = command("profiles", **env)
    assert (listing.returncode, "Active: cpu" in listing.stdout) == (0, True)


def test_a_missing_extension_comes_with_its_fix(shadow):
    hide = "import sys; sys.modules['apex_adapt_backends.cpu._kernels'] = None"
    report, found = problems(**shadow("sitecustomize.py", hide))
    assert len(report["problems"]) == 1
    assert "APEX_CPP_EXT=1 pip install" in found
    assert report["ops"]["adam"]["backend"] == "reference"


def test_a_bad_profile_is_a_finding(write_profile):
    report, found = problems(APEX_ADAPT_PROFILE=write_profile("strikt: true"))
    assert "profile.yaml:1: unknown key 'strikt'" in found
    assert report["backends"]["cpu"]["unavailable"] is None


def test_wrong_numbers_fail_the_self_test(shadow):
    sabotage = (
        "import apex_adapt_backends.cpu as b; c = b.CpuBackend; f = c.update; "
        "c.update = lambda self, rule, *args: rule.name == 'sgd' or f(self, rule, *args)"
    )
    report, found = problems(**shadow("sitecustomize.py", sabotage))
    assert "self-test update-sgd" in found
    assert "adam" not in found
    assert report["self_test"]["passed"] > report["self_test"]["failed"] > 0
