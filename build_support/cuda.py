"""The CUDA extension: kernels by nvcc, the binding by the C++ compiler, and a static runtime."""

from __future__ import annotations

import os
import re
from typing import NamedTuple, Sequence

from . import cpu
from .cuda_toolkit import PYPI_PACKAGES, Toolkit, find_nvcc
from .extension import NativeExtension, binding_flags, requested
from .ninja_build import ROOT, BuildError, Recipe, Unit

# Code for x.0 runs on every x.y. A release of nvcc that does not know one of these leaves it out.
DEFAULT_CAPABILITIES = ("7.0", "7.5", "8.0", "9.0", "10.0", "11.0", "12.0")

# The names that torch takes in TORCH_CUDA_ARCH_LIST.
_FAMILIES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}

HOST_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", f"-I{ROOT}")

# Without contraction, packets and single elements round alike, and as the CPU kernels do.
NVCC_FLAGS = (
    *("-std=c++17", "-O3", "-fmad=false", f"-I{ROOT}"),
    *("-Xcompiler", "-fPIC,-fvisibility=hidden"),
)

# The runtime's symbols stay hidden, so that they cannot clash with those of torch's copy.
_LIBRARIES = ("-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL")


class Architecture(NamedTuple):
    capability: str  # such as 8.6 or 9.0a
    ptx: bool  # the driver can compile that for a later GPU

    def __str__(self) -> str:
        return self.capability + "+PTX" * self.ptx

    def flag(self) -> str:
        """8.0 to 11.0 share their PTX, which is the slow part. 12.0 needs other launch bounds."""
        real = self.capability.replace(".", "")
        virtual = "80" if real.isdigit() and 80 < int(real) < 120 else real
        return f"-gencode=arch=compute_{virtual},code=[sm_{real}{f',compute_{virtual}' * self.ptx}]"


def extensions() -> list[NativeExtension]:
    wanted = requested("APEX_CUDA_EXT")
    if wanted is False or (wanted is None and find_nvcc() is None):
        return []
    return [NativeExtension("apex_adapt_backends.cuda._kernels", recipe, required=bool(wanted))]


def build_requirements() -> list[str]:
    """What pip must add to the build's environment: nvcc, if it is required and missing."""
    return list(PYPI_PACKAGES) if requested("APEX_CUDA_EXT") and find_nvcc() is None else []


def recipe() -> Recipe:
    toolkit, cxx = Toolkit.find(), cpu.compiler()
    targets = architectures(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), toolkit)
    nvcc = [str(toolkit.nvcc), *NVCC_FLAGS, *(target.flag() for target in targets)]
    link = [*cpu.shared_library_flags(), f"-L{toolkit.libraries}", *_LIBRARIES]
    return Recipe([*kernel_units(nvcc), binding_unit(cxx, " ".join(map(str, targets)))], cxx, link)


def kernel_units(command: Sequence[str], suffix: str = "") -> list[Unit]:
    folder = ROOT / "csrc_cuda"
    sources = [
        *sorted(folder.glob("*.cu"), reverse=True),  # update.cu, the slowest, comes first
        *sorted(folder.glob("layers/*.cu")),
        ROOT / "csrc_common/call.cpp",
    ]
    return [Unit(path.stem + suffix, str(path.relative_to(ROOT)), command) for path in sources]


def binding_unit(cxx: Sequence[str], built_for: str) -> Unit:
    command = [*cxx, *HOST_FLAGS, *binding_flags(), f'-DAPEX_ARCHITECTURES="{built_for}"']
    return Unit("module", "csrc_cuda/module.cpp", command)


def architectures(listed: str, toolkit: Toolkit) -> list[Architecture]:
    """Reads a TORCH_CUDA_ARCH_LIST. An empty one gives the default, with PTX for the newest."""
    known = [capability for capability in toolkit.capabilities if float(capability) >= 7]
    entries = " ".join(_FAMILIES.get(word, word) for word in re.split(r"[;,\s]+", listed)).split()
    if not entries:
        entries = [capability for capability in DEFAULT_CAPABILITIES if capability in known]
        entries[-1] += "+PTX"

    with_ptx: dict[str, bool] = {}
    for entry in entries:
        parts = re.fullmatch(r"((\d+\.\d)[af]?)(\+PTX)?", entry)
        if parts is None or parts[2] not in known:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}, but with CUDA {toolkit.release} the kernels "
                f"build for {', '.join(known)}. List some of those, each with or without +PTX, or "
                "unset it."
            )
        with_ptx[parts[1]] = with_ptx.get(parts[1], False) or bool(parts[3])
    return [Architecture(*item) for item in with_ptx.items()]
