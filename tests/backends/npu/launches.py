"""Counts launches and host syncs in the simulated runtime's log. It prints docs/ascend.md's table:

.venv-npu/bin/python -m tests.backends.npu.simulator a2 -m tests.backends.npu.launches
"""

import random
from contextlib import ExitStack
from functools import partial

import torch
import torch_npu
from torch import nn

from apex_adapt import amp, optimizers
from apex_adapt_backends.npu import _chip
from tests.backends.npu import simulator
from tests.backends.npu.simulator.device import Log

_WARM_UP = 2


class _Loss(torch.autograd.Function):
    """Gives each weight a new gradient, with no launch."""

    @staticmethod
    def forward(ctx, *weights):
        ctx.grads = [torch.ones(x.shape, dtype=x.dtype).to(x.device) for x in weights]
        return weights[0].new_ones((), dtype=torch.float32)

    @staticmethod
    def backward(ctx, grad):
        return tuple(vars(ctx).pop("grads"))


def _model(tensors, batch_norm=False, shape=(2, 3)):
    second = partial(nn.BatchNorm1d, 3) if batch_norm else partial(nn.Linear, *shape)
    layers = (second() if index % 2 else nn.Linear(*shape[::-1]) for index in range(tensors // 2))
    return nn.Sequential(*layers).to("npu")


def _last_step(step):
    """`step` takes one log for unscale, clip, update and zero_grad, and one for backward."""
    for _ in range(_WARM_UP + 1):
        logs = Log(), Log()
        step(*(partial(simulator.device.recording, log) for log in logs))
    return logs


def ours(
    tensors,
    opt_level,
    batch_norm=False,
    set_to_none=True,
    idle=(),
    build=optimizers.FusedAdam,
    shape=(2, 3),
    **options,
):
    _chip.constant.cache_clear()  # or an earlier count's step numbers would be there for free
    model = _model(tensors, batch_norm, shape)
    optimizer = build(model.parameters(), weight_decay=0.01)
    amp.initialize(model, optimizer, opt_level=opt_level, verbosity=0, **options)
    used = [param for index, param in enumerate(model.parameters()) if index not in idle]

    def step(update, backward):
        loss = _Loss.apply(*used)
        optimizer.param_groups[0]["lr"] *= random.uniform(0.9, 1)  # as any schedule does
        with ExitStack() as block:
            with update() as log:
                optimizer.zero_grad(set_to_none)
                scaled = block.enter_context(amp.scale_loss(loss, optimizer))
            assert "Mul" in log.pop()  # loss * scale, which is left out for all
            with backward():
                scaled.backward()
            with update():
                block.close()
                optimizer.clip_optimizer_grad_norm_fused(1.0)
                optimizer.step()

    logs = _last_step(step)
    amp.reset()
    return logs


def stock(tensors, **options):
    params = list(_model(tensors).parameters())
    clip = partial(nn.utils.clip_grad_norm_, params)
    return _peer(params, torch.optim.AdamW(params, **options), torch.amp.GradScaler("npu"), clip)


def npu_fused(tensors):
    params = list(_model(tensors).parameters())
    optimizer = torch_npu.optim.NpuFusedAdamW(params)
    return _peer(params, optimizer, torch_npu.npu.amp.GradScaler(), optimizer.clip_grad_norm_fused_)


def _peer(params, optimizer, scaler, clip):
    def step(update, backward):
        scaled = scaler.scale(_Loss.apply(*params))
        with backward():
            scaled.backward()
        with update():
            scaler.unscale_(optimizer)
            clip(1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    return _last_step(step)


PEERS = {
    "`torch.optim.AdamW`": stock,
    "`torch.optim.AdamW(fused=True)`": partial(stock, fused=True),
    "`torch_npu.optim.NpuFusedAdamW`": npu_fused,
}

if __name__ == "__main__":
    OURS = {
        "apex-adapt, O1": partial(ours, opt_level="O1"),
        "apex-adapt, O2": partial(ours, opt_level="O2"),
        "apex-adapt, O2 with batch norms": partial(ours, opt_level="O2", batch_norm=True),
    }
    for name, count in {**OURS, **PEERS}.items():
        (few, _), (many, backward) = count(10), count(1000)
        cells = len(few.launches), len(many.launches), few.syncs, many.syncs, len(backward.launches)
        print("|", " | ".join(map(str, [name, *cells])), "|")
