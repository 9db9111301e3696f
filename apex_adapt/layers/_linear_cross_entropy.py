"""A model's head and its cross entropy in one, which holds only a chunk of the logits.

The vendor's matmul makes a chunk's logits, one kernel turns them into the losses and, in place,
into their own gradient, and two more matmuls pass that on. Those two run at one of three times:

- Held: a short batch is one chunk, which waits for backward. Each gradient is then one matmul.
- Early: a summed loss gets a single number from backward, so its gradients can be summed over the
  chunks in forward, and multiplied later.
- Otherwise backward makes the logits again, which costs a third more.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import _head
from ._arguments import autocast_dtype, check_probability, is_transformed, result_dtype
from ._dense import fused_dense
from ._logit_loss import (
    EVERY_OPTION,
    FORMULA,
    Formula,
    capped,
    logit_gradient,
    logit_loss,
    losses,
    losses_by_formula,
)
from ._matmul import multiply, widens_quickly
from ._op import FLOATS, check, declare

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    chunk_size: int | None = None,
    skip_ignored: bool = True,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), labels)`, in a fraction of the memory.

    The loss is fp32 for 16-bit inputs too. The labels are not shifted.

    Args:
        hidden: [..., features].
        weight: [classes, features].
        labels: int64, with the shape of `hidden` less its last dimension.
        bias: [classes], or None.
        reduction: "mean" over the rows that are not ignored, "sum", or "none".
        ignore_index: A row with this label has no loss and no gradient.
        label_smoothing: The share of the target that is spread evenly over the classes.
        softcap: Replaces each scaled logit z by softcap * tanh(z / softcap), as Gemma does.
        z_loss: Adds z_loss * logsumexp(logits)^2 to each row's loss.
        logit_scale: Multiplies the logits first.
        chunk_size: The rows whose logits are held at once. The default is at least 512, and at
            least the number of features. A batch is held whole if that takes less memory than the
            fp32 sum of its chunks' gradients would.
        skip_ignored: Leaves ignored rows out of the matmuls. On an accelerator, finding them waits
            for the device, so it is not done while a graph is being captured.
    """
    _head.check_head(hidden, weight, labels, bias)
    _head.check_head_options(softcap, logit_scale, chunk_size)
    _check_options(reduction, label_smoothing, z_loss)
    dtype = autocast_dtype(hidden) or result_dtype(hidden, weight)
    formula = Formula(label_smoothing, ignore_index, softcap or 0.0, z_loss, logit_scale)
    rows, flat_labels = hidden.reshape(labels.numel(), weight.shape[1]), labels.reshape(-1)
    kept = None
    if skip_ignored and _head.is_eager(hidden) and _head.is_eager(labels):
        kept, skip_ignored = _head.kept_rows(flat_labels, ignore_index), False
    inputs = _head.gathered(rows, kept), weight, bias, _head.gathered(flat_labels, kept)

    summed, limit = reduction != "none", _head.most_rows(weight, chunk_size)
    early, holds = _plan(inputs, summed and _can_be_early(dtype, hidden.device, formula), limit)
    options = (dtype, limit, skip_ignored and not holds, *formula)
    loss = head_loss(*inputs, summed, early, holds, *options)[0]
    if reduction != "mean":
        return loss if summed else _head.scattered(loss, kept, len(rows)).view(labels.shape)
    # As in torch, the mean of no rows is NaN, and its gradients are zeros.
    count = (labels != ignore_index).sum()
    return (loss / count.clamp(min=1)).masked_fill(count == 0, math.nan)


class FusedLinearCrossEntropy(nn.Linear):
    """A model's head. Given labels it returns `linear_cross_entropy`, and without them the logits.

    It is an `nn.Linear` with no bias by default. `options` are the keywords of that function.
    The logits that it returns have the scale and the soft cap applied.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.options = options
        nothing = torch.empty(0, 1, device="meta")  # a wrong option is refused now, not later
        linear_cross_entropy(nothing, nothing.new_empty(1, 1), nothing[:, 0].long(), **options)

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        if labels is not None:
            return linear_cross_entropy(input, self.weight, labels, self.bias, **self.options)
        softcap, scale = self.options.get("softcap"), self.options.get("logit_scale", 1.0)
        return capped(fused_dense(input, self.weight, self.bias), softcap or 0.0, scale)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{k}={v!r}" for k, v in self.options.items())])


def _check_options(reduction: str, smoothing: float, z_loss: float) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; use 'mean', 'sum' or 'none'")
    check_probability("label_smoothing", smoothing)
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be 0 or a positive number, not {z_loss}")


def _plan(inputs: Sequence[Any], can_be_early: bool, limit: int) -> tuple[list[bool], bool]:
    """Which gradients are made early, and whether the logits are held instead."""
    hidden, weight = inputs[:2]
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs[:3]]
    if wanted[1] and weight.itemsize == 2:
        limit += 2 * weight.shape[1]  # So many rows of logits are as large as the fp32 sum.
    if any(wanted) and (wanted[1] or not can_be_early) and hidden.shape[0] <= limit:
        return [False] * 3, True
    return [want and can_be_early for want in wanted], False


def _can_be_early(dtype: torch.dtype, device: torch.device, formula: Formula) -> bool:
    """In fp16 that takes a `_boost`, whose products need fp32, and which a z-loss may overflow."""
    return dtype is not torch.float16 or (not formula.z_loss and widens_quickly(dtype, device))


def _boost(dtype: torch.dtype, formula: Formula) -> float:
    """Stands in for the loss scale in an early gradient. A logit's own is at most `scale`."""
    if dtype is not torch.float16:
        return 1.0
    return 2.0**15 / abs(formula.scale or 1.0)


def _in_chunks(
    inputs: Sequence[Any],
    dloss: Tensor | None,
    wanted: Sequence[bool],
    may_round: bool,
    dtype: torch.dtype,
    limit: int,
    skip_ignored: bool,
    *formula: Any,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and the `wanted` gradients of hidden, weight and bias, all in fp32."""
    hidden, weight, bias, labels = inputs
    total = _head.sum_dtype(dtype)
    kept = _head.kept_rows(labels, Formula(*formula).padding_idx) if skip_ignored else None
    x, labels, dloss = (_head.gathered(tensor, kept) for tensor in (hidden, labels, dloss))
    x, w, b = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)

    new = x.new_empty if len(x) else x.new_zeros
    loss = new(len(x), dtype=total)
    dx = new(x.shape, dtype=dtype if may_round else total) if wanted[0] else None
    dweight = new(w.shape, dtype=total) if wanted[1] else None
    dbias = new(len(w), dtype=total) if wanted[2] else None
    chunks = _head.chunks(len(x), limit)
    room = _head.room_for_logits(x, chunks[0].stop if chunks else 0, len(w), dtype)
    for rows in chunks:
        logits = multiply(x[rows], w.T, _head.logits_in(room, len(x[rows]), len(w)), b)
        of_rows = None if dloss is None else dloss[rows]
        loss[rows] = logit_loss(logits, labels[rows], of_rows, *formula)
        if dx is not None:
            multiply(logits, w, dx[rows], None, may_round)
        if dweight is not None:
            multiply(logits.T, x[rows], dweight, dweight if rows.start else None, may_round)
        if dbias is not None:
            _head.sum_rows(logits, dbias, bool(rows.start), may_round)
    dhidden = None if dx is None else _head.scattered(dx.to(total), kept, len(hidden))
    return _head.scattered(loss, kept, len(hidden)), [dhidden, dweight, dbias]


def _forward(*args: Any) -> Any:
    hidden, weight, bias, labels, summed, early, holds, dtype, limit, _, *formula = args
    room = _head.room_for_logits(hidden, len(hidden), len(weight), dtype) if holds else None
    gradients: Sequence[Tensor | None] = [None] * 3
    with torch.autocast(hidden.device.type, enabled=False):
        if room is not None and len(hidden):
            logits = _head.logits_in(room, len(hidden), len(weight))
            bias = None if bias is None else bias.to(dtype)
            multiply(hidden.to(dtype), weight.to(dtype).T, logits, bias)
            loss = _held_losses(logits, labels, None, limit, formula)
        else:
            boost, dloss = _boost(dtype, Formula(*formula)), None
            if any(early):
                dloss = torch.full_like(labels, boost, dtype=_head.sum_dtype(dtype))
            may_round = dtype is not torch.float16
            loss, gradients = _in_chunks(args[:4], dloss, early, may_round, *args[7:])
    return loss.sum() if summed else loss, *gradients, room


def _backward(dloss: Tensor, *args: Any) -> Any:
    *inputs, room, may_overwrite, wanted = args[:7]
    with torch.autocast(dloss.device.type, enabled=False):
        if room is None or not len(dloss):
            _, gradients = _in_chunks(inputs, dloss, wanted, True, *args[7:])
        else:
            room = room if may_overwrite else room.clone()
            logits = _head.logits_in(room, len(dloss), len(inputs[1]))
            _held_losses(logits, inputs[3], dloss, args[8], args[10:])
            gradients = _gradients_at_once(logits, inputs[0], inputs[1], wanted)
    return tuple(None if g is None else g.to(x.dtype) for g, x in zip(gradients, inputs))


def _held_losses(logits: Tensor, labels: Tensor, dloss: Any, limit: int, formula: Any) -> Tensor:
    """Still a chunk at a time, since a backend without a kernel makes fp32 copies of its logits."""
    parts = [
        logit_loss(logits[rows], labels[rows], None if dloss is None else dloss[rows], *formula)
        for rows in _head.chunks(len(logits), limit)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _gradients_at_once(
    dlogits: Tensor, hidden: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    dtype, total, new = dlogits.dtype, _head.sum_dtype(dlogits.dtype), dlogits.new_empty
    dhidden = dweight = dbias = None
    if wanted[0]:
        dhidden = multiply(dlogits, weight.to(dtype), new(hidden.shape))
    if wanted[1]:
        dweight = new(weight.shape, dtype=_head.product_dtype(weight, dtype))
        multiply(dlogits.T, hidden.to(dtype), dweight)
    if wanted[2]:
        dbias = _head.sum_rows(dlogits, new(len(weight), dtype=total))
    return [dhidden, dweight, dbias]


def _shapes(*args: Any) -> Any:
    *inputs, labels, summed, early, holds, dtype = args[:8]
    loss = labels.new_empty(() if summed else labels.shape, dtype=_head.sum_dtype(dtype))
    gradients = (loss.new_empty(x.shape) if made else None for x, made in zip(inputs, early))
    rows, classes = labels.shape[0], inputs[1].shape[0]
    return loss, *gradients, _head.room_for_logits(loss, rows, classes, dtype) if holds else None


_OPTIONS = f"ScalarType dtype, SymInt chunk_size, bool skip_ignored, {FORMULA}"


@declare(
    "head_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, bool summed, "
    f"bool[3] early, bool holds, {_OPTIONS}) "
    "-> (Tensor loss, Tensor dhidden, Tensor dweight, Tensor dbias, Tensor held)",
    shapes=_shapes,
    composition=_forward,
)
def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    summed: bool,
    early: Sequence[bool],
    holds: bool,
    dtype: torch.dtype,
    chunk_size: int,
    skip_ignored: bool,
    *formula: Any,
) -> Any:
    """Each row's loss or, if `summed`, their sum, from matmuls in `dtype`.

    The other results are for backward: the fp32 gradients of `_boost` times that sum, for the
    inputs that `early` marks, and the memory of the logits if it `holds` them. This form leaves the
    gradients to autograd, so it makes none of those.
    """
    loss = losses(_head.all_logits(hidden, weight, bias, dtype), labels, Formula(*formula))
    return loss.sum() if summed else loss, None, None, None, None


@declare(
    "head_loss_backward(Tensor dloss, Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, "
    f"Tensor? held, bool may_overwrite, bool[3] wanted, {_OPTIONS}) "
    "-> (Tensor dhidden, Tensor dweight, Tensor dbias)",
    shapes=lambda dloss, *args: _head.empty_gradients(args, args[6]),
    composition=_backward,
)
def head_loss_backward(
    dloss: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    held: Tensor | None,
    may_overwrite: bool,
    wanted: Sequence[bool],
    dtype: torch.dtype,
    chunk_size: int,
    skip_ignored: bool,
    *formula: Any,
) -> Any:
    """The `wanted` gradients, each in its input's dtype, given that of each row's loss.

    Only a caller that no tracer is watching lets it overwrite the `held` logits.
    """
    logits = _head.all_logits(hidden, weight, bias, dtype)
    dlogits = logit_gradient(logits, labels, dloss, Formula(*formula))
    return _head.all_gradients(dlogits, (hidden, weight, bias), wanted)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.mark_non_differentiable(*(extra for extra in output[1:] if extra is not None))
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options, ctx.is_spent = inputs[7:], False


def _differentiate(ctx: Any, dloss: Tensor, *_: Any) -> Any:
    """It works in the memory of what forward left, so a second backward starts from the inputs."""
    *inputs, labels, dhidden, dweight, dbias, held = ctx.saved_tensors
    early, wanted = [dhidden, dweight, dbias], list(ctx.needs_input_grad[:3])
    if ctx.is_spent or torch.is_grad_enabled() or is_transformed(dloss):
        early, held = [None] * 3, None
    spends = _head.is_eager(dloss)
    ctx.is_spent = ctx.is_spent or spends
    if any(want and gradient is None for want, gradient in zip(wanted, early)):
        held = held.data if spends and held is not None else held  # which keeps its version
        dloss = dloss.expand(labels.shape)
        return head_loss_backward(dloss, *inputs, labels, held, spends, wanted, *ctx.options)

    def scaled(gradient: Any, dtype: torch.dtype) -> Tensor:
        if spends and gradient.dtype is dtype:
            return gradient.data.mul_(factor)
        # `out` spares a wide copy on an accelerator.
        return torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))

    factor = dloss / _boost(ctx.options[0], Formula(*ctx.options[3:]))
    return tuple(scaled(g, x.dtype) if want else None for g, x, want in zip(early, inputs, wanted))


head_loss.differentiate(_save, _differentiate)


@check(FLOATS, ["mean", "sum", "none"], ["plain", "every_option"])
def _check_head_loss(trial: Trial, dtype: torch.dtype, reduction: str, form: str) -> None:
    options = EVERY_OPTION if form == "every_option" else {}

    def layer(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        *bias, labels, chunking = rest
        keywords = {"reduction": reduction, "ignore_index": 2, **chunking, **options}
        return linear_cross_entropy(hidden, weight, labels, *bias, **keywords)

    def oracle(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        *bias, labels, _ = rest
        loss = losses_by_formula(F.linear(hidden, weight, *bias), labels, options)
        return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / (labels != 2).sum()}[
            reduction
        ]

    for rows, classes, chunking in [
        (67, 40, {"chunk_size": 8}),
        (37, 1031, {"chunk_size": 3, "skip_ignored": False}),
        (4, 8195, {}),
    ]:
        labels = (torch.arange(rows) * 7919 - 1) % classes  # the first is the last class
        labels[2::3] = 2
        inputs = [trial.random(dtype, rows, 16), trial.random(dtype, classes, 16, std=0.3)]
        inputs += [trial.random(dtype, classes)] if options else []
        slack = trial.rounding(dtype)
        loss = trial.compare(layer, oracle, inputs, [labels, chunking], slack, 2 * slack)
        trial.require(loss.dtype is torch.float32, f"the loss is {loss.dtype}")
