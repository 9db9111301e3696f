"""Random sequences of a script's actions, each done both under amp and in plain fp32 torch.

One function does an action to either side, and no action is ever left out. The loss is linear and
its gradients are multiples of 1/4, so backward gives both sides the same numbers exactly.

    python -m tests.gradients.sequences FIRST LAST    # checks those seeds, and shrinks a failure
"""

import copy
import io
import json
import math
import random
import sys
import tempfile
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex_adapt import amp, optimizers

COUNT = 6  # of parameters. The last two start in no optimizer.
NORMS = 2  # This one is a batch norm's, which O2 keeps in fp32.
SLOPE = torch.tensor([1.0, 2, 3]) / 4


class Setup(NamedTuple):
    level: str
    half: torch.dtype
    combine: str
    backend: str
    rule: str
    kind: str  # of optimizer: stock, fused or narrow
    defer: bool
    groups: list  # the indices of each optimizer's parameters
    losses: int
    scale: object
    ranks: str = ""  # the scheme that averages


class Action(NamedTuple):
    kind: str
    optimizer: int
    param: int
    way: int  # chooses among the ways of doing it
    side: str  # whose parameters a script goes through
    slopes: dict  # a backward's gradient is SLOPE times this, by parameter
    names_all: bool
    loss_id: int
    delay: str
    hidden: bool  # by reentrant checkpointing
    order: str  # of loading the model, optimizers and amp, and of `initialize`


ODDS = dict(
    **dict(block=30, step=20, zero_grad=7, model_zero_grad=7, plain_backward=7, drop_one=2),
    **dict(fused_clip=5, torch_clip=4, edit=4, assign=2, look=4, getters=2, closure=2, overflow=3),
    **dict(failed_block=1, set_lr=1, add_group=2, freeze=3, write_weight=3, write_master=3),
    **dict(evaluate=2, save=2, roll_back=1.5, resume=1, deepcopy=1),
)
GROUPS = [[[0, 1, 2, 3]], [[0, 1, 2, 3]], [[0, 2], [1, 3]], [[0, 2], [0, 1, 3]]]


def draw(seed, length=30, odds=ODDS):
    rng = random.Random(seed)
    level = rng.choice(["O0", "O1", "O1", "O2", "O2", "O2", "O2", "O3"])
    kind = rng.choice(["stock", "fused", "fused", "narrow"])
    setup = Setup(
        level=level,
        half=rng.choice([torch.float16, torch.bfloat16]),
        combine=rng.choice(["off", "off", "gathered", "persistent"]),
        backend=rng.choice(["cpu", "reference"]),
        rule=rng.choice(["sgd", "sgd", "adam"]),
        kind=kind,
        defer=rng.random() < 0.3,
        groups=rng.choice(GROUPS[:3] if kind == "narrow" else GROUPS),  # It keeps the only master.
        losses=rng.choice([1, 1, 2]),
        scale=rng.choice(["dynamic", "dynamic", "dynamic", 128.0, 1.0]),
    )
    # Each sequence has odds of its own, so that rare actions also come in crowds.
    weights = [x if x >= 7 else x * rng.choice([0, 1, 1, 3]) for x in odds.values()]
    delay, idle, hidden = (rng.choice([0, x, 2 * x]) for x in (0.2, 0.3, 0.2))
    kinds = ["block", *rng.choices(list(odds), weights, k=length)]
    return setup, [
        Action(
            kind,
            optimizer=rng.randrange(len(setup.groups)),
            param=rng.randrange(COUNT),
            way=rng.randrange(12),
            side=rng.choice(["model", "model", "master_params", "param_groups"]),
            slopes={i: rng.randint(1, 2) for i in range(COUNT) if rng.random() >= idle},
            names_all=rng.random() < 0.6 or index == 0,
            loss_id=rng.randrange(setup.losses),
            delay=rng.choice(["delay_unscale", "delay_overflow_check"]) * (rng.random() < delay),
            hidden=rng.random() < hidden,
            order="".join(rng.sample("moai", 4)),
        )
        for index, kind in enumerate(kinds)
    ]


class Overflows(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * math.inf)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Module() for _ in range(COUNT))
        self.parts[NORMS] = nn.BatchNorm1d(3)
        self.parts[NORMS].bias.requires_grad_(False)
        for index, part in enumerate(self.parts):
            part.weight = nn.Parameter(torch.tensor([1.0001, -0.5003, 0.2507]) * (index + 1))

    def forward(self, slopes=None, overflowing=None, hidden=False):
        """The loss with these slopes, or without them the weights that a forward pass sees."""
        if slopes is None:
            return torch.stack([part.weight.float() for part in self.parts])

        def loss(total):
            weights = [part.weight.float() for part in self.parts]
            if overflowing is not None:
                weights[overflowing] = Overflows.apply(weights[overflowing])
            return sum(((weights[i] * (SLOPE * c)).sum() for i, c in slopes.items()), total * 1)

        start = torch.zeros((), requires_grad=True)
        return checkpoint(loss, start, use_reentrant=True) if hidden else loss(start)


class Side:
    """A script in plain fp32 torch, with a method for each action. One may return what it saw."""

    def __init__(self, setup, profile):
        self.setup, self.profile, self.checkpoint = setup, profile, None
        self.groups = [[list(group)] for group in setup.groups]
        self.make()
        self.initialize()

    def make(self):
        self.model = self.net = Net()
        self.optimizers = [
            self.build([{"params": list(map(self.weight, group))} for group in groups])
            for groups in self.groups
        ]

    def build(self, groups, sgd=torch.optim.SGD, adam=torch.optim.AdamW, **options):
        options.update(lr=0.125, weight_decay=0.0625)
        if self.setup.rule == "sgd":
            return sgd(groups, momentum=0.5, **options)
        return adam(groups, eps=0.1, betas=(0.9, 0.9), **options)

    def initialize(self):
        pass

    def weight(self, index):
        return self.model.parts[index].weight

    def rows(self, o):
        return [index for group in self.groups[o] for index in group]

    def params(self, action):
        """The optimizer's, or for the model's side all of them."""
        if action.side == "model":
            return list(map(self.weight, range(COUNT)))
        groups = self.optimizers[action.optimizer].param_groups
        return [param for group in groups for param in group["params"]]

    def one(self, action):
        params = self.params(action)
        return params[action.param % len(params)]

    def loss(self, action, overflowing=None):
        return self.net(action.slopes, overflowing, action.hidden)

    def scaled(self, loss, action):
        return nullcontext(loss)

    def values(self):
        return [self.model.state_dict()[f"parts.{i}.weight"].clone() for i in range(COUNT)]

    def set_value(self, index, value):
        self.weight(index).data.copy_(value)

    # Backward passes and steps.

    def block(self, action):
        with self.scaled(self.loss(action), action) as loss:
            loss.backward()

    def failed_block(self, action):
        with suppress(KeyboardInterrupt), self.scaled(self.loss(action), action) as loss:
            loss.backward()
            raise KeyboardInterrupt

    def plain_backward(self, action):
        self.loss(action).backward()

    def step(self, action, closure=None):
        self.optimizers[action.optimizer].step(closure)
        return self.values() if action.way % 2 else None

    def closure(self, action):
        optimizer = self.optimizers[action.optimizer]
        return self.step(action, lambda: (optimizer.zero_grad(), self.block(action))[1])

    def overflow(self, action):
        """An iteration that overflows changes nothing, so all that is left is the clearing."""
        self.model.zero_grad()

    # Clearing, reading and editing gradients.

    def zero_grad(self, action):
        self.optimizers[action.optimizer].zero_grad(set_to_none=action.way % 3 > 0)

    def model_zero_grad(self, action):
        self.model.zero_grad(set_to_none=action.way % 3 > 0)

    def drop_one(self, action):
        self.one(action).grad = None

    def fused_clip(self, action):
        return nn.utils.clip_grad_norm_(self.params(action._replace(side="param_groups")), 1.0)

    def torch_clip(self, action):
        return nn.utils.clip_grad_norm_(self.params(action), 1.0)

    def edit(self, action):
        for param in self.params(action):
            if param.grad is None:
                continue
            if action.way % 4 == 0:
                param.grad.mul_(0.5)
            elif action.way % 4 == 1:
                param.grad.data.clamp_(max=0.5)
            elif action.way % 4 == 2:
                param.grad = param.grad * 0.5
            else:
                param.grad.data = param.grad + 0.25

    def assign(self, action):
        param = self.one(action)
        param.grad = torch.full_like(param, 0.75)

    def look(self, action):
        return [None if x.grad is None else x.grad.clone() for x in self.params(action)]

    def getters(self, action):
        params = self.params(action._replace(side="param_groups"))
        return sum((x.grad.float().sum() for x in params if x.grad is not None), torch.zeros(()))

    # Parameters and their groups.

    def set_lr(self, action):
        self.optimizers[action.optimizer].param_groups[-1]["lr"] = 0.0625 * (1 + action.way % 4)

    def add_group(self, action):
        taken = {index for o in range(len(self.groups)) for index in self.rows(o)}
        for spare in sorted(set(range(COUNT)) - taken)[:1]:
            self.groups[action.optimizer].append([spare])
            self.optimizers[action.optimizer].add_param_group({"params": [self.weight(spare)]})
            self.checkpoint = None

    def freeze(self, action):
        self.weight(action.param).requires_grad_(not self.weight(action.param).requires_grad)

    def write_weight(self, action):
        """It writes what no weight rounds to already, since such a write would change nothing."""
        self.writes = getattr(self, "writes", 0) + 1
        weight = self.weight(action.param)
        (weight.data if action.way % 2 else weight.detach())[1] = 4 + self.writes / 2

    def write_master(self, action):
        if action.side == "model":
            entry = self.model.state_dict()[f"parts.{action.param}.weight"]
        else:
            entry = self.one(action).detach()
        (entry.data if action.way % 2 else entry)[2] += 0.3001

    def evaluate(self, action):
        with torch.no_grad():
            return Rounded(self.model())

    # Checkpoints and copies.

    def states(self):
        return [self.model.state_dict(), [x.state_dict() for x in self.optimizers], {}]

    def save(self, action):
        file = io.BytesIO()
        torch.save(self.states(), file)
        self.checkpoint = file.getvalue()

    def load(self, order):
        of_model, of_optimizers, of_amp = torch.load(io.BytesIO(self.checkpoint), weights_only=True)
        for part in order:
            if part == "m":
                self.model.load_state_dict(of_model)
            elif part == "o":
                for optimizer, state in zip(self.optimizers, of_optimizers):
                    optimizer.load_state_dict(state)
            elif part == "i":
                self.initialize()
            elif of_amp:
                amp.load_state_dict(of_amp)

    def roll_back(self, action):
        if self.checkpoint is not None:
            self.load(action.order.replace("i", ""))

    def resume(self, action):
        self.save(action)
        self.make()
        self.load(action.order)

    def deepcopy(self, action):
        if action.way % 2:  # A copy of the model works alone, and does not disturb the original.
            with torch.no_grad():
                return Rounded(copy.deepcopy(self.model)())
        self.model, self.optimizers = copy.deepcopy((self.model, self.optimizers))
        self.net = self.model
        self.initialize()
        return None

    def finish(self, action):
        moment = "momentum_buffer" if self.setup.rule == "sgd" else "exp_avg"
        states = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        moments = [
            state.get(key, {}).get(moment, torch.zeros(3))
            for o, state in enumerate(states)
            for key in range(len(self.rows(o)))
        ]
        return [*self.values(), *moments, *self.look(action)]


class Rounded(NamedTuple):
    """What a forward pass saw, which is only as precise as the weights."""

    values: torch.Tensor


class UnderAmp(Side):
    """The same script, with the few lines that amp changes."""

    def build(self, groups):
        if self.setup.kind == "stock":
            return super().build(groups)
        storage = optimizers.Storage(32, 32) if self.setup.kind == "narrow" else "fp32"
        return super().build(groups, optimizers.FusedSGD, optimizers.FusedAdam, storage=storage)

    def initialize(self, **options):
        setup = self.setup
        if setup.level in ("O1", "O2") and setup.scale == "dynamic":
            options.update(dynamic_init_scale=64, scale_window=3, max_loss_scale=256)
        elif setup.level in ("O1", "O2"):
            options.update(loss_scale=setup.scale)
        amp.initialize(
            self.model,
            self.optimizers,
            opt_level=setup.level,
            half_dtype=setup.half,
            num_losses=setup.losses,
            verbosity=0,
            combine_grad=setup.combine != "off" or options.get("combine_ddp"),
            defer_unscale=setup.defer,
            profile=self.profile,
            **options,
        )
        # A script that never opens a block is refused in fp16.
        with amp.scale_loss(torch.zeros(()), self.optimizers):
            pass

    def params(self, action):
        if action.side == "master_params":
            return list(amp.master_params(self.optimizers[action.optimizer]))
        return super().params(action)

    def scaled(self, loss, action):
        named = self.optimizers if action.names_all else self.optimizers[action.optimizer]
        delays = {action.delay: True} if action.delay else {}
        return amp.scale_loss(loss, named, action.loss_id, **delays)

    def values(self):
        if self.setup.kind != "narrow":
            return super().values()
        values = super().values()
        for o, optimizer in enumerate(self.optimizers):
            for index in self.rows(o):
                values[index] = optimizer.fp32_weight(self.weight(index))
        return values

    def overflow(self, action):
        trained = [i for i in self.rows(action.optimizer) if self.weight(i).requires_grad]
        if trained and self.setup.level in ("O1", "O2"):
            index = trained[action.param % len(trained)]
            bad = action._replace(slopes={**action.slopes, index: 1})
            with self.scaled(self.loss(bad, overflowing=index), bad) as loss:
                loss.backward()
            for more in [self.block, self.fused_clip, self.torch_clip, self.edit][action.way % 5 :]:
                more(action)
            self.optimizers[action.optimizer].step()
            assert amp.last_step_skipped(self.optimizers[action.optimizer])
        self.model.zero_grad()

    def fused_clip(self, action):
        return self.optimizers[action.optimizer].clip_optimizer_grad_norm_fused(1.0)

    def getters(self, action):
        optimizer = self.optimizers[action.optimizer]
        if self.setup.combine == "off" or self.setup.ranks == "bucket views":
            return super().getters(action)
        if action.way % 2:
            optimizer.get_optimizer_combined_params()
        flats = [flat for flat in optimizer.get_optimizer_combined_grads() if flat is not None]
        return sum((flat.float().sum() for flat in flats), torch.zeros(()))

    def states(self):
        return [*super().states()[:2], amp.state_dict()]

    def resume(self, action):
        self.save(action)
        amp.reset()
        self.make()
        self.load(action.order)


def tolerance_of(setup):
    """Where a gradient or a weight has only 16 bits, a clip or an update rounds it."""
    if setup.level == "O3":
        return 40 * torch.finfo(setup.half).eps
    is_narrow = setup.level == "O2" and setup.kind == "narrow"
    return 4 * torch.finfo(setup.half).eps if is_narrow or setup.ranks else 3e-5


def expect(actual, expected, tolerance):
    if isinstance(expected, Rounded):
        expect(actual.values, expected.values, max(tolerance, 1e-2))
    elif isinstance(expected, list):
        for pair in zip(actual, expected):
            expect(*pair, tolerance)
    elif actual is None or expected is None:
        assert actual is expected, f"expected {expected}, got {actual}"
    else:
        same = torch.allclose(actual.float(), expected, tolerance, tolerance)
        assert same, f"expected {expected}, got {actual}"


def profile_for(setup, folder):
    path = Path(folder) / f"{setup.backend}-{setup.combine}.yaml"
    combine = {"persistent": setup.combine == "persistent"}
    if not path.exists():
        path.write_text(json.dumps({"extends": setup.backend, "combine": combine}))
    return path


def disagreement(setup, actions, folder, sides=(UnderAmp, Side)):
    """None, or the error and the actions that ran up to it."""
    amp.reset()
    ran = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "gradients are still inf or NaN")
        warnings.filterwarnings("ignore", "`torch.cpu.amp.autocast")  # torch 2.4's own call
        try:
            ours, plain = (side(setup, profile_for(setup, folder)) for side in sides)
            for action in [*actions, actions[0]._replace(kind="finish", side="model")]:
                ran.append(action)
                actual = getattr(ours, action.kind)(action)
                with amp.disable_casts():
                    expect(actual, getattr(plain, action.kind)(action), tolerance_of(setup))
        except Exception as error:
            return error, ran[: len(actions)]
    return None


def check(seed, folder):
    """Returns None, or an account of the shortest failing part of this seed's sequence."""
    setup, actions = draw(seed)
    found = disagreement(setup, actions, folder)
    if found is None:
        return None
    for index in reversed(range(len(found[1]))):
        shorter = found[1][:index] + found[1][index + 1 :]
        found = (shorter and disagreement(setup, shorter, folder)) or found
    return "\n  ".join(map(str, [f"seed {seed}: {found[0]!r}", setup, *found[1]]))


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:3]))
    with tempfile.TemporaryDirectory() as scratch:
        failures = [failure for seed in seeds if (failure := check(seed, scratch))]
    print(*failures, f"{len(seeds) - len(failures)}/{len(seeds)} sequences agree", sep="\n")
    sys.exit(bool(failures))
