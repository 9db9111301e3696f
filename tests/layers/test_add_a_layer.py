"""Follows docs/add-a-layer.md, as far as is possible without rebuilding the extensions."""

import re
import subprocess

import pytest

pytest.importorskip("build_support", reason="needs the checkout")

from build_support import cpu
from tests.backends.cuda.emulator import build as emulator
from tests.backends.cuda.tools import skip_for
from tests.training import ROOT, run_python

SCRIPT = """
import sys, apex_adapt
from apex_adapt import conformance, layers
layers.__path__.append(sys.argv[1])
import apex_adapt.layers._squared_relu
cases = [case for case in conformance.cases() if case.name.startswith("relu2")]
for case in cases:
    case.run()
print(len(cases), "cases", apex_adapt.explain())
"""


@pytest.fixture
def files(tmp_path):
    page = (ROOT / "docs/add-a-layer.md").read_text()
    for name, text in re.findall(r"```\w+\n(?:#|//) (\S+/\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_python_file_alone_gives_a_layer_that_conforms_in_plain_torch(files):
    report = run_python("-c", SCRIPT, files / "apex_adapt/layers")
    assert report.startswith("6 cases")
    assert re.search(r"relu2 +reference: backend 'cpu' does not implement it", report)


def test_the_kernels_compile(files):
    skip_for(emulator.missing())
    commands = {
        "csrc_cpu/layers/squared_relu.cpp": cpu.layer_units(cpu.compiler(), "scalar")[0].command,
        "csrc_cuda/layers/squared_relu.cu": emulator._kernel_command(None),
    }
    for source, command in commands.items():
        subprocess.run([*command, f"-I{files}", "-fsyntax-only", files / source], check=True)
