"""Every optimizer, with its options off their defaults, beside an oracle that runs in float64.

The oracle is torch's class where there is one, and otherwise the conformance suite's formula, which
test_published.py ties to other people's implementations.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from apex_adapt import optimizers as fused
from apex_adapt.conformance._formulas import RULES as FORMULAS
from apex_adapt.dispatch import rules
from tests.training import ADAM, SGD, Dot, backward, initialize


class Formula(torch.optim.Optimizer):
    def __init__(self, params, rule, options, max_norm=None):
        super().__init__(params, {"lr": options.lr, "weight_decay": options.weight_decay})
        self.rule, self.options, self.max_norm = rules.RULES[rule], options, max_norm

    def __getstate__(self):
        return vars(self)

    @torch.no_grad()
    def step(self):
        rows = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        norm = sum(p.grad.square().sum() for p, _ in rows) ** 0.5
        divisor = max(norm / self.max_norm, 1) if self.max_norm else 1
        for p, group in rows:
            state = self.state[p]
            if not state:
                state.update({slot: p.new_zeros(p.shape) for slot in self.rule.slots}, step=0)
                state.update({self.rule.scalar: p.new_zeros(())} if self.rule.scalar else {})
            state["step"] += 1
            o = self.options._replace(lr=group["lr"], weight_decay=group["weight_decay"])
            if getattr(o, "adapts", None) == "with decay":
                o = o._replace(adapts=o.weight_decay != 0)
            formula = FORMULAS[self.rule.name].formula
            new = formula(p.contiguous(), (p.grad / divisor).contiguous(), state, state["step"], o)
            p.copy_(new.pop("param"))
            state.update(new)


class Kind(NamedTuple):
    ours: partial
    oracle: partial


def like_torch(ours, theirs, options, **more):
    return Kind(partial(ours, **options, **more), partial(theirs, **options))


def by_formula(ours, arguments, rule, options, max_norm=None):
    return Kind(
        partial(ours, **arguments), partial(Formula, rule=rule, options=options, max_norm=max_norm)
    )


NESTEROV = {**SGD, "dampening": 0, "nesterov": True}
AMSGRAD = {**ADAM, "amsgrad": True}
ADAGRAD = {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.1}
RMSPROP = {"lr": 0.01, "alpha": 0.8, "eps": 1e-2, "weight_decay": 0.1}
CENTERED = {**RMSPROP, "momentum": 0.7, "centered": True}

WITH_TORCH = {
    "adamw": like_torch(fused.FusedAdam, torch.optim.AdamW, ADAM),
    "adam": like_torch(fused.FusedAdam, torch.optim.Adam, ADAM, adam_w_mode=False),
    "capturable": like_torch(fused.FusedAdam, torch.optim.AdamW, ADAM, capturable=True),
    "npu_adam": like_torch(fused.NpuFusedAdam, torch.optim.Adam, AMSGRAD),
    "npu_adamw": like_torch(fused.NpuFusedAdamW, torch.optim.AdamW, ADAM),
    "amsgrad": like_torch(fused.FusedAdamW, torch.optim.AdamW, AMSGRAD),
    "sgd": like_torch(fused.FusedSGD, torch.optim.SGD, SGD),
    "nesterov": like_torch(fused.NpuFusedSGD, torch.optim.SGD, NESTEROV),
    "no_momentum": like_torch(fused.FusedSGD, torch.optim.SGD, {**SGD, "momentum": 0}),
    "adagrad": like_torch(fused.FusedAdagrad, torch.optim.Adagrad, ADAGRAD),
    "adadelta": like_torch(fused.NpuFusedAdadelta, torch.optim.Adadelta, {**ADAGRAD, "rho": 0.8}),
    "rmsprop": like_torch(fused.FusedRMSprop, torch.optim.RMSprop, RMSPROP),
    "centered": like_torch(fused.NpuFusedRMSprop, torch.optim.RMSprop, CENTERED),
}


class PlainLion(torch.optim.Optimizer):
    def __init__(self, params, **defaults):
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                m = self.state[p].get("exp_avg", 0)
                sign = torch.sign(beta1 * m + (1 - beta1) * p.grad)
                p -= group["lr"] * (sign + group["weight_decay"] * p)
                self.state[p]["exp_avg"] = beta2 * m + (1 - beta2) * p.grad


LION = {"lr": 0.01, "betas": (0.83, 0.71), "weight_decay": 0.1}
_ADAM = 0.01, 0.8, 0.9, 1e-3, 0.1
_NVLAMB = {"bias_correction": False, "adam_w_mode": False, "grad_averaging": False}
_NOVOGRAD = {"reg_inside_moment": True, "norm_type": 0, "init_zero": True}
_BERT = {"lr": 0.01, "b1": 0.8, "b2": 0.9, "e": 1e-3, "weight_decay": 0.1, "t_total": 9}

KINDS = {
    **WITH_TORCH,
    "adagrad_w": by_formula(
        fused.FusedAdagrad,
        {**ADAGRAD, "adagrad_w_mode": True},
        "adagrad",
        rules.AdagradOptions(0.05, 1e-3, 0.1, True),
    ),
    "rmsprop_tf": by_formula(
        fused.NpuFusedRMSpropTF,
        {**CENTERED, "decoupled_decay": True},
        "rmsprop",
        rules.RmspropOptions(0.01, 0.8, 1e-2, 0.1, 0.7, True, True, True, True),
    ),
    "lamb": by_formula(
        fused.FusedLAMB,
        {**ADAM, "max_grad_norm": 3.0},
        "lamb",
        rules.LambOptions(*_ADAM, True, True, True, "with decay"),
        max_norm=3.0,
    ),
    "nvlamb": by_formula(
        fused.FusedMixedPrecisionLamb,
        {**ADAM, **_NVLAMB, "use_nvlamb": True, "max_grad_norm": None},
        "lamb",
        rules.LambOptions(*_ADAM, False, False, False, True),
    ),
    "npu_lamb": by_formula(
        fused.NpuFusedLamb,
        {**ADAM, "use_global_grad_norm": True},
        "lamb",
        rules.LambOptions(*_ADAM, True, False, True, True, 10),
        max_norm=1.0,
    ),
    "lamb_as_adam": by_formula(
        fused.Lamb,
        {**ADAM, "adam": True},
        "lamb",
        rules.LambOptions(*_ADAM, True, False, True, False),
    ),
    "novograd": by_formula(
        fused.FusedNovoGrad,
        ADAM,
        "novograd",
        rules.NovoGradOptions(*_ADAM, True, True, False, False, False),
    ),
    "novograd_max": by_formula(
        fused.FusedNovoGrad,
        {**ADAM, **_NOVOGRAD, "bias_correction": False, "grad_averaging": False},
        "novograd",
        rules.NovoGradOptions(*_ADAM, False, False, True, True, True),
    ),
    "adamp": by_formula(
        fused.NpuFusedAdamP,
        {**ADAM, "delta": 1.4, "wd_ratio": 0.3, "nesterov": True},
        "adamp",
        rules.AdamPOptions(*_ADAM, 1.4, 0.3, True),
    ),
    "bert_adam": by_formula(
        fused.NpuFusedBertAdam,
        {**_BERT, "warmup": 0.3, "schedule": "warmup_cosine", "max_grad_norm": 2.0},
        "bert_adam",
        rules.BertAdamOptions(*_ADAM, 2, 0.3, 9),
        max_norm=2.0,
    ),
    "lion": Kind(partial(fused.FusedLion, **LION), partial(PlainLion, **LION)),
    "bert_poly": by_formula(
        fused.FusedBertAdam,
        {**_BERT, "schedule": "warmup_poly"},
        "bert_adam",
        rules.BertAdamOptions(*_ADAM, 3, -1, 9),
    ),
}

# Between them, these run every kernel.
ONE_PER_RULE = [
    *("adamw", "amsgrad", "bert_adam", "sgd", "adagrad_w", "adadelta", "rmsprop_tf"),
    *("lamb", "novograd", "adamp", "lion"),
]

SHAPES = [(0,), (70,), (), (0, 3), (5, 7), (40003,), (0,)]


def two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.03, "weight_decay": 0}]


class Pair:
    """A fused optimizer beside its oracle, with random gradients for both."""

    def __init__(self, kind, values=None, dtype=torch.float32, device="cpu"):
        kind = KINDS.get(kind, kind)
        values = values or [torch.randn(shape).to(dtype) for shape in SHAPES]
        self.exact = [nn.Parameter(value.to(torch.float64, copy=True)) for value in values]
        self.params = [nn.Parameter(value.to(device)) for value in values]
        self.ours = kind.ours(two_groups(self.params))
        self.theirs = kind.oracle(two_groups(self.exact))

    def fill(self, idle=(), layout=lambda grad: grad):
        for index, (param, exact) in enumerate(zip(self.params, self.exact)):
            grad = torch.randn(param.shape).to(param.dtype)
            param.grad = None if index in idle else layout(grad.to(param.device))
            exact.grad = None if index in idle else grad.to(torch.float64, copy=True)

    def step(self, times=1, **options):
        for _ in range(times):
            self.fill(**options)
            self.ours.step()
            self.theirs.step()

    def check(self, tolerance=5e-6):
        actual = [param.detach().cpu().double() for param in self.params]
        torch.testing.assert_close(actual, self.exact, rtol=tolerance, atol=tolerance)


class DotAnywhere(Dot):
    def coefficients(self, step):
        return [x.to(self.weights[0].device) for x in super().coefficients(step)]


def train_beside_oracle(kind, device="cpu", steps=10, **options):
    """Under amp: two groups, a falling rate, idle parameters, and overflows first and halfway."""
    shapes = (70,), (5, 7), (), (0,), (3, 2, 4), (33,)
    model, exact = DotAnywhere(shapes).to(device), DotAnywhere(shapes).double()
    ours = KINDS[kind].ours(two_groups(list(model.parameters())))
    theirs = KINDS[kind].oracle(two_groups(list(exact.parameters())))
    initialize(model, ours, loss_scale="dynamic", **options)

    for step in range(steps):
        idle, overflows = [1, 2] if step % 3 == 1 else [], step in (0, steps // 2)
        ours.zero_grad()
        backward(model(step, idle) * (3e38 if overflows else 1), ours)
        ours.step()
        if not overflows:
            theirs.zero_grad()
            exact(step, idle).backward()
            theirs.step()
        for group in ours.param_groups + theirs.param_groups:
            group["lr"] *= 0.9

    trained = {name: x.cpu().double() for name, x in model.state_dict().items()}
    torch.testing.assert_close(trained, dict(exact.state_dict()), rtol=5e-6, atol=5e-6)
    for weight, master in zip(model.parameters(), trained.values()):
        assert torch.equal(weight.cpu(), master.float().to(weight.dtype))
    return ours


def step_half_parameters(kind, dtype, device="cpu", tolerance=0):
    """Without masters, each step must round the exact result once."""
    pair = Pair(
        kind, [torch.randn(shape).to(dtype) for shape in [(70,), (0,), (9, 7)]], dtype, device
    )
    for step in range(4):
        pair.step(idle=[0] if step == 1 else [])
        pair.check(max(torch.finfo(dtype).eps * 0.51, tolerance))
        for param, exact in zip(pair.params, pair.exact):
            exact.data.copy_(param.cpu())
