"""Each finding appears when its cause is planted, and not otherwise."""

import pytest
import torch
from torch import nn

from apex_adapt import amp, optimizers, profiler
from apex_adapt.profiler._records import Limit
from tests.profiler.models import Run


def findings(run, width=64, after=lambda loss: None):
    x = torch.randn(32, width, device=next(run.model.parameters()).device)

    def loss(model, step):
        value = model(x).float().mean()
        after(value)
        return value

    with profiler.profile(run.model, skip=1) as report:
        run.train(2, loss)
    return {finding.kind: finding for finding in report.findings()}


def stack(*sizes):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in zip(sizes, sizes[1:])))


def test_a_sound_run_has_none_of_these_findings(device):
    found = findings(Run(stack(64, 64, 64), device))
    assert set(found) <= {"casts", "idle"}


def test_a_matmul_left_in_fp32_is_named(device):
    class Stubborn(nn.Linear):
        def forward(self, x):
            with amp.disable_casts():
                return super().forward(x.float())

    model = nn.Sequential(nn.Linear(64, 64), Stubborn(64, 64))
    found = findings(Run(model, device, opt_level="O1"))["fp32_matmul"]
    assert found.detail == "They ran in 1. This device multiplies fp16 8 times as fast as fp32."
    assert "disable_casts" in found.remedy


@pytest.mark.parametrize(("multiple", "flagged"), [(1, False), (8, False), (16, True)])
def test_the_profile_says_which_sizes_are_awkward(profile_keys, multiple, flagged):
    profile_keys(matmul_multiple=multiple)
    found = findings(Run(stack(64, 64, 72)))
    assert ("misaligned" in found) == flagged
    if flagged:
        assert found["misaligned"].detail.endswith("in 1 (N=72).")
        assert "multiple of 16" in found["misaligned"].remedy


def test_only_the_channels_of_a_convolution_can_be_awkward(profile_keys):
    profile_keys(matmul_multiple=8)
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 10, 3)).bfloat16()
    with profiler.profile(model) as report:
        model(torch.ones(3, 8, 7, 7, dtype=torch.bfloat16))
    assert report.findings()[0].detail.endswith("in 1 (K=10).")


def test_a_host_sync_is_counted_and_placed(device):
    model = stack(64, 64)
    model[0].register_forward_hook(lambda module, args, y: bool(y.max() > 0) and None)
    found = findings(Run(model, device), after=lambda loss: loss.item())["host_sync"]
    assert found.title.endswith("2 times")
    assert "aten::item" in found.detail
    assert "aten::is_nonzero in 0" in found.detail


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: 1 if x.max() > 0 else 0,
        lambda x: x[x > 0],
        lambda x: torch.equal(x, x),
    ],
    ids=["item", "if", "mask", "equal"],
)
def test_a_read_by_the_host_has_its_source_line(read):
    model, x = nn.Identity(), torch.ones(3)
    model.forward = read
    with profiler.profile(model) as report:
        result = model(x)
    torch.testing.assert_close(result, read(x))
    line = f"{__file__}:{read.__code__.co_firstlineno}"
    assert {op.stack for op in report.ops} - {""} == {line}
    if any(op.kind == "read" for op in report.ops):  # indexing waits only on an accelerator
        assert f"in Identity at {line}." in report.findings()[0].detail


@pytest.mark.parametrize(
    ("optimizer", "flagged"),
    [
        (torch.optim.AdamW, True),
        (lambda params, lr: torch.optim.AdamW(params, lr, foreach=True), True),
        (lambda params, lr: torch.optim.AdamW(params, lr, fused=True), False),
        (optimizers.FusedSGD, False),
    ],
)
def test_an_unfused_optimizer_is_named(device, optimizer, flagged):
    found = findings(Run(stack(64, 64), device, optimizer))
    assert ("unfused_optimizer" in found) == flagged
    assert not flagged or found["unfused_optimizer"].detail.startswith("AdamW ran")


@pytest.fixture
def timed():
    """A real profile, with times that are made up."""
    run = Run(stack(64, 64), opt_level="O1")
    with profiler.profile(run.model) as report:
        run.model(torch.ones(8, 64))

    def with_times(**times):
        report.ops[:] = [op._replace(time_ns=times.get(op.kind, 0)) for op in report.ops]
        return report

    return with_times


def test_casts_are_reported_when_they_matter(timed):
    (found,) = timed(cast=100, matmul=700).findings()
    assert found.title == "Casts take 30% of the time"
    assert found.detail == "3 casts moved 28 kB, in 0."
    assert timed(cast=1, matmul=700).findings() == []


def test_a_device_without_fast_half_matmuls_is_named_as_the_cause(timed):
    report = timed(cast=1, matmul=700)
    report.limits = [Limit("fp32", 1e11), Limit("fp16", 9e10)]
    assert [found.title for found in report.findings()] == ["This device is no faster in fp16"]
