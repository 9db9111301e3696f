"""Takes Triton kernels as far towards a binary for an A2 as is possible without CANN.

triton-ascend lowers each, and AscendNPU IR's compiler then selects its vector instructions and
plans its on-chip memory. It stops at `hivmc`, the code generator, which comes only with CANN.
The argument is a JSON file with the variants that the simulator has seen launched.
"""

import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import ascendnpuir
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

CHIP = "Ascend910B3"
_COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
_FLAGS = ("auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile")


def lower(module, name, signature, constants):
    """Returns the MLIR that the second compiler reads."""
    kernel = getattr(importlib.import_module(module), name)
    constants = {
        key: tl.dtype(value["dtype"]) if isinstance(value, dict) else value
        for key, value in constants.items()
    }
    backend = compiler.AscendBackend(GPUTarget("npu", CHIP, 0))
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    source = ASTSource(kernel, signature, constants)
    functions = backend.get_codegen_implementation(), backend.get_module_map()
    metadata = dict(vars(options))
    ttir = compiler.make_ttir(source.make_ir(options, *functions, context), metadata, options)
    linalg = compiler.ttir_to_linalg(ttir, metadata, options, named_ops=True)
    return compiler._parse_linalg_metadata(linalg, metadata)[0]


def problem_of(mlir):
    """None if the compiler got as far as the code generator, with vector code that fits."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(mlir)
        flags = [f"--enable-{flag}=true" for flag in (*_FLAGS, "triton-kernel-compile")]
        dump = "--mlir-print-ir-before=hivm-plan-memory"
        command = [_COMPILER, "kernel.mlir", f"--target={CHIP}", *flags, dump, "-o", "kernel"]
        try:  # Where memory is short, the planner searches for minutes before it gives up.
            said = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
        except subprocess.TimeoutExpired:
            return "its on-chip memory could not be planned in time"
    if "overflow detected" in said.stderr or "External hivmc run fails" not in said.stderr:
        return said.stderr[-1000:]
    added = said.stderr.rpartition("IR Dump")[2].count("scf.for ") - mlir.count("scf.for ")
    return f"{added} of its vector ops became scalar loops" if added > 0 else None


def main(variants):
    failed = 0
    for variant in variants:
        problem = problem_of(lower(**variant))
        if problem:
            failed += 1
            print(f"FAILED {variant['name']} {variant['constants']}: {problem}")
    print(f"{len(variants) - failed} lowered: {' '.join(sorted({x['name'] for x in variants}))}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(json.loads(Path(sys.argv[1]).read_text())))
