"""Random training scripts under every scheme, against fp32 torch in one process."""

import math
import random
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import apex_adapt
from apex_adapt import amp, optimizers, parallel
from tests.parallel.training import assert_same_everywhere, needs_peers
from tests.training import backward, initialize

SHAPES = ((40,), (3, 5), (), (33,))
ADAM = {"lr": 0.1, "eps": 4.0, "weight_decay": 0.1}  # This eps lets a gradient's size show.
WRAPPERS = {
    "torch": {},
    "bucket views": {"gradient_as_bucket_view": True},
    "unused": {"find_unused_parameters": True},
    "unused views": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    "static graph": {"static_graph": True},
    "static views": {"static_graph": True, "gradient_as_bucket_view": True},
    "apex": {"message_size": 20},
    "apex views": {"message_size": 20, "retain_allreduce_buffers": True},
}
SCHEMES = [*WRAPPERS, "combine_ddp", "sharded", "sharded without amp"]


class Slopes(nn.Module):
    """Its gradients are small multiples of 1/4, which bf16 adds up exactly."""

    def __init__(self, seed):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weights = nn.ParameterList(torch.randn(x, generator=generator) for x in SHAPES)

    def forward(self, seed, idle):
        generator = torch.Generator().manual_seed(seed)
        slopes = [torch.randint(1, 9, shape, generator=generator) / 4 for shape in SHAPES]
        pairs = [x for row, x in enumerate(zip(self.weights, slopes)) if row not in idle]
        return sum((weight.float() * slope.to(weight.device)).sum() for weight, slope in pairs)


def with_grads(model):
    return [weight for weight in model.parameters() if weight.grad is not None]


def halve(model, _):
    for weight in with_grads(model):
        weight.grad.mul_(0.5)


def shift_data(model, _):
    for weight in with_grads(model):
        weight.grad.data.add_(1)


def assign(model, _):
    for weight in with_grads(model):
        weight.grad = weight.grad * 2


def fill_with_zeros(model, _):
    for weight in with_grads(model):
        weight.grad.data.zero_()


def set_to_none(model, _):
    for weight in model.parameters():
        weight.grad = None


def drop_one(model, _):
    model.weights[1].grad = None


CLEARS = {
    "zero_grad": lambda _, optimizer: optimizer.zero_grad(set_to_none=True),
    "zero_grad, to zeros": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "model.zero_grad": lambda model, _: model.zero_grad(),
    "model.zero_grad, to zeros": lambda model, _: model.zero_grad(set_to_none=False),
    "set to None": set_to_none,
    "fill with zeros": fill_with_zeros,
}
EDITS = {
    "clip": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 4),
    "clip values": lambda model, _: (
        with_grads(model) and nn.utils.clip_grad_value_(model.parameters(), 1)
    ),
    "halve": halve,
    "shift": shift_data,
    "assign": assign,
    "drop one": drop_one,
}
ODDS = {"send": 8, "hold": 4, "step": 5, "clear": 5, "edit": 4, "read": 2, "fused clip": 2}
ODDS.update({"overflow": 1, "evaluate": 1})


class Script:
    """One rank's side, beside a plain fp32 replica for each rank."""

    def __init__(self, scheme, seed):
        self.scheme, self.random, self.rank = scheme, random.Random(seed), dist.get_rank()
        self.replicas = [Slopes(0) for _ in range(dist.get_world_size())]
        self.plain = [torch.optim.AdamW(x.parameters(), **ADAM) for x in self.replicas]
        self.is_sharded, self.is_held, self.done = "sharded" in scheme, False, []
        self.has_amp = scheme != "sharded without amp"
        self.prepare(self.random.choice)

    def prepare(self, choice):
        model = self.model = self.called = Slopes(self.rank).to(apex_adapt.device())
        kind = choice(["fp32", "fp32", "16bit", "fp32" if self.is_sharded else "stock"])
        if self.is_sharded:
            options = {**ADAM, "storage": kind, "bucket_cap_mb": choice([1, 1e-4])}
            self.optimizer = parallel.DistributedFusedAdam(model.parameters(), **options)
        elif kind == "stock":
            self.optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
        else:
            self.optimizer = optimizers.FusedAdamW(model.parameters(), **ADAM, storage=kind)
        options = {"opt_level": choice(["O1", "O2", "O2"]), "loss_scale": "dynamic"}
        options["half_dtype"] = choice([torch.float16, torch.bfloat16])
        options["combine_ddp"] = self.scheme == "combine_ddp"
        options["combine_grad"] = choice([False, True]) or options["combine_ddp"]
        wraps_first = choice([False, True])
        self.done.append((kind, options, wraps_first))
        if wraps_first:
            self.wrap()
        if self.has_amp:
            initialize(model, self.optimizer, **options)
        if not wraps_first:
            self.wrap()

    def wrap(self):
        if self.scheme in WRAPPERS:
            kind = parallel if "apex" in self.scheme else nn.parallel
            self.called = kind.DistributedDataParallel(self.model, **WRAPPERS[self.scheme])

    def run(self, count):
        for _ in range(2):  # torch's static graph needs these, and fp16 a block.
            self.backward(holds=False, in_block=self.has_amp)
        for name in self.random.choices(list(ODDS), list(ODDS.values()), k=count):
            self.done.append(name)
            try:
                getattr(self, name.replace(" ", "_"))()
            except RuntimeError as error:
                if not (self.is_sharded and "a sharded" in str(error)):
                    raise
                self.done.append("refused")
                self.everywhere(CLEARS["zero_grad"])
                self.is_held = False

    def everywhere(self, action):
        action(self.model, self.optimizer)
        for replica, optimizer in zip(self.replicas, self.plain):
            action(replica, optimizer)

    def idle(self, reaches_all=False):
        """For each rank, the rows that it leaves out."""
        if reaches_all or self.scheme in ("torch", "bucket views"):
            return [()] * len(self.replicas)
        if "static" in self.scheme:
            return [(2,)] * len(self.replicas)
        return [self.random.sample(range(1, 4), self.random.randrange(3)) for _ in self.replicas]

    def backward(self, holds, in_block, factor=1, reaches_all=False):
        seed, idle = self.random.randrange(1000), self.idle(reaches_all)
        self.done.append((in_block, idle))
        holder = self.optimizer if self.is_sharded else self.called
        with holder.no_sync() if holds and hasattr(holder, "no_sync") else nullcontext():
            loss = self.called(seed + self.rank, idle[self.rank]) * factor
            if in_block:
                backward(loss, self.optimizer, delay_unscale=holds and holder is self.model)
            else:
                loss.backward()
        for rank, replica in enumerate(self.replicas):
            replica(seed + rank, idle[rank]).backward()
        self.is_held = True
        if not holds:
            self.average()

    def average(self):
        for copies in zip(*(replica.parameters() for replica in self.replicas)):
            grads = [weight.grad for weight in copies if weight.grad is not None]
            for weight in copies if grads else ():
                weight.grad = sum(grads) / len(copies)
        self.is_held = False

    def send(self):
        self.backward(False, in_block=self.random.random() < 0.7 and self.has_amp)

    def hold(self):
        in_block = self.random.random() < 0.7 or self.scheme == "combine_ddp"
        self.backward(True, in_block and self.has_amp)

    def catch_up(self):
        """A wrapper sends only in backward, and the others also at a step or a fused clip."""
        if self.is_held:
            self.send() if self.scheme in WRAPPERS else self.average()

    def step(self):
        self.catch_up()
        self.everywhere(lambda _, optimizer: optimizer.step())
        ours = [self.master_of(weight) for weight in self.model.parameters()]
        assert_same_everywhere([ours, list(self.model.parameters())])
        for master, expected in zip(ours, self.replicas[0].parameters()):
            torch.testing.assert_close(master.cpu(), expected, rtol=0, atol=0.004)

    def master_of(self, weight):
        if hasattr(self.optimizer, "fp32_weight"):
            return self.optimizer.fp32_weight(weight)
        rows = [x is weight for x in self.model.parameters()]
        return list(amp.master_params(self.optimizer))[rows.index(True)]

    def overflow(self):
        if self.has_amp:
            self.backward(self.random.random() < 0.5, True, math.inf if self.rank else 1)
            self.backward(False, True)
            self.optimizer.step()
            assert amp.last_step_skipped(self.optimizer)
            assert_same_everywhere(amp.state_dict())
            self.clear()
            self.send()

    def clear(self):
        self.apply_one_of(CLEARS)
        if self.is_sharded and "to zeros" in self.done[-1]:
            self.backward(False, self.has_amp, reaches_all=self.is_held)

    def edit(self):
        self.apply_one_of(EDITS)

    def apply_one_of(self, actions):
        if self.is_held and "unused" in self.scheme:  # torch's wrapper remembers what was used.
            self.send()
        name = self.random.choice(list(actions))
        self.done.append(name)
        self.everywhere(actions[name])

    def fused_clip(self):
        self.catch_up()
        norm = self.optimizer.clip_optimizer_grad_norm_fused(4)
        expected = [nn.utils.clip_grad_norm_(x.parameters(), 4) for x in self.replicas]
        assert norm.item() == pytest.approx(expected[0].item(), rel=0.01)

    def read(self):
        for ours, plain in zip(self.model.parameters(), self.replicas[self.rank].parameters()):
            if ours.grad is None or plain.grad is None:
                assert ours.grad is plain.grad
            else:
                torch.testing.assert_close(ours.grad.cpu() + 0.0, plain.grad, **CLOSE)

    def evaluate(self):
        with torch.no_grad():
            self.called(0, self.idle()[0])


CLOSE = {"rtol": 0.02, "atol": 0.01, "check_dtype": False}


def check(scheme, seed):
    script = Script(scheme, seed)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(find_unused_parameters|gradients are still inf)")
            script.run(25)
    except Exception as error:
        raise AssertionError(f"seed {seed}, after {script.done}") from error
    finally:
        amp.reset()


@needs_peers
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_script_gets_fp32_torchs_result_or_a_sharded_optimizers_refusal(rank, scheme):
    for seed in range(12):
        check(scheme, seed)
