"""Runs of Muon, the weight average and a rule from outside, for each backend's tests to make."""

import math

import torch

from apex_adapt.optimizers import FusedAdamW, FusedMuon, WeightEMA
from tests.optimizers.exact_muon import OPTIONS, ExactMuon
from tests.optimizers.outside import OPTIONS as ADEMAMIX
from tests.optimizers.outside import AdEMAMix, PlainAdEMAMix
from tests.optimizers.pairs import DotAnywhere
from tests.training import ADAM, backward, initialize

SHAPES = [(5, 7), (6, 2), (5, 7), (33,)]


class Run:
    """Five steps at O2, of which the second overflows, beside oracles on the host."""

    def __init__(self, device, ours, oracles):
        self.model, self.plain = DotAnywhere(SHAPES).to(device), DotAnywhere(SHAPES)
        self.optimizer = ours(list(self.model.weights))
        self.oracles = oracles(list(self.plain.weights))
        initialize(self.model, self.optimizer, opt_level="O2")

    def steps(self):
        for step in range(5):
            self.optimizer.zero_grad()
            backward(self.model(step) * (3e38 if step == 1 else 1), self.optimizer)
            self.optimizer.step()
            if step != 1:
                self.plain.zero_grad()
                self.plain(step).backward()
                for oracle in self.oracles:
                    oracle.step()
            yield step != 1

    def check(self, tolerance):
        assert sum(self.steps()) == 4
        expected = dict(self.plain.state_dict())
        assert_close(self.model.state_dict(), expected, tolerance)


def assert_close(actual, expected, tolerance):
    on_host = {name: x.cpu() for name, x in actual.items()}
    torch.testing.assert_close(on_host, expected, rtol=tolerance, atol=tolerance)


def check_muon(device, ns_dtype, tolerance):
    def ours(weights):
        groups = [{"params": weights[:3]}, {"params": weights[3:], "algorithm": "adamw", **ADAM}]
        return FusedMuon(groups, **OPTIONS, ns_dtype=ns_dtype)

    def oracles(weights):
        return [ExactMuon(weights[:3]), torch.optim.AdamW(weights[3:], **ADAM)]

    Run(device, ours, oracles).check(tolerance)


def check_ademamix(device):
    Run(device, lambda x: AdEMAMix(x, **ADEMAMIX), lambda x: [PlainAdEMAMix(x)]).check(1e-5)


def check_ema(device, update=WeightEMA.update):
    run = Run(device, lambda x: FusedAdamW(x, **ADAM), lambda x: [torch.optim.AdamW(x, **ADAM)])
    ema, count = WeightEMA(run.model, 0.55, warmup=True), 0
    expected = {name: x.clone() for name, x in run.plain.state_dict().items()}
    for taken in run.steps():
        update(ema)
        count += taken
        for name, x in run.plain.state_dict().items():
            expected[name].lerp_(x, taken * max(0.45, math.pow(1 + count, -2 / 3)))
    assert_close(ema.state_dict()["averages"], expected, 1e-5)
    with ema.applied():
        assert_close(run.model.state_dict(), expected, 1e-5)
    assert_close(run.model.state_dict(), dict(run.plain.state_dict()), 1e-5)
