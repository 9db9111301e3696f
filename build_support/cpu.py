"""The CPU extension: one kernel source, compiled once per instruction set."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
from typing import Sequence

from .extension import NativeExtension, binding_flags, requested
from .ninja_build import ROOT, BuildError, Recipe, Unit

# Without contraction, every instruction set rounds an element's maths alike.
FLAGS = (
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
    *("-ffp-contract=off", "-fno-math-errno", "-fopenmp", f"-I{ROOT}"),
)

INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx512": ["-mavx512f"], "avx2": ["-mavx2", "-mf16c", "-mfma"]},
    "aarch64": {"neon": []},
}


def extensions() -> list[NativeExtension]:
    wanted = requested("APEX_CPP_EXT")
    if wanted is False:
        return []
    return [
        NativeExtension("apex_adapt_backends.cpu._kernels", recipe, required=bool(wanted)),
        NativeExtension("apex_adapt.dispatch._walk_native", walk_recipe, required=bool(wanted)),
    ]


def walk_recipe() -> Recipe:
    cxx = compiler()
    unit = Unit("walk", "csrc_common/walk.cpp", [*cxx, *FLAGS, *binding_flags()])
    return Recipe([unit], cxx, shared_library_flags())


def recipe() -> Recipe:
    cxx = compiler()
    binding = Unit("module", "csrc_cpu/module.cpp", [*cxx, *FLAGS, *binding_flags()])
    units = [binding, *kernel_units(cxx, platform.machine())]
    return Recipe(units, cxx, [*shared_library_flags(), "-fopenmp"])


def shared_library_flags() -> list[str]:
    return ["-shared", *shlex.split(os.environ.get("LDFLAGS", ""))]


def kernel_units(cxx: Sequence[str], machine: str) -> list[Unit]:
    """Everything but the Python binding, for the processor family `machine`."""
    levels = {**INSTRUCTION_SETS.get(machine, {}), "scalar": []}
    return [
        *(Unit(name, f"csrc_cpu/{name}.cpp", [*cxx, *FLAGS]) for name in ("ops", "update")),
        *(kernel_unit([*cxx, *flags], isa) for isa, flags in levels.items()),
        *layer_support_units(cxx),
        *(unit for isa, flags in levels.items() for unit in layer_units([*cxx, *flags], isa)),
    ]


def kernel_unit(cxx: Sequence[str], isa: str) -> Unit:
    return Unit(isa, "csrc_cpu/kernels.cpp", [*cxx, *FLAGS, f"-DISA={isa}", f"-DISA_{isa.upper()}"])


def layer_support_units(cxx: Sequence[str]) -> list[Unit]:
    sources = {"call": "csrc_common/call.cpp", "spread": "csrc_cpu/spread.cpp"}
    return [Unit(name, source, [*cxx, *FLAGS]) for name, source in sources.items()]


def layer_units(cxx: Sequence[str], isa: str) -> list[Unit]:
    """Their sums differ between instruction sets anyway, and their exp is bound by arithmetic."""
    command = [*kernel_unit(cxx, isa).command, "-ffp-contract=fast"]
    sources = sorted((ROOT / "csrc_cpu/layers").glob("*.cpp"))
    return [Unit(f"{path.stem}_{isa}", f"csrc_cpu/layers/{path.name}", command) for path in sources]


def compiler() -> list[str]:
    cxx = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(cxx[0]) is None:
        raise BuildError(f"the C++ compiler {cxx[0]!r} was not found; install g++ or set CXX")
    return [*cxx, *shlex.split(os.environ.get("CXXFLAGS", ""))]
