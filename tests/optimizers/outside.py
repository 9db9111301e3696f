"""Optimizers as someone outside the package writes them, and their oracles."""

import re

import torch

from apex_adapt.optimizers import FusedOptimizer, Rule
from tests.training import ROOT

_page = (ROOT / "docs/add-an-optimizer.md").read_text()
SOURCE = re.search(r"```python\n# ademamix.py\n(.*?)```", _page, re.DOTALL)[1]
_names = {}
exec(SOURCE, _names)
AdEMAMix = _names["AdEMAMix"]

OPTIONS = dict(lr=0.05, betas=(0.7, 0.8, 0.9), alpha=2.0, eps=0.01, weight_decay=0.1)


class PlainAdEMAMix(torch.optim.Optimizer):
    """The paper's formulas, in float64."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        lr, (b1, b2, b3), alpha, eps, decay = OPTIONS.values()
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                g = p.grad.double()
                t, m, v, n = self.state[p].get("all", (1, 0, 0, 0))
                m, v, n = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2, b3 * n + (1 - b3) * g
                change = (m / (1 - b1**t) + alpha * n) / ((v / (1 - b2**t)).sqrt() + eps)
                p.copy_(p * (1 - lr * decay) - lr * change)
                self.state[p]["all"] = t + 1, m, v, n


def optimizer_of(rule, params, **defaults):
    return type("Outside", (FusedOptimizer,), {"rule": rule})(params, defaults)


def _normalized(params, grads, state, step, group):
    for param, grad in zip(params, grads):
        param -= group["lr"] * grad / grad.square().sum().sqrt()


NORMALIZED = Rule("normalized", (), update=_normalized, whole_tensor=True)
