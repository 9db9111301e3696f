"""Each layer op, forward and then backward, on inputs of any size and alignment."""

from types import SimpleNamespace

import torch

from apex_adapt.dispatch._layer_contract import layer_ops
from apex_adapt.dispatch._registry import load_backend


def run(backend, op, *args):
    return backend.layer_kernel(layer_ops()[op])(*args)


def norm(backend, t):
    options = t.weight, t.bias, 1e-3, True, t.x.dtype
    y, mean, rstd = run(backend, "norm", t.x, *options, False)
    return [y, *run(backend, "norm_backward", t.dy, t.x, mean, rstd, *options, False, False)]


def softmax(backend, t):
    y = run(backend, "softmax", t.x[None, None], t.mask[None, None], 0.5, False)
    return [y, run(backend, "softmax_backward", t.dy[None, None], y, 0.5, False)]


def rotary(backend, t):
    options = t.weight[None], t.bias[None], None, 1, False
    x, dy = t.x[None, None], t.dy[None, None]
    return [run(backend, "rotary", x, *options, False), run(backend, "rotary", dy, *options, True)]


def cross_entropy(backend, t):
    loss, lse = run(backend, "cross_entropy", t.x, t.labels, 0.1, 2)
    return [loss, run(backend, "cross_entropy_backward", loss, t.x, lse, t.labels, 0.1, 2)]


def bias_act(backend, t):
    return [
        run(backend, "bias_act", t.x, t.bias, "gelu"),
        *run(backend, "bias_act_backward", t.dy, t.x, t.bias, "exact_gelu"),
    ]


def add_norm(backend, t):
    y, *saved = run(backend, "add_norm", t.x, t.dy, t.weight, None, 1e-3, False, t.x.dtype)
    return [
        y,
        *run(backend, "add_norm_backward", t.dy, t.x, *saved, t.weight, None, False, False)[:2],
    ]


def frozen_norm(backend, t):
    options = t.weight, None, 1e-3, False, t.x.dtype, False
    y, mean, rstd = run(backend, "norm", t.x, *options)
    return [y, run(backend, "norm_backward", t.dy, t.x, mean, rstd, *options, True)[0]]


def rotary_qk(backend, t):
    inputs = t.x[None, :, None], t.dy[None, 1:, None], t.weight[None, None], t.bias[None, None]
    return [
        y for backward in (False, True) for y in run(backend, "rotary_qk", *inputs, True, backward)
    ]


def gated(backend, t):
    return [
        run(backend, "gated", t.x, None, "exact_gelu"),
        *run(backend, "gated_backward", t.dy, t.x, t.dy, "silu", True),
    ]


def logit_loss(backend, t):
    """Without a gradient, and then with one in place of the logits."""
    formula = 0.1, 2, 3.0, 0.01, 0.5
    loss = run(backend, "logit_loss", t.x, t.labels, None, *formula)
    return [run(backend, "logit_loss", t.x, t.labels, loss, *formula), t.x]


def log_probs(backend, t):
    results = run(backend, "log_probs", t.x, t.labels, 3.0, 0.5)
    run(backend, "log_probs_backward", t.x, t.labels, *results[:3], *results[:2], 3.0, 0.5)
    return [*results, t.x]


CALLS = {
    call.__name__: call
    for call in (
        *(norm, add_norm, frozen_norm, softmax, rotary, rotary_qk),
        *(cross_entropy, logit_loss, log_probs, bias_act, gated),
    )
}


def inputs(rows, width, dtype, device, offset=0):
    """Each tensor ends where its allocation does, so that a sanitizer sees a read past it."""
    torch.manual_seed(0)

    def placed(values, dtype=dtype):
        padded = torch.cat([values.new_zeros(offset), values.flatten()]).to(device, dtype)
        return padded[offset:].view(values.shape)

    return SimpleNamespace(
        x=placed(torch.randn(rows, width)),
        dy=placed(torch.randn(rows, width)),
        weight=placed(torch.randn(width)),
        bias=placed(torch.randn(width)),
        mask=placed(torch.rand(rows, width) < 0.3, torch.bool),
        labels=placed(torch.randint(width, (rows,)), torch.int64),
    )


def outputs(name, *layout, backend="cuda"):
    return CALLS[name](load_backend(backend), inputs(*layout))
