"""`offload=True`, against the ordinary optimizer. It also runs on the simulated NPU."""

import copy
import math

import pytest
import torch
from torch import nn

import apex_adapt
from apex_adapt import amp, optimizers
from apex_adapt.dispatch._runtime import runtime
from apex_adapt.optimizers import _offload
from tests.training import Dot, backward, initialize

SHAPES = [(64, 96), (70,), (), (0,)]
MODES = {
    "fp32": {"enabled": False},
    "O1": {"opt_level": "O1"},
    "O2": {"opt_level": "O2"},
    "O2 bf16": {"opt_level": "O2", "half_dtype": torch.bfloat16},
}
modes = pytest.mark.parametrize("mode", MODES)
storages = pytest.mark.parametrize("storage", ["fp32", "16bit", "8bit"])


class OnDevice(Dot):
    def coefficients(self, step):
        return [x.to(self.weights[0].device) for x in super().coefficients(step)]


class Run:
    """An offloaded one is on the profile's device. The other has the same kernels, on the CPU."""

    def __init__(self, mode, storage, offload):
        if ("bf16" in mode or storage != "fp32") and not runtime().profile.supports_bfloat16:
            pytest.skip("needs bfloat16")
        self.model = OnDevice(SHAPES).to(apex_adapt.device() if offload else "cpu")
        options = {"lr": 0.01, "storage": storage, "offload": offload}
        self.optimizer = optimizers.FusedAdamW(self.model.parameters(), **options)
        initialize(self.model, self.optimizer, **MODES[mode])
        self.checks = mode != "fp32"

    def train(self, steps, between=lambda run: None):
        for step in steps:
            self.model.zero_grad()
            for micro in range(1 + step % 3):
                factor = math.inf if (step, micro, self.checks) == (2, 1, True) else 1
                backward(
                    self.model(3 * step + micro, idle=[1] * (step == 1)) * factor, self.optimizer
                )
            self.optimizer.clip_optimizer_grad_norm_fused(5.0)
            between(self)
            self.optimizer.step()
        return self

    def result(self):
        weights = [weight.detach().cpu() for weight in self.model.parameters()]
        precise = self.optimizer.fp32_model_state_dict(self.model)
        return [weights, precise, self.optimizer.fp32_state_dict()["state"]]


def assert_same(first, second):
    torch.testing.assert_close(first.result(), second.result(), rtol=0, atol=0)


@modes
@storages
def test_clipping_skipping_and_accumulation_change_no_bit(mode, storage):
    assert_same(*(Run(mode, storage, offload).train(range(5)) for offload in (True, False)))


@modes
@pytest.mark.parametrize(
    "edit",
    [
        lambda run: run.model.weights[0].data.clamp_(-0.5, 0.5),
        lambda run: run.model.weights[1].data.copy_(run.model.weights[1].data.flip(0)),
        lambda run: run.model.weights[1].detach().zero_(),
        lambda run: nn.utils.clip_grad_value_(run.model.parameters(), 0.01),
        lambda run: setattr(run.model.weights[0], "grad", None),
        lambda run: run.model(7).backward(),
    ],
)
def test_a_write_to_a_weight_or_a_gradient_reaches_the_host(mode, edit):
    assert_same(*(Run(mode, "fp32", offload).train([0, 3], edit) for offload in (True, False)))


@modes
@storages
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_checkpoints_move_to_and_from_the_ordinary_optimizer(mode, storage, before, after, order):
    first, second = Run(mode, storage, before).train([0, 1]), Run(mode, storage, after)
    for index in order:
        source, target = ((run.model, run.optimizer)[index] for run in (first, second))
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_same(first.train([3, 4]), second.train([3, 4]))


@storages
def test_only_the_weights_stay_on_the_device_and_reset_restores_them(storage):
    run = Run("O2 bf16", storage, True).train([0, 1])
    state = [x for entry in run.optimizer.state.values() for x in entry.values()]
    assert all(x.is_cpu for x in [*state, run.model.weights[0].grad])
    assert all(weight._grad is None for weight in run.model.parameters())
    precise = run.optimizer.fp32_model_state_dict(run.model)
    amp.reset()
    torch.testing.assert_close(run.model.state_dict(), precise, rtol=0, atol=0, check_device=False)
    run.checks = False
    run.optimizer.zero_grad()
    run.model(0).backward()
    run.optimizer.step()
    assert not torch.equal(run.model.weights[0].cpu(), precise["weights.0"])


@storages
@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_weight_average_reads_the_masters_on_the_host(storage, device):
    run = Run("O2 bf16", storage, True)
    average = optimizers.WeightEMA(run.model, 0.5, device=device)
    expected = run.result()[1]["weights.0"]
    for step in (0, 1):
        expected = expected.lerp(run.train([step]).result()[1]["weights.0"], 0.5)
        average.update()
    torch.testing.assert_close(average.state_dict()["averages"]["weights.0"].cpu(), expected)


def test_a_frozen_weight_takes_nothing_on_the_host_until_it_is_unfrozen():
    runs = [Run("O2 bf16", "8bit", offload) for offload in (True, False)]
    for run in runs:
        run.model.weights[0].requires_grad_(False)
        run.train([0])
        run.model.weights[0].requires_grad_(True)
        run.train([1, 3])
    assert_same(*runs)


def test_too_little_host_memory_is_an_error_that_says_how_much(monkeypatch):
    monkeypatch.setattr(_offload, "free_host_memory", lambda: 2**29)
    weight = nn.Parameter(torch.empty(2**27, dtype=torch.bfloat16))
    with pytest.raises(MemoryError, match=r"needs 0\.9 GiB.*0\.5 GiB is free"):
        optimizers.FusedAdamW([weight], storage="8bit", offload=True)
