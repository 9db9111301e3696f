"""What the tests of narrow state share, on any device."""

import io
import math

import torch
from torch import nn

from apex_adapt import amp, optimizers
from apex_adapt.optimizers import Storage
from tests.training import ADAM, Dot, backward, initialize

HALVES = [torch.bfloat16, torch.float16]
MIXES = [Storage(master, moment) for master in (32, 24, 16) for moment in (32, 16, 8)]

# Whole groups; rows that end within a group and a register; a vector with a tail, which runs over
# the edge of a chunk; short rows; a small tensor; a number; nothing.
SHAPES = [(16, 512), (15, 301), (16384 + 700,), (70, 4, 15), (600, 8), (37,), (), (0, 3)]

RULES = {
    "FusedAdam": dict(lr=1e-2, betas=(0.8, 0.9), weight_decay=0.1, adam_w_mode=False),
    "FusedAdamW": dict(lr=1e-2, betas=(0.8, 0.9), weight_decay=0.1, amsgrad=True),
    "FusedBertAdam": dict(lr=1e-2, max_grad_norm=5.0),
    "FusedSGD": dict(lr=1e-2, momentum=0.8, nesterov=True, weight_decay=0.1),
    "FusedAdagrad": dict(lr=1e-2, weight_decay=0.1),
    "FusedAdadelta": dict(lr=1.0, eps=1e-4),
    "FusedRMSprop": dict(lr=1e-3, momentum=0.5),
    "FusedLAMB": dict(lr=1e-2, weight_decay=0.1),
    "FusedLion": dict(lr=1e-2, weight_decay=0.1),
}


def name_of(value):
    return f"{value.master_bits}+{value.moment_bits}" if isinstance(value, Storage) else None


def random(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def weights(dtype, shapes=SHAPES, device="cpu"):
    """Their values are exact in both 16-bit dtypes."""
    values = ((random(shape, row) * 32).round() / 64 for row, shape in enumerate(shapes))
    return nn.ParameterList(nn.Parameter(x.to(dtype).to(device)) for x in values)


def take_steps(optimizer, steps, start=0):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(start, start + steps):
        for row, param in enumerate(params):
            grad = (random(param.shape, 100 * (step + 1) + row) * 32).round() / 128
            param.grad = torch.empty_like(param).copy_(grad)
        optimizer.step()
    return optimizer


def trained(name, storage, dtype, steps=3, shapes=SHAPES, device="cpu", **options):
    model = weights(dtype, shapes, device)
    build = getattr(optimizers, name)
    optimizer = build(model.parameters(), **{**RULES.get(name, {}), **options}, storage=storage)
    return model, take_steps(optimizer, steps)


def exact_run_with_spikes(storage, dtype, device="cpu"):
    """Every product of its maths is exact or stands alone, so all backends must round alike."""
    model = weights(dtype, device=device)
    rules = [
        optimizers.FusedSGD(model[:2], lr=2**-7, momentum=0.5, storage=storage),
        optimizers.FusedAdagrad(model[2:], lr=0, storage=storage),
    ]
    for step in range(3):
        for row, param in enumerate(model):
            grad = (random(param.shape, 10 * step + row) * 8).round() * 2**-16
            grad.view(-1)[step::401] *= 2**26
            param.grad = grad.to(dtype).to(device)
        for optimizer in rules:
            optimizer.step()
    return [(model, optimizer) for optimizer in rules]


def masters(model, optimizer):
    return torch.cat([optimizer.fp32_weight(x).cpu().flatten() for x in model.parameters()])


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same_run(first, second):
    """Each is a model and its optimizer."""
    for part in (lambda run: run[0].state_dict(), lambda run: run[1].state_dict()["state"]):
        torch.testing.assert_close(part(first), part(second), rtol=0, atol=0, check_device=False)


def assert_follows_fp32(name, storage, dtype, device="cpu"):
    """The oracle is the same class on fp32 parameters, which other tests compare with torch's."""
    start = masters(*trained(name, "fp32", torch.float32, steps=0))
    exact = masters(*trained(name, "fp32", torch.float32, device=device)) - start
    model, optimizer = trained(name, storage, dtype, device=device)
    error = masters(model, optimizer) - start - exact
    allowed = {32: 1e-4, 16: 0.03, 8: 0.15}[optimizer.storage.moment_bits]
    if name == "FusedLion":  # a rounded momentum flips a few signs
        allowed = allowed * 2 + 0.02
    if dtype is not torch.float32:
        allowed += {32: 0, 24: 0.01, 16: 0.8}[optimizer.storage.master_bits]
    assert error.norm() <= allowed * exact.norm()
    assert abs(error @ exact) <= (allowed / 10 + 1e-4) * (exact @ exact), "the steps are biased"


def assert_same_weights(first, second):
    torch.testing.assert_close(masters(*first), masters(*second), rtol=0, atol=0)


def check_under_amp(storage, dtype, device="cpu", opt_level="O2", **options):
    """Five steps of two blocks each, one of which overflows, beside torch's AdamW in fp32."""
    model, plain = (Dot([(40, 300), (70,), ()]) for _ in range(2))
    if opt_level == "O3":
        plain.to(dtype).float()
    before = nn.utils.parameters_to_vector(plain.parameters()).detach()
    optimizer = optimizers.FusedAdamW(model.to(device).parameters(), **ADAM, storage=storage)
    oracle = torch.optim.AdamW(plain.parameters(), **ADAM)
    initialize(model, optimizer, opt_level=opt_level, half_dtype=dtype, **options)
    for step in range(5):
        overflows = step == 2 and opt_level != "O3"
        optimizer.zero_grad()
        oracle.zero_grad()
        for block in (2 * step, 2 * step + 1):
            pairs = zip(model.parameters(), model.coefficients(block))
            loss = sum((weight.float() * grad.to(device)).sum() for weight, grad in pairs)
            backward(loss * (math.inf if overflows else 1), optimizer)
            plain(block).backward()
        norm = optimizer.clip_optimizer_grad_norm_fused(3.0)
        optimizer.step()
        assert amp.last_step_skipped(optimizer) == overflows
        if not overflows:
            torch.testing.assert_close(
                norm.cpu(), nn.utils.clip_grad_norm_(plain.parameters(), 3.0)
            )
            oracle.step()
    exact = nn.utils.parameters_to_vector(plain.parameters()).detach()
    allowed = {32: 1e-4, 16: 0.005, 8: 0.05}[optimizer.storage.moment_bits]
    assert (masters(model, optimizer) - exact).norm() <= allowed * (exact - before).norm()
