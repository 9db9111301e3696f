"""Random sequences of user actions, each done both under amp and by an oracle in plain fp32 torch.

The oracle does what docs/amp.md promises, and leaves out an action that the docs refuse or leave
open in the present state. The loss is linear and its gradients are multiples of 1/4, so both sides
see the same gradients exactly.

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
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Optional

import torch
from torch import nn

from apex_adapt import amp, optimizers

COUNT = 6  # of parameters
NORMS = 2  # This one is a batch norm's, which O2 keeps in fp32.
SHARED = 0  # With `shared`, both optimizers have this one.
SLOPE = torch.tensor([1.0, 2, 3]) / 4
FIRST_SCALE, WINDOW, TOP_SCALE = 64.0, 3, 256.0
EXPECTED_WARNINGS = ("gradients are still inf or NaN", "nothing is combined")


class Setup(NamedTuple):
    level: str
    half: torch.dtype
    combine: str
    backend: str
    rule: str
    fused: bool
    defer: bool
    optimizers: int
    shared: bool
    losses: int
    scale: object


class Action(NamedTuple):
    kind: str
    optimizer: int
    param: int
    flag: bool  # chooses between two ways of doing it
    slopes: dict  # a backward's gradient is SLOPE times this, by parameter
    both: bool
    loss_id: int
    overflows: bool
    delay_unscale: bool
    delay_check: bool
    raises: bool
    order: str  # of loading the model, optimizers and amp, and of `initialize`


ODDS = dict(
    **dict(block=30, step=22, zero_grad=9, model_zero_grad=7, plain_backward=5, drop_one=1.5),
    **dict(fused_clip=5, torch_clip=3, edit=3, look=3, getters=2, closure=2, update_scale=0.5),
    **dict(set_lr=1, add_group=2, freeze=3, write_weight=3, write_master=2, evaluate=2),
    **dict(save=2, roll_back=1.5, resume=1, deepcopy=1),
)


def draw(seed, length=30):
    rng = random.Random(seed)
    fused, count = rng.random() < 0.65, rng.choice([1, 1, 2])
    defer = fused and rng.random() < 0.5
    setup = Setup(
        level=rng.choice(["O0", "O1", "O1", "O2", "O2", "O2", "O3"]),
        half=rng.choice([torch.float16, torch.bfloat16]),
        combine=rng.choice(["off", "gathered", "persistent"]),
        backend=rng.choice(["cpu", "reference"]),
        rule=rng.choice(["sgd", "sgd", "adam"]),
        fused=fused,
        defer=defer,
        optimizers=count,
        shared=count == 2 and not defer and rng.random() < 0.5,
        losses=rng.choice([1, 1, 2]),
        scale=rng.choice(["dynamic", "dynamic", "dynamic", 128.0, 1.0]),
    )
    # Each sequence has odds of its own, so that rare actions also come in crowds.
    odds = [x if x >= 9 else x * rng.choice([0, 1, 1, 3]) for x in ODDS.values()]
    overflow, delay, idle = (rng.choice([0, x, 2 * x]) for x in (0.12, 0.2, 0.3))
    actions = [
        Action(
            kind,
            optimizer=rng.randrange(count),
            param=rng.randrange(COUNT),
            flag=rng.random() < 0.5,
            slopes={i: rng.randint(1, 2) for i in range(COUNT) if rng.random() >= idle},
            both=rng.random() < 0.6,
            loss_id=rng.randrange(setup.losses),
            overflows=rng.random() < overflow,
            delay_unscale=rng.random() < delay,
            delay_check=rng.random() < 0.06,
            raises=rng.random() < 0.04,
            order="".join(rng.sample("moai", 4)),
        )
        for kind in rng.choices(list(ODDS), odds, k=length)
    ]
    return setup, actions


def first_value(index):
    return torch.tensor([1.0001, -0.5003, 0.2507]) * (index + 1)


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
            part.weight = nn.Parameter(first_value(index))

    def forward(self, slopes=None, overflowing=None):
        """The loss with these slopes, or without them the weights that a forward pass sees."""
        weights = [part.weight.float() for part in self.parts]
        if slopes is None:
            return torch.stack(weights)
        if overflowing is not None:
            weights[overflowing] = Overflows.apply(weights[overflowing])
        return sum((weights[i] * (SLOPE.to(weights[i]) * c)).sum() for i, c in slopes.items())


@dataclass
class Status:
    """What the oracle knows of one optimizer's gradients."""

    skip: Optional[bool] = False  # None if the user has cleared gradients that overflowed
    clip: Optional[float] = None  # the factor that a fused clip left pending
    delayed: bool = False
    undefined: bool = False  # A skipped step has left gradients of no defined value.
    stepped: bool = False
    had_block: bool = False
    clipped: bool = False
    takes_plain: bool = True  # Nothing scaled is left on the model, so a plain backward may add.
    has_plain: bool = False
    deferred: bool = False  # The unscale is still to come, and will bring any clip with it.


class Run:
    """One method per action. It returns False, having done nothing, where nothing is promised."""

    def __init__(self, setup, folder):
        self.setup, self.checkpoint, self.frozen = setup, None, set()
        self.profile = Path(folder) / f"{setup.backend}-{setup.combine}.yaml"
        persistent = {"persistent": setup.combine == "persistent"}
        if not self.profile.exists():
            self.profile.write_text(json.dumps({"extends": setup.backend, "combine": persistent}))
        self.checks = setup.level in ("O1", "O2")
        self.dynamic = self.checks and setup.scale == "dynamic"
        first_scale = FIRST_SCALE if self.dynamic else setup.scale if self.checks else 1.0
        self.scales, self.clean_blocks = [first_scale] * setup.losses, [0] * setup.losses
        self.tolerance = 6 * torch.finfo(setup.half).eps if setup.level == "O3" else 2e-5

        second = [SHARED, 1, 3] if setup.shared else [1, 3]
        self.groups = [[[0, 1, 2, 3]]] if setup.optimizers == 1 else [[[0, 2]], [second]]
        self.weights = [first_value(index).requires_grad_() for index in range(COUNT)]
        self.oracles = self.build(self.weights.__getitem__, fused=False)
        self.model = Net()
        self.optimizers = self.build(self.weight, setup.fused)
        self.initialize()

    def build(self, weight, fused):
        options = {"lr": 0.125, "weight_decay": 0.0625}
        if self.setup.rule == "sgd":
            kind, options["momentum"] = optimizers.FusedSGD if fused else torch.optim.SGD, 0.5
        else:
            kind = optimizers.FusedAdam if fused else torch.optim.AdamW
            options.update(eps=1e-3, betas=(0.9, 0.9))
        return [
            kind([{"params": list(map(weight, group))} for group in groups], **options)
            for groups in self.groups
        ]

    def initialize(self):
        setup, scaling = self.setup, {}
        if self.dynamic:
            scaling = dict(dynamic_init_scale=FIRST_SCALE, scale_window=WINDOW)
            scaling.update(min_loss_scale=1, max_loss_scale=TOP_SCALE)
        elif self.checks:
            scaling = dict(loss_scale=setup.scale)
        amp.initialize(
            self.model,
            self.optimizers,
            opt_level=setup.level,
            half_dtype=setup.half,
            num_losses=setup.losses,
            verbosity=0,
            combine_grad=setup.combine != "off",
            defer_unscale=setup.defer,
            profile=self.profile,
            **scaling,
        )
        self.grads = [None] * COUNT  # the true gradients that a step would go by
        self.left = set()  # The step has dropped these masters' gradients, but the model has one.
        self.status = [Status() for _ in self.optimizers]
        self.found_inf = [False] * setup.losses
        self.waiting = [set() for _ in range(setup.losses)]  # for each scaler's next update
        self.written, self.unadopted = {}, set()  # since the last forward, and the last step
        self.may_warn = False

    # What the oracle knows.

    def weight(self, index):
        return self.model.parts[index].weight

    def rows(self, o):
        return [index for group in self.groups[o] for index in group]

    def owner(self, index):
        return next((o for o in range(len(self.groups)) if index in self.rows(o)), None)

    def everyone(self):
        return list(range(len(self.groups)))

    def master_params(self, o):
        self.status[o].deferred = False
        return amp.master_params(self.optimizers[o])

    def has_master(self, index):
        return self.setup.level == "O2" and index != NORMS

    def is_half(self, index):
        return self.has_master(index) or self.setup.level == "O3"

    def rounded(self, index):
        weight = self.weights[index].detach()
        return weight.to(self.setup.half).float() if self.is_half(index) else weight

    def present(self, o):
        return [self.grads[i] for i in self.rows(o) if self.grads[i] is not None]

    def has_inf(self, o):
        return not all(grad.isfinite().all() for grad in self.present(o))

    def norm(self, o):
        return torch.cat([torch.zeros(1), *self.present(o)]).norm()

    def is_awaited(self, o):
        return any(o in waiting for waiting in self.waiting)

    def is_readable(self, o):
        status = self.status[o]
        return status.skip is False and not (status.delayed or status.undefined or self.has_inf(o))

    def is_editable(self, o, despite_clip=False):
        status = self.status[o]
        if status.delayed or status.undefined or (status.skip is False and self.has_inf(o)):
            return False
        # What one optimizer's edit or pending clip means to another is left open.
        if self.setup.shared and (o or self.is_half_stepped() or self.status[1].undefined):
            return False
        return despite_clip or status.clip is None

    def is_half_stepped(self):
        """A shared gradient's fate is left open between the first step and the next clearing."""
        return self.setup.shared and any(status.stepped for status in self.status)

    def multiply(self, o, factor):
        for i in self.rows(o):
            self.grads[i] = None if self.grads[i] is None else self.grads[i] * factor

    def apply_clip(self, o):
        if self.status[o].clip is not None:
            self.multiply(o, self.status[o].clip)
            self.status[o].clip = None

    def move_scale(self, loss_id):
        found, self.found_inf[loss_id] = self.found_inf[loss_id], False
        for o in self.waiting[loss_id] if found else ():
            self.status[o].skip = True
        self.waiting[loss_id] = set()
        if self.dynamic and found:
            self.scales[loss_id], self.clean_blocks[loss_id] = max(self.scales[loss_id] / 2, 1), 0
        elif self.dynamic:
            self.clean_blocks[loss_id] = (self.clean_blocks[loss_id] + 1) % WINDOW
            if not self.clean_blocks[loss_id]:
                self.scales[loss_id] = min(self.scales[loss_id] * 2, TOP_SCALE)

    def clear(self, listed, to_none):
        had = {i for i in range(COUNT) if self.grads[i] is not None} | self.left
        for o in listed:
            for i in self.rows(o):
                self.grads[i] = torch.zeros(3) if i in had and not to_none else None
                self.left.discard(i)
            old = self.status[o]
            self.status[o] = Status(False if old.skip is False else None, had_block=old.had_block)

    def accumulate(self, action, listed):
        """Adds the action's gradients, and returns a function that computes its loss."""
        slopes = {i: c for i, c in action.slopes.items() if self.reaches(i, listed)}
        overflowing = None
        if action.overflows and self.checks:
            overflowing = list(slopes)[action.param % len(slopes)]
        for i, slope in slopes.items():
            new = SLOPE * slope * (math.inf if i == overflowing else 1)
            self.grads[i] = new if self.grads[i] is None else self.grads[i] + new
        self.written = {}
        return lambda: self.model(slopes, overflowing)

    def reaches(self, index, listed):
        return self.owner(index) in listed and index not in self.frozen

    def expect(self, what, actual, expected, tolerance=None):
        if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            tolerance = self.tolerance if tolerance is None else tolerance
            same = torch.allclose(actual.float(), expected.float(), tolerance, tolerance)
        else:
            same = (actual is None) == (expected is None) and actual == expected
        assert same, f"{what}: expected {expected}, got {actual}"

    def expect_scales(self):
        for loss_id, scale in enumerate(self.scales):
            self.expect("loss scale", amp.get_loss_scale(self.optimizers[0], loss_id), scale)

    # Backward passes and steps.

    def plan_block(self, action, listed):
        """Does the block in the oracle, and returns a function that does it under amp, or None."""
        statuses, loss_id = [self.status[o] for o in listed], action.loss_id
        if not any(self.reaches(i, listed) for i in action.slopes) or self.is_half_stepped():
            return None
        discards = self.setup.level == "O2"
        if any(x.undefined or (x.has_plain and discards) for x in statuses):
            return None
        for other, waiting in enumerate(self.waiting):
            if other != loss_id and self.found_inf[other] and waiting & set(listed):
                return None  # Whether this scaler answers for the other's inf is left open.
        for o, status in zip(listed, statuses):
            if status.clipped and discards and self.setup.defer:
                self.tolerance = 3e-2  # A clipped sum may pass through the 16-bit gradient.
            self.apply_clip(o)
            self.left -= set(self.rows(o))
            # An overflow lowers the scale once. One in a delayed block is yet to do so.
            for i in self.rows(o) if status.skip and not status.delayed else ():
                self.grads[i] = None if self.grads[i] is None else torch.zeros(3)
            status.delayed, status.had_block = action.delay_unscale and not action.raises, True
            status.stepped = status.has_plain = False
            status.deferred = self.setup.defer
            status.takes_plain = not (discards or self.setup.defer or status.delayed)
        loss = self.accumulate(action, listed)
        found = any(map(self.has_inf, listed))
        if action.raises:
            for status in statuses if found else ():
                status.skip = True
        elif self.checks and not action.delay_unscale:
            self.found_inf[loss_id] |= found
            self.waiting[loss_id] |= set(listed)
            if not action.delay_check:
                self.move_scale(loss_id)

        def block():
            given = [self.optimizers[o] for o in listed]
            delays = {"delay_unscale": action.delay_unscale and not action.raises}
            delays["delay_overflow_check"] = action.delay_check
            with suppress(KeyboardInterrupt), amp.scale_loss(loss(), given, loss_id, **delays) as x:
                x.backward()
                if action.raises:
                    raise KeyboardInterrupt

        return block

    def block(self, action, o):
        run = self.plan_block(action, self.everyone() if action.both or self.setup.shared else [o])
        if run is None:
            return False
        run()
        self.expect_scales()

    def plain_backward(self, action, o):
        listed = self.everyone() if self.setup.shared else [o]
        for each in listed:
            status = self.status[each]
            if not status.takes_plain or status.undefined or status.clip is not None:
                return False
            if status.skip or self.is_awaited(each) or self.is_half_stepped():
                return False
        if not any(self.reaches(i, listed) for i in action.slopes):
            return False
        self.accumulate(action, listed)().backward()
        self.may_warn = True
        for each in listed:
            self.status[each].has_plain = True

    def update_scale(self, action, o):
        if not self.waiting[action.loss_id]:
            return False
        self.move_scale(action.loss_id)
        amp._amp_state.loss_scalers[action.loss_id].update_scale()
        self.expect_scales()

    def step(self, action, o, closure=None):
        status, optimizer, rows = self.status[o], self.optimizers[o], self.rows(o)
        if status.delayed or (self.setup.shared and status.stepped):
            return False
        for loss_id, waiting in enumerate(self.waiting):
            if o in waiting:
                self.move_scale(loss_id)
        optimizer.step(closure)
        skips = bool(status.skip or self.has_inf(o) or (status.undefined and self.present(o)))
        if status.skip is None and not skips:
            skips = amp.last_step_skipped(optimizer)
        elif not status.undefined:
            self.expect("skipped", amp.last_step_skipped(optimizer), skips)
        moved = [] if skips else [i for i in rows if self.grads[i] is not None]
        for i in rows:
            self.weights[i].grad = self.grads[i] * (status.clip or 1) if i in moved else None
        self.oracles[o].step()

        for i in rows:
            is_shared = self.setup.shared and i == SHARED
            if self.has_master(i) and self.grads[i] is not None and not is_shared:
                self.grads[i] = None
                self.left.add(i)
        status.undefined |= skips and bool(self.present(o))
        status.skip, status.clip, status.stepped = False, None, True
        status.takes_plain &= self.setup.level != "O2"
        self.written = {i: side for i, side in self.written.items() if i not in moved}
        self.unadopted -= set(moved)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for i, param in zip(rows, params):
            if i not in self.unadopted:
                self.expect(f"parameter {i}", param.detach(), self.weights[i].detach())
            if i in moved and self.is_half(i):
                self.expect(f"weight {i}", self.weight(i), param.detach().to(self.setup.half), 0)
            if self.setup.level == "O3":  # Rounding errors must not add up.
                self.weights[i].data.copy_(param.detach())
        self.expect_scales()

    def closure(self, action, o):
        if self.setup.shared or self.is_awaited(o):
            return False
        if not any(self.reaches(i, [o]) for i in action.slopes):
            return False
        self.clear([o], to_none=True)
        self.status[o].skip = False
        plain = action._replace(delay_unscale=False, delay_check=False, raises=False)
        block = self.plan_block(plain, [o])
        self.step(action, o, lambda: (self.optimizers[o].zero_grad(), block())[1])

    # Clearing.

    def zero_grad(self, action, o):
        listed = self.everyone() if self.setup.shared else [o]
        if any(map(self.is_awaited, listed)):
            return False
        self.clear(listed, action.flag)
        for each in listed:
            self.status[each].skip = False
            self.optimizers[each].zero_grad(set_to_none=action.flag)

    def model_zero_grad(self, action, o):
        if any(self.waiting):
            return False
        took_plain = [status.takes_plain for status in self.status]
        self.clear(self.everyone(), action.flag)
        for status, took in zip(self.status, took_plain):
            status.takes_plain = action.flag or took
        self.model.zero_grad(set_to_none=action.flag)

    def drop_one(self, action, o):
        index, o = action.param, self.owner(action.param)
        owners = self.everyone() if self.setup.shared else [o]
        if o is None or any(self.status[x].skip is not False or self.has_inf(x) for x in owners):
            return False
        if any(self.status[x].undefined or self.is_awaited(x) for x in owners):
            return False
        self.grads[index] = self.weight(index).grad = None
        self.left.discard(index)

    # Reading and editing gradients.

    def clip(self, o, run):
        self.apply_clip(o)
        norm, actual = self.norm(o), run()
        if self.is_readable(o):
            self.expect("norm", actual, norm)
        status = self.status[o]
        status.clip, status.clipped = min(1, 1 / (norm.item() + 1e-6)), True
        status.takes_plain &= self.setup.level != "O2"

    def fused_clip(self, action, o):
        if not self.is_editable(o, despite_clip=True) or self.status[o].skip is None:
            return False
        self.clip(o, lambda: self.optimizers[o].clip_optimizer_grad_norm_fused(1.0))
        if not self.setup.fused:
            self.apply_clip(o)

    def torch_clip(self, action, o):
        if not self.is_editable(o):
            return False
        self.clip(o, lambda: nn.utils.clip_grad_norm_(self.master_params(o), 1.0))
        self.apply_clip(o)

    def edit(self, action, o):
        if not self.is_editable(o):
            return False
        for param in self.master_params(o):
            if param.grad is not None:
                param.grad = param.grad.mul_(0.5) if action.flag else param.grad * 0.5
        self.multiply(o, 0.5)
        self.status[o].clipped = True
        self.status[o].takes_plain &= self.setup.level != "O2"

    def look(self, action, o):
        if not self.is_readable(o) or self.status[0].clip or self.status[o].clip:
            return False
        for i, param in zip(self.rows(o), list(self.master_params(o))):
            expected = self.grads[i]
            if param.grad is not None or expected is None or expected.any():  # Zeros may not show.
                self.expect(f"gradient {i}", param.grad, expected)

    def getters(self, action, o):
        status, optimizer = self.status[o], self.optimizers[o]
        if self.setup.combine == "off" or not status.had_block or not self.is_editable(o):
            return False
        if not action.flag:
            optimizer.get_optimizer_combined_params()
            return None
        status.deferred = False
        flats = [flat for flat in optimizer.get_optimizer_combined_grads() if flat is not None]
        if flats and self.is_readable(o):
            total = sum(self.present(o), torch.zeros(3)).sum()
            self.expect("flat gradients", sum(flat.float().sum() for flat in flats), total)

    # Parameters and their groups.

    def set_lr(self, action, o):
        for optimizer in (self.oracles[o], self.optimizers[o]):
            optimizer.param_groups[-1]["lr"] = 0.0625 if action.flag else 0.25

    def add_group(self, action, o):
        spare = next((i for i in range(COUNT) if self.owner(i) is None), None)
        if spare is None:
            return False
        self.groups[o].append([spare])
        self.oracles[o].add_param_group({"params": [self.weights[spare]]})
        self.optimizers[o].add_param_group({"params": [self.weight(spare)]})
        self.checkpoint, self.status[o].had_block = None, False

    def freeze(self, action, o):
        self.frozen ^= {action.param}
        self.weight(action.param).requires_grad_(action.param not in self.frozen)

    def write_weight(self, action, o):
        i, value = action.param, 0.75 + len(action.slopes) / 4 + action.both
        if self.written.get(i) == "master" or i in self.unadopted or self.rounded(i)[0] == value:
            return False
        if self.tolerance > 1e-3 and self.has_master(i):
            return False
        self.weights[i].data[0], self.written[i] = value, "weight"
        self.unadopted.add(i)
        (self.weight(i).data if action.flag else self.weight(i).detach())[0] = value

    def write_master(self, action, o):
        i, o = action.param, self.owner(action.param)
        if o is None or self.written.get(i) == "weight" or self.setup.level == "O3":
            return False
        self.weights[i].data[1] += 0.3001
        self.written[i] = "master"
        if action.flag:
            if self.status[o].deferred and not self.status[o].stepped:
                self.apply_clip(o)
            list(self.master_params(o))[self.rows(o).index(i)].data[1] += 0.3001
        else:
            self.model.state_dict()[f"parts.{i}.weight"][1] += 0.3001

    def expect_forward(self, model):
        with torch.no_grad():
            for i, seen in enumerate(model()):
                tolerance = max(self.tolerance, 1e-2 * self.is_half(i))
                self.expect(f"weight {i} in forward", seen, self.rounded(i), tolerance)

    def evaluate(self, action, o):
        self.written = {}
        self.expect_forward(self.model)

    # Checkpoints and copies.

    def saved(self):
        file, states = io.BytesIO(), [optimizer.state_dict() for optimizer in self.optimizers]
        torch.save([self.model.state_dict(), states, amp.state_dict()], file)
        return file.getvalue()

    def load(self, data, order):
        of_model, of_optimizers, of_amp = torch.load(io.BytesIO(data), weights_only=True)
        for part in order:
            if part == "m":
                self.model.load_state_dict(of_model)
            elif part == "a":
                amp.load_state_dict(of_amp)
            elif part == "o":
                for optimizer, state in zip(self.optimizers, of_optimizers):
                    optimizer.load_state_dict(state)
            else:
                self.initialize()

    def save(self, action, o):
        if any(self.waiting):
            return False
        weights = [weight.detach() for weight in self.weights]
        states = [oracle.state_dict() for oracle in self.oracles]
        ours = copy.deepcopy((weights, states, self.scales, self.clean_blocks))
        self.checkpoint = self.saved(), ours

    def roll_back(self, action, o):
        if self.checkpoint is None or any(self.waiting):
            return False
        data, (weights, states, self.scales, self.clean_blocks) = copy.deepcopy(self.checkpoint)
        for weight, value in zip(self.weights, weights):
            weight.data.copy_(value)
        for oracle, state in zip(self.oracles, states):
            oracle.load_state_dict(state)
        self.written, self.unadopted = {}, set()
        self.load(data, action.order.replace("i", ""))

    def resume(self, action, o):
        if any(self.waiting):
            return False
        data = self.saved()
        amp.reset()
        self.model = Net()
        self.optimizers = self.build(self.weight, self.setup.fused)
        self.load(data, action.order)
        for index in self.frozen:
            self.weight(index).requires_grad_(False)

    def deepcopy(self, action, o):
        if any(self.waiting):
            return False
        if action.flag:  # A copy of the model works alone, and does not disturb the original.
            self.expect_forward(copy.deepcopy(self.model))
            return None
        state = amp.state_dict()
        self.model, self.optimizers = copy.deepcopy((self.model, self.optimizers))
        self.initialize()
        amp.load_state_dict(state)
        self.checkpoint = None
        for i in range(COUNT):
            if self.owner(i) is None:  # Only an optimizer's copy is sure to bring masters along.
                self.weights[i].data.copy_(self.model.state_dict()[f"parts.{i}.weight"])

    def finish(self):
        final = self.model.state_dict()
        for i, weight in enumerate(self.weights):
            self.expect(f"saved weight {i}", final[f"parts.{i}.weight"], weight.detach())
        for oracle, optimizer in zip(self.oracles, self.optimizers):
            state = optimizer.state_dict()["state"]
            for index, entry in oracle.state_dict()["state"].items():
                for key, value in entry.items():
                    self.expect(f"{key} {index}", state.get(index, {}).get(key), value)


def disagreement(setup, actions, folder):
    """None, or the error and the actions that ran up to it."""
    amp.reset()
    ran = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run = Run(setup, folder)
            for action in actions:
                ran.append(action)
                if getattr(run, action.kind)(action, action.optimizer) is False:
                    ran.pop()
                allowed = (*EXPECTED_WARNINGS, *["backward ran outside"] * run.may_warn)
                while caught:
                    message = str(caught.pop().message)
                    assert message.startswith(allowed), f"it warned: {message}"
            run.finish()
        except Exception as error:
            return error, ran
    return None


def check(seed, folder):
    """Returns None, or an account of the shortest failing part of this seed's sequence."""
    setup, actions = draw(seed)
    found = disagreement(setup, actions, folder)
    if found is None:
        return None
    for index in reversed(range(len(found[1]))):
        found = disagreement(setup, found[1][:index] + found[1][index + 1 :], folder) or found
    return "\n  ".join(map(str, [f"seed {seed}: {found[0]!r}", setup, *found[1]]))


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:3]))
    with tempfile.TemporaryDirectory() as scratch:
        failures = [failure for seed in seeds if (failure := check(seed, scratch))]
    print(*failures, f"{len(seeds) - len(failures)}/{len(seeds)} sequences agree", sep="\n")
    sys.exit(bool(failures))
