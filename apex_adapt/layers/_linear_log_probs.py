"""Each token's log-probability and entropy under a model's head, without holding the logits.

Forward takes the rows a chunk at a time, and keeps three numbers of each. With those, backward can
make the logits again a slice of the classes at a time, and write each row of the weight's gradient
once.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _head
from ._arguments import autocast_dtype, result_dtype
from ._log_probs import by_formula, log_probs, log_probs_backward, slopes
from ._matmul import multiply
from ._op import FLOATS, check, declare

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial


class LogProbs(NamedTuple):
    """What `linear_log_probs` returns. Each has the labels' shape, and is 0 at an ignored one."""

    log_probs: Tensor
    """Of the labels, in fp32."""

    entropy: Tensor | None
    """Of the whole distribution, in fp32, if it was asked for."""

    is_top1: Tensor
    """Whether the label is the `argmax` of the logits."""


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    ignore_index: int = -100,
    entropy: bool = False,
    fp32_logits: bool = False,
    chunk_size: int | None = None,
) -> LogProbs:
    """The log-softmax of `F.linear(hidden, weight, bias)` at the labels, which are not shifted.

    The log-probabilities and the entropy have gradients, so DPO, GRPO and their kin are a few lines
    of torch on them.

    Args:
        hidden: [..., features].
        weight: [classes, features].
        labels: int64, with the shape of `hidden` less its last dimension.
        bias: [classes], or None.
        temperature: Divides the logits last, after the cap, as a sampler does.
        softcap: Replaces each scaled logit z by softcap * tanh(z / softcap), as Gemma does.
        logit_scale: Multiplies the logits first.
        ignore_index: A row with this label gets zeros, and has no gradient.
        entropy: Whether to return the entropy too.
        fp32_logits: Keeps the product of 16-bit inputs from being rounded to 16 bits.
        chunk_size: The rows whose logits are held at once, as in `linear_cross_entropy`.
    """
    _head.check_head(hidden, weight, labels, bias)
    _head.check_head_options(softcap, logit_scale, chunk_size)
    if isinstance(temperature, Tensor) or not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a positive number, not {temperature!r}")
    dtype = autocast_dtype(hidden) or result_dtype(hidden, weight)
    rows, flat_labels = hidden.reshape(labels.numel(), weight.shape[1]), labels.reshape(-1)
    is_eager = _head.is_eager(hidden) and _head.is_eager(labels)
    kept = _head.kept_rows(flat_labels, ignore_index) if is_eager else None
    ignored = flat_labels == ignore_index
    targets = _head.gathered(flat_labels.masked_fill(ignored, 0), kept)

    dtypes = dtype, _head.sum_dtype(dtype) if fp32_logits else dtype
    formula = (softcap or 0.0) / temperature, logit_scale / temperature
    options = *dtypes, _head.most_rows(weight, chunk_size), *formula
    results = head_log_probs(_head.gathered(rows, kept), weight, bias, targets, *options)

    def by_label(x: Tensor) -> Tensor:
        return _head.scattered(x, kept, len(rows)).masked_fill(ignored, 0).view(labels.shape)

    entropies = by_label(results[1]) if entropy else None
    return LogProbs(by_label(results[0]), entropies, by_label(results[3]) > 0)


def _forward(hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, *options: Any) -> Any:
    dtype, logit_dtype, limit, *formula = options
    results = _shapes(hidden, weight, bias, labels, dtype)
    x, w, b = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(logit_dtype)
    chunks = _head.chunks(len(x), limit)
    room = _head.room_for_logits(x, chunks[0].stop if chunks else 0, len(w), logit_dtype)
    with torch.autocast(x.device.type, enabled=False):
        for rows in chunks:
            logits = multiply(x[rows], w.T, _head.logits_in(room, len(x[rows]), len(w)), b, False)
            for result, part in zip(results, log_probs(logits, labels[rows], *formula)):
                result[rows] = part
    return results


def _backward(hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, *rest: Any) -> Any:
    *statistics, wanted, dtype, logit_dtype, limit, softcap, scale = rest
    x, total = hidden.to(dtype), _head.sum_dtype(dtype)
    new = x.new_empty if len(x) else x.new_zeros
    dx = new(x.shape, dtype=total) if wanted[0] else None
    dweight = new(weight.shape, dtype=_head.product_dtype(weight, dtype)) if wanted[1] else None
    dbias = new(len(weight), dtype=total) if wanted[2] else None
    slices = _head.chunks(len(weight), max(limit * len(weight) // len(x), 1)) if len(x) else []
    room = _head.room_for_logits(x, len(x), slices[0].stop if slices else 0, logit_dtype)
    with torch.autocast(x.device.type, enabled=False):
        for classes in slices:
            w = weight[classes].to(dtype)
            b = None if bias is None else bias[classes].to(logit_dtype)
            logits = multiply(x, w.T, _head.logits_in(room, len(x), len(w)), b, False)
            log_probs_backward(logits, labels - classes.start, *statistics, softcap, scale)
            dlogits = logits.to(dtype)
            if dx is not None:
                multiply(dlogits, w, dx, dx if classes.start else None)
            if dweight is not None:
                multiply(dlogits.T, x, dweight[classes])
            if dbias is not None:
                _head.sum_rows(dlogits, dbias[classes])
    pairs = zip((dx, dweight, dbias), (hidden, weight, bias))
    return tuple(None if gradient is None else gradient.to(of.dtype) for gradient, of in pairs)


def _shapes(*args: Any) -> Any:
    labels, dtype = args[3:5]
    return tuple(labels.new_empty(labels.shape, dtype=_head.sum_dtype(dtype)) for _ in range(4))


def _all_logits(inputs: Sequence[Any], dtype: torch.dtype, logit_dtype: torch.dtype) -> Tensor:
    hidden, weight, bias = inputs
    with torch.autocast(hidden.device.type, enabled=False):
        return _head.all_logits(hidden.to(dtype), weight.to(dtype), bias, logit_dtype)


_INPUTS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels"
_OPTIONS = "ScalarType dtype, ScalarType logit_dtype, SymInt chunk_size, float softcap, float scale"


@declare(
    f"head_log_probs({_INPUTS}, {_OPTIONS}) "
    "-> (Tensor log_prob, Tensor entropy, Tensor lse, Tensor is_top1)",
    shapes=_shapes,
    composition=_forward,
)
def head_log_probs(*args: Any) -> Any:
    """`log_probs` of the logits, which are in `logit_dtype` and made of operands in `dtype`."""
    *inputs, labels, dtype, logit_dtype, _, softcap, scale = args
    return log_probs.reference(_all_logits(inputs, dtype, logit_dtype), labels, softcap, scale)


@declare(
    f"head_log_probs_backward({_INPUTS}, Tensor log_prob, Tensor entropy, Tensor lse, "
    f"Tensor dlog_prob, Tensor dentropy, bool[3] wanted, {_OPTIONS}) "
    "-> (Tensor dhidden, Tensor dweight, Tensor dbias)",
    shapes=lambda *args: _head.empty_gradients(args, args[9]),
    composition=_backward,
)
def head_log_probs_backward(*args: Any) -> Any:
    """The `wanted` gradients. This form makes the statistics again, so that they have theirs."""
    inputs, labels, upstream = args[:3], args[3], args[7:9]
    wanted, dtype, logit_dtype, _, softcap, scale = args[9:]
    logits = _all_logits(inputs, dtype, logit_dtype)
    statistics = log_probs.reference(logits, labels, softcap, scale)[:3]
    dlogits = slopes(labels, logits, *statistics, *upstream, softcap=softcap, scale=scale)
    return _head.all_gradients(dlogits.to(dtype), inputs, wanted)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*inputs[:4], *output[:3])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, *gradients: Tensor | None) -> Any:
    saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    upstream = (torch.zeros_like(saved[-1]) if g is None else g for g in gradients[:2])
    return head_log_probs_backward(*saved, *upstream, wanted, *ctx.options)


head_log_probs.differentiate(_save, _differentiate)


@check(FLOATS, ["plain", "every_option"])
def _check_head_log_probs(trial: Trial, dtype: torch.dtype, form: str) -> None:
    every_option = {"temperature": 0.6, "softcap": 3.0, "logit_scale": 0.7, "fp32_logits": True}
    options: dict[str, Any] = every_option if form == "every_option" else {}

    def layer(hidden: Tensor, weight: Tensor, *rest: Any) -> Any:
        *bias, labels, size = rest
        keywords = {"ignore_index": 2, "entropy": True, "chunk_size": size, **options}
        return linear_log_probs(hidden, weight, labels, *bias, **keywords)[:2]

    def oracle(hidden: Tensor, weight: Tensor, *rest: Any) -> Any:
        *bias, labels, _ = rest
        logits = F.linear(hidden, weight, *bias)
        logits = 3.0 * (0.7 * logits / 3.0).tanh() / 0.6 if options else logits
        return [result * (labels != 2) for result in by_formula(logits, labels)]

    for rows, classes, size in [(37, 40, 8), (7, 1031, 3), (4, 8195, None)]:
        labels = (torch.arange(rows) * 7919 - 1) % classes
        labels[2::3] = 2
        inputs = [trial.random(dtype, rows, 16), trial.random(dtype, classes, 16, std=0.3)]
        inputs += [trial.random(dtype, classes)] if options else []
        slack = trial.rounding(dtype)
        trial.compare(layer, oracle, inputs, [labels, size], 0 if options else slack, 2 * slack)
