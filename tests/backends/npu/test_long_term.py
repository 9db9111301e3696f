"""torch_npu's long-term version, 2.7.1: the device tests on it, and the names that it has."""

import ast
import re

import pytest

from tests.backends.cuda.tools import skip_for
from tests.backends.npu.environment import (
    LONG_TERM,
    LONG_TERM_PYTHON,
    VENV,
    count_passed,
    needs_torch_npu,
)
from tests.training import ROOT

pytestmark = needs_torch_npu

SOURCE = "".join(path.read_text() for path in sorted(ROOT.glob("backends/npu/**/*.py")))

# The last arguments of these ops differ between the versions, and the backend passes none of them.
FIRST_UNUSED = {
    "npu_rotary_mul": rb", Tensor\? rotate=",
    "npu_grouped_matmul": rb"\S+ output_dtype",
}


def defined_in(module):
    tree = ast.parse((LONG_TERM / "npu" / module).read_text())
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    return functions | {alias.name for node in imports for alias in node.names}


@pytest.mark.exhaustive
def test_the_device_tests_and_the_portable_ops_pass_on_it():
    """The extension is built against the current version alone, so its tests are left out."""
    skip_for(not LONG_TERM_PYTHON.exists() and "needs `bash .ci/npu_long_term.sh`")
    tests = "tests/backends/npu/on_device", "tests/compat/npu_ops"
    selection = "not (many_rows or TestRepoint or with_its_padding or long_term)"
    assert count_passed("a2", *tests, "-k", selection, python=LONG_TERM_PYTHON) >= 750


def test_the_backend_reaches_torch_npu_only_in_the_ways_checked_here():
    tree = ast.parse(SOURCE)
    assert not [node for node in ast.walk(tree) if getattr(node, "id", None) == "torch_npu"]
    assert not re.search(r"[^`]torch\.npu\b|= (_chip\.)?npu\(\)$", SOURCE, re.MULTILINE)


def test_each_function_exists():
    used = set(re.findall(r"npu\(\)\.(utils\.)?(\w+)\(", SOURCE))
    assert {("", "is_available"), ("utils.", "is_support_inf_nan")} < used
    for module, name in used:
        assert name in defined_in("utils.py" if module else "__init__.py")


def test_each_op_takes_the_same_arguments():
    (current,) = VENV.glob("lib/*/site-packages/torch_npu")
    binaries = [(path / "lib/libtorch_npu.so").read_bytes() for path in (LONG_TERM, current)]
    used = set(re.findall(r"torch\.ops\.npu\.([\w.]+)", SOURCE))
    assert "npu_apply_adam_w.out" in used
    for name in used:
        schema = re.compile(re.escape(f"\0{name}(".encode()) + rb"([^\0]*)\) -> ")
        old, new = (schema.search(x)[1].replace(b"Tensor self", b"Tensor input") for x in binaries)
        old, new = (arguments.replace(b"'", b'"') for arguments in (old, new))
        unused = FIRST_UNUSED.get(name, b"$")
        assert re.split(unused, new)[0] == re.split(unused, old)[0], name


def test_the_extension_reads_only_fields_that_exist():
    header = (LONG_TERM / "include/torch_npu/csrc/core/NPUStorageImpl.h").read_text()
    used = set(re.findall(r"(?:\.|->)(\w+_)\b", (ROOT / "csrc_npu/module.cpp").read_text()))
    assert "npu_desc_" in used
    assert not [field for field in used if not re.search(rf" {field}\b", header)]
