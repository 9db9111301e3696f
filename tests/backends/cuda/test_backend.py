"""Profiles, and what the backend says when it cannot run."""

import pytest
import torch
from torch import nn

import apex_adapt
from apex_adapt.dispatch import FallbackError, ProfileError, ScalePolicy
from apex_adapt.dispatch._column import Column
from apex_adapt.dispatch._router import Router
from apex_adapt.dispatch.rules import RULES, AdamOptions
from apex_adapt.optimizers import FusedAdam
from apex_adapt_backends.cuda import CudaBackend
from tests.backends.cuda.training_run import train_beside_torch
from tests.training import initialize, run_python

# Values of cudaError_t.
INSUFFICIENT_DRIVER, NO_KERNEL_IMAGE, ILLEGAL_ADDRESS = 35, 209, 700


def test_importing_leaves_cuda_alone():
    script = """
import sys, torch
def refuse(*args): raise AssertionError("CUDA was touched")
torch.cuda.is_available = torch.cuda._lazy_init = torch.cuda.device_count = refuse
import apex_adapt
assert "apex_adapt_backends.cuda" not in sys.modules
from apex_adapt_backends.cuda import CudaBackend
CudaBackend()
"""
    run_python("-c", script)


@pytest.mark.parametrize(
    ("capability", "profile"),
    [((7, 0), "cuda-pre-ampere"), ((7, 5), "cuda-pre-ampere"), ((8, 0), "cuda"), ((12, 1), "cuda")],
)
def test_compute_capability_chooses_the_profile(emulation, capability, profile):
    emulation.cuda.capability = capability
    assert apex_adapt.explain().split()[:2] == ["profile", profile]
    assert apex_adapt.collectives() == "nccl"


def test_bfloat16_trains_on_ampere_and_is_refused_on_turing(emulation):
    emulation.cuda.capability = (8, 0)
    model = initialize(nn.Linear(2, 2), opt_level="O2", half_dtype="bfloat16")
    assert model.weight.dtype is torch.bfloat16

    emulation.cuda.capability = (7, 5)
    apex_adapt.use_profile(None)
    with pytest.raises((RuntimeError, ValueError), match="'cuda-pre-ampere' has no bfloat16"):
        initialize(nn.Linear(2, 2), opt_level="O2", half_dtype="bfloat16")
    with pytest.raises(ProfileError, match=r"wants compute_capability >=8\.0, .* has 7\.5"):
        apex_adapt.use_profile("cuda")


@pytest.mark.parametrize(
    ("current", "local_rank", "index"),
    [(0, "", 0), (0, "-1", 0), (0, "2", 2), (0, "5", 1), (3, "2", 3)],
)
def test_the_device_is_the_selected_gpu_or_the_ranks(
    emulation, monkeypatch, current, local_rank, index
):
    emulation.cuda.count, emulation.cuda.current = 4, current
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert CudaBackend().device() == torch.device("cuda", index)


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "message"),
    [
        (None, 0, "is built without CUDA. Install a CUDA build"),
        ("13.0", 0, "no driver is installed.*nvidia-smi"),
        ("13.0", 12_020, "the driver supports CUDA 12.2, and torch needs CUDA 13.0"),
    ],
)
def test_without_a_gpu_the_profile_is_refused_and_not_chosen(
    emulation, monkeypatch, torch_cuda, driver, message
):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    emulation.cuda.available, emulation.machine.driver_version = False, driver
    with pytest.raises(ProfileError, match=message):
        apex_adapt.use_profile("cuda")
    assert apex_adapt.explain().split()[:2] == ["profile", "cpu"]


def test_an_amd_gpu_is_not_taken_for_ours(emulation, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert emulation.backend.hardware() is None
    assert "ROCm build" in emulation.backend.unavailable()
    assert "Install a CUDA build" not in emulation.backend.unavailable()


def test_a_driver_without_large_kernel_parameters_gives_a_visible_fallback(emulation):
    emulation.machine.driver_version = 12_000  # release 525, on which the kernels do load
    with pytest.warns(RuntimeWarning, match="supports CUDA 12.0. Update the driver to release 530"):
        train_beside_torch("FusedAdam", opt_level="O2")
    assert emulation.machine.launches == 0


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (INSUFFICIENT_DRIVER, r"built with CUDA 1\d\.\d, but the driver supports CUDA 11\.8"),
        (NO_KERNEL_IMAGE, r"has compute capability 9\.0.*TORCH_CUDA_ARCH_LIST=9\.0"),
    ],
)
def test_kernels_that_cannot_load_give_a_visible_fallback(emulation, write_profile, error, message):
    emulation.machine.probe_error, emulation.machine.driver_version = error, 11_080
    with pytest.raises(FallbackError, match=message):
        apex_adapt.use_profile(write_profile("extends: cuda\nstrict: true"))
    with pytest.warns(RuntimeWarning, match=message):
        train_beside_torch("FusedAdam", opt_level="O2")
    assert emulation.machine.launches == 0


def test_a_gpu_without_the_extension_says_how_to_build_it(emulation, monkeypatch):
    monkeypatch.setattr("apex_adapt_backends.cuda.__name__", "apex_adapt_backends.reference")
    vars(emulation.backend).update(vars(CudaBackend()))  # that package has no extension
    with pytest.warns(RuntimeWarning, match="was not built.*APEX_CUDA_EXT=1"):
        assert "adam           reference" in apex_adapt.explain()


def test_a_failed_launch_names_the_op_the_error_and_what_to_try(emulation):
    param = nn.Parameter(torch.ones(5))
    param.grad = torch.ones(5)
    emulation.machine.launch_error = ILLEGAL_ADDRESS
    message = "grad_stats failed to launch .* cudaErrorIllegalAddress.* CUDA_LAUNCH_BLOCKING=1"
    with pytest.raises(RuntimeError, match=message):
        FusedAdam([param]).clip_optimizer_grad_norm_fused(1.0)


def adam_columns(**changes):
    tensors = {role: torch.ones(4, 2) for role in ("grad", "param", "exp_avg", "exp_avg_sq")}
    tensors = {**tensors, "step": torch.ones((), dtype=torch.int32), **changes}
    return {role: Column.of([tensor]) for role, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"param": torch.ones(4, 2).double()}, FallbackError, "no kernel for torch.float64"),
        ({"exp_avg": torch.ones(4, 2).half()}, FallbackError, "no kernel for torch.float16"),
        ({"step": torch.ones(())}, FallbackError, "no kernel for torch.float32"),
        ({"step": torch.ones(0).int()}, FallbackError, "each step count to be one number"),
        ({"step": torch.ones((), device="meta").int()}, FallbackError, "on its parameter's device"),
        ({"grad": torch.ones(2, 4).t()}, FallbackError, "strides that differ"),
        ({"exp_avg": torch.ones(7)}, ValueError, r"shape \(7,\) on cpu"),
        ({"param": torch.ones(4, 2, device="meta")}, ValueError, r"shape \(4, 2\) on meta"),
    ],
)
def test_a_wrong_tensor_is_refused_before_any_launch(emulated_gpu, change, error, message):
    with pytest.raises(error, match=message):
        Router("adam").launches(adam_columns(**change))
    assert emulated_gpu.emulation.machine.launches == 0


@pytest.mark.parametrize(
    "wrong", [torch.ones(()).double(), torch.ones(0), torch.ones(2), torch.ones((), device="meta")]
)
def test_a_wrong_scalar_is_refused_before_any_launch(emulated_gpu, wrong):
    backend, _, machine = emulated_gpu.emulation
    (update,) = Router("adam").launches(adam_columns())
    (rows,) = Router("scale").launches({"x": Column.of([torch.ones(3)])})
    groups, one = [AdamOptions(0.1, 0.9, 0.9, 1e-8, 0, True, True)], torch.ones(())
    policy = ScalePolicy(2, 0.5, 10, 1, 1, 100)
    for name, call in [
        ("factor", lambda: backend.update(RULES["adam"], update.tables, groups, wrong, None)),
        ("skip", lambda: backend.update(RULES["adam"], update.tables, groups, None, wrong)),
        ("found_inf", lambda: backend.scale(rows.tables, None, wrong)),
        ("factor", lambda: backend.grad_stats(rows.tables, 2, wrong, None)),
        ("factor", lambda: backend.clip_factor(torch.ones(3), 2, 1, wrong)),
        ("state", lambda: backend.update_scale(wrong, policy, one, one)),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be a contiguous float32 tensor"):
            call()
    assert machine.launches == 0


def test_host_memory_and_missing_groups_never_reach_a_kernel(emulated_gpu, monkeypatch):
    backend, _, machine = emulated_gpu.emulation
    (update,) = Router("adam").launches(adam_columns())
    (counters,) = Router("count_steps").launches({"x": Column.of([torch.ones(0).int()])})
    with pytest.raises(IndexError, match="no such group"):
        backend.update(RULES["adam"], update.tables, [], None, None)
    with pytest.raises(ValueError, match="one element"):
        backend.count_steps(counters.tables, None)
    monkeypatch.setattr(backend, "device_type", "cuda")
    with pytest.raises(ValueError, match="cannot run clip_factor on tensors on cpu"):
        backend.clip_factor(torch.ones(3), 2, 1, None)
    assert machine.launches == 0


def test_float64_trains_in_plain_torch_beside_the_kernels_and_explain_says_so(emulation):
    results = []
    for kind in (FusedAdam, torch.optim.Adam):
        params = [nn.Parameter(torch.ones(5, dtype=t)) for t in (torch.float32, torch.float64)]
        for param in params:
            param.grad = torch.arange(5).to(param)
        kind(params, lr=torch.tensor(0.1, dtype=torch.float64)).step()
        results.append(params)
    torch.testing.assert_close(*results)
    assert emulation.machine.launches == 2
    assert (
        "for some tensors: backend 'cuda' has no kernel for torch.float64" in apex_adapt.explain()
    )
