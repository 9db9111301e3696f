"""What the backend uses of torch_npu is in version 2.7.1 too. That one is read, not run."""

import ast
import re

from tests.backends.npu.environment import LONG_TERM, VENV, needs_torch_npu
from tests.training import ROOT

pytestmark = needs_torch_npu

SOURCE = "".join(path.read_text() for path in sorted(ROOT.glob("backends/npu/**/*.py")))


def defined_in(module):
    tree = ast.parse((LONG_TERM / "npu" / module).read_text())
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    return functions | {alias.name for node in imports for alias in node.names}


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
    used = set(re.findall(r"torch\.ops\.npu\.([\w.]+)\(", SOURCE))
    assert "npu_apply_adam_w.out" in used
    for name in used:
        schema = re.compile(re.escape(f"\0{name}(".encode()) + rb"([^\0]*)\) -> ")
        old, new = (schema.search(x)[1].replace(b"Tensor self", b"Tensor input") for x in binaries)
        old, new = (arguments.replace(b"'", b'"') for arguments in (old, new))
        assert new == old or (name == "npu_rotary_mul" and new == old + b", Tensor? rotate=None")


def test_the_extension_reads_only_fields_that_exist():
    header = (LONG_TERM / "include/torch_npu/csrc/core/NPUStorageImpl.h").read_text()
    used = set(re.findall(r"(?:\.|->)(\w+_)\b", (ROOT / "csrc_npu/module.cpp").read_text()))
    assert "npu_desc_" in used
    assert not [field for field in used if not re.search(rf" {field}\b", header)]
