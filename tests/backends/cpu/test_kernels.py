import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import apex_adapt
from apex_adapt.dispatch._registry import load_backend
from apex_adapt.optimizers import FusedAdam, FusedAdamP, FusedLAMB, FusedNovoGrad
from build_support import cpu
from build_support.ninja_build import Recipe, Unit, build
from tests.backends.cpu.recorded_layer_calls import recorded_layer_calls
from tests.training import assert_identical

CPU = load_backend("cpu")
ARM = "aarch64-linux-gnu-g++"


def clipped_steps(kind):
    apex_adapt.use_profile("cpu")
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape)) for shape in [(301, 997), 7, (2, 25_000)]]
    optimizer, norms = kind(params, weight_decay=0.1), []
    for _ in range(3):
        for param in params:
            param.grad = torch.rand_like(param)
        norms.append(optimizer.clip_optimizer_grad_norm_fused(1.0))
        optimizer.step()
    return params, norms


@pytest.mark.parametrize("kind", [FusedAdam, FusedAdamP, FusedLAMB, FusedNovoGrad])
def test_results_do_not_depend_on_the_thread_count(kind):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(clipped_steps(kind))
    finally:
        torch.set_num_threads(threads)
    assert_identical(results[1:], results[:1] * 2)


each_family = pytest.mark.parametrize("family", ["updates", "layers"])


def compare_with_scalar(family, folder, cxx, isa, flags, link_flags=(), launcher=()):
    candidate = [*cxx, *flags]
    if family == "updates":
        driver, cases, calls = "compare_with_scalar", 888, []
        units = [cpu.kernel_unit(cxx, "scalar"), cpu.kernel_unit(candidate, isa)]
    else:
        driver, calls = "compare_layers", recorded_layer_calls()
        units = [*cpu.layer_units(cxx, "scalar"), *cpu.layer_units(candidate, isa)]
        units, cases = [*units, *cpu.layer_support_units(cxx)], len(calls)
    options = [*cxx, *cpu.FLAGS, f"-DCANDIDATE={isa}"]
    units.append(Unit("driver", f"tests/backends/cpu/{driver}.cpp", options))
    # Only a real instruction set's kernels are worth compiling as they ship.
    units = [
        unit if "-DISA_NEON" in unit.command else replace(unit, command=[*unit.command, "-O1"])
        for unit in units
    ]
    program = build(Recipe(units, cxx, [*link_flags, "-fopenmp"]), folder, "compare")
    command = [*launcher, program]
    result = subprocess.run(command, input=b"".join(calls), capture_output=True, timeout=300)
    assert result.stdout.decode() == f"{cases} cases, 0 differ\n", result.stderr.decode()


@pytest.mark.skipif("avx2" not in CPU.instruction_sets, reason="needs AVX2")
@each_family
@pytest.mark.exhaustive
def test_the_16_lane_kernels_agree_with_the_scalar_ones(family, tmp_path):
    """This checks the AVX-512 source on any x86 processor, but not the instructions themselves."""
    stand_in = ["-mavx2", "-mf16c", "-isystem", str(Path(__file__).with_name("wide_on_avx2"))]
    guarded = ["-fsanitize=address"] if family == "layers" else []  # it has no guard bands
    compare_with_scalar(family, tmp_path, [*cpu.compiler(), *guarded], "avx512", stand_in)


@pytest.mark.skipif(
    not (os.environ.get("CI") or (shutil.which(ARM) and shutil.which("qemu-aarch64"))),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
@each_family
@pytest.mark.exhaustive
def test_the_neon_kernels_agree_with_the_scalar_ones_under_qemu(family, tmp_path):
    compare_with_scalar(family, tmp_path, [ARM], "neon", [], ["-static"], ["qemu-aarch64"])
