"""The real extension, as nvcc builds it, and its machine code."""

import os
import re
import shutil
import subprocess
import sysconfig
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import torch

from build_support import cuda
from build_support.cuda_toolkit import Toolkit, find_nvcc, wheel_folders
from build_support.ninja_build import ROOT, build
from tests.backends.cuda.emulator import load_extension
from tests.backends.cuda.tools import skip_for
from tests.training import run_python

pytestmark = pytest.mark.exhaustive

# For each hot kernel: its 128-bit loads and stores, as the widest columns of all its layouts times
# its depth; and the registers that let 1024 threads, or 768 of an update, share a multiprocessor.
HOT_KERNELS = {
    "scale_kernel": (9 * 4, 8 * 4, 64),
    "stats_kernel": (3 * 4, 0, 64),
    "adopt_kernel": (2 * 4, 2 * 4, 64),
    "update_kernelINS_4Adam": (22 * 2, 19 * 2, 80),
    "update_kernelINS_3Sgd": (15 * 2, 12 * 2, 80),
    # The other rules have one loop for all dtypes, with one packet in flight; their sums have two.
    **{
        f"update_kernelINS_{len(rule)}{rule}": (3 + slots, 2 + slots, 80)
        for slots, names in [
            (1, "Adagrad NovoGrad"),
            (2, "Adadelta BertAdam Lamb"),
            (3, "Amsgrad Rmsprop"),
        ]
        for rule in names.split()
    },
    "chunk_sums_kernelINS_4Lamb": (5 * 2, 0, 80),
    "chunk_sums_kernelINS_8NovoGrad": (1 * 2, 0, 80),
    **{
        f"norm_backward_kernelILi{width}ELb{adds_residual}": (32 // width, 16 // width, 128)
        for width in (4, 8)
        for adds_residual in (0, 1)
    },
    "narrow_update_kernelINS_4Adam": (8, 6, 128),
    # A layer's kernel comes for packets of 4 and of 8. Its loads and stores are those in flight.
    **{
        f"{kernel}_kernelILi{width}": tuple(budget)
        for width in (4, 8)
        for kernel, *budget in [
            ("norm", 4, 4, 64),
            ("wide_rows", 4, 0, 80),
            ("softmax", 4, 4, 80),
            ("softmax_backward", 8, 4, 80),
            ("rotary", 8, 8, 128),
            ("cross_entropy", 4, 0, 64),
            ("cross_entropy_backward", 4, 4, 64),
            ("bias_act", 4, 4, 64),
            ("bias_act_backward", 8, 4, 80),
            ("gated", 4, 2, 64),
            ("gated_backward", 6, 4, 80),
            ("logit_loss", 8, 4, 80),
        ]
    },
}


def build_extension(listed=""):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        name = f"cuda-{Toolkit.find().release}-{sysconfig.get_config_var('SOABI')}"
        return build(cuda.recipe(), ROOT / "build" / name, "_kernels.so")


@pytest.fixture(scope="module")
def extension():
    skip_for(find_nvcc() is None and "needs nvcc")
    return build_extension()


@pytest.fixture(scope="module")
def cuobjdump():
    path = os.pathsep.join([*map(str, wheel_folders()), *os.get_exec_path()])
    found = all(shutil.which(tool, path=path) for tool in ("cuobjdump", "nvdisasm"))
    skip_for(not found and "needs `pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm`")
    return lambda *args: subprocess.check_output(
        ["cuobjdump", *args], env={**os.environ, "PATH": path}, text=True
    )


def targets(listing):
    return set(re.findall(r"\.sm_(\d+)\.", listing))


def test_it_imports_without_a_gpu_and_needs_neither_torch_nor_a_cuda_library(extension):
    kernels = load_extension(extension, "real")
    assert "7.5 8.0 9.0" in kernels.architectures
    assert kernels.toolkit_version() >= 12_010
    dynamic = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", extension], text=True)
    assert not re.search(r"NEEDED.*(cuda|torch|c10)", dynamic)
    assert not re.search(r" cuda[A-Z]\w+", dynamic)


@pytest.mark.skipif(Path("/proc/driver/nvidia").exists(), reason="needs a machine with no driver")
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_real_runtime_without_a_driver_gives_the_cause_and_the_fix(extension, emulation):
    backend = emulation.backend
    backend._kernels = load_extension(extension, "real")
    message = "no driver is installed (cudaErrorInsufficientDriver). Update the driver"
    assert message in backend.unavailable()
    with pytest.raises(RuntimeError, match=re.escape(message)):
        backend.clip_factor(torch.ones(3), 2, 1, None)


def test_the_default_covers_turing_to_blackwell_with_ptx(extension, cuobjdump):
    if float(Toolkit.find().release) < 12.8:
        pytest.skip("Blackwell needs CUDA 12.8")
    assert targets(cuobjdump("-lelf", extension)) >= {"75", "80", "90", "100", "120"}
    assert targets(cuobjdump("-lptx", extension)) == {"120"}


def spilling(usage):
    kernels = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    assert len(kernels) == usage.count("Function ") > 0
    return [name for name, stack, local in kernels if (stack, local) != ("0", "0")]


def test_no_kernel_spills_and_hot_ones_keep_to_their_registers(extension, cuobjdump):
    usage = cuobjdump("-res-usage", extension)
    assert spilling(usage) == []
    roomy = ("sm_70", "sm_120")  # see kResidentIfLarge
    others = "".join(part for part in usage.split("arch = ") if not part.startswith(roomy))
    for kernel, (_, _, budget) in HOT_KERNELS.items():
        registers = re.findall(rf"\d{kernel}\w+:\s+REG:(\d+)", others)
        assert max(map(int, registers)) <= budget, kernel


def test_hot_kernels_load_and_store_128_bits_of_global_memory(extension, cuobjdump):
    functions = cuobjdump("-sass", extension).split("Function : ")[1:]
    architectures = load_extension(extension, "real").architectures.split()
    for kernel, (loads, stores, _) in HOT_KERNELS.items():
        copies = [code for code in functions if re.match(rf"\w+\d{kernel}", code)]
        assert len(copies) == len(architectures), kernel
        for code in copies:
            accesses = re.findall(r"\b((?:LD|ST)[GL]?)((?:\.\w+)*) ", code)
            wide = Counter(opcode for opcode, modifiers in accesses if ".128" in modifiers)
            assert wide["LDG"] >= loads, kernel
            assert wide["STG"] >= stores, kernel
            assert {opcode for opcode, _ in accesses} == {"LDG", "STG"}, kernel


def test_it_builds_with_cuda_12_from_volta_to_blackwell(monkeypatch, cuobjdump):
    home = os.environ.get("APEX_ADAPT_TEST_CUDA_12")
    skip_for(not home and "needs APEX_ADAPT_TEST_CUDA_12, the folder of a CUDA 12.8 toolkit")
    monkeypatch.setenv("CUDA_HOME", home)
    extension = build_extension("7.0;12.0")
    kernels = load_extension(extension, "cuda_12")
    assert (kernels.toolkit_version(), kernels.architectures) == (12_080, "7.0 12.0")
    assert spilling(cuobjdump("-res-usage", extension)) == []


@pytest.mark.install
@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads nvcc, so it needs CI=1")
def test_without_a_toolkit_pip_fetches_nvcc_and_builds_the_listed_architecture(tmp_path, cuobjdump):
    source = tmp_path / "my source"
    ignored = [".*", "build", "*.so", "*.egg-info", "__pycache__", "tests"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*ignored))
    switches = {"APEX_CUDA_EXT": "1", "APEX_CPP_EXT": "0", "APEX_PARALLEL_BUILD": "2"}
    settings = {**switches, "CUDA_HOME": str(tmp_path), "TORCH_CUDA_ARCH_LIST": "8.6"}
    settings["NVCC_APPEND_FLAGS"] = "--Ofast-compile=max"  # the machine code is not looked at
    run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source, env=settings)

    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        (name,) = [name for name in wheel.namelist() if name.endswith(".so")]
        extension = wheel.extract(name, tmp_path)
    assert name.startswith("apex_adapt_backends/cuda/_kernels")
    assert load_extension(extension, "from_pypi").toolkit_version() == 13_000
    assert targets(cuobjdump("-lelf", extension)) == {"86"}


@pytest.mark.parametrize(("layout", "in_flight"), [("first", 4), ("last", 2)])
def test_a_16_bit_group_norm_loads_128_bits_at_a_time(extension, cuobjdump, layout, in_flight):
    functions = cuobjdump("-sass", extension).split("Function : ")[1:]
    copies = [code for code in functions if re.match(rf"\w+channels_{layout}_kernelILi8", code)]
    assert copies
    for code in copies:
        assert len(re.findall(r"\bLDG[\w.]*\.128", code)) >= in_flight
