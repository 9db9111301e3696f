"""A model's head and its cross entropy in one, without ever holding all the logits.

The rows are taken a chunk at a time. The vendor's matmul makes a chunk's logits, one kernel turns
them into the losses and, in place, into their own gradient, and two more matmuls pass that on.

A summed loss gets a single number from backward, so its gradients can be made along with it and
multiplied later. Otherwise backward makes the logits again, which costs a third more. It does so
in fp16 too, where a gradient made before the loss scale is known would underflow.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..amp import _widen
from ._arguments import (
    autocast_dtype,
    check_device,
    check_probability,
    dtype_or_type,
    is_transformed,
    result_dtype,
)
from ._cross_entropy import cross_entropy
from ._dense import check_dense, fused_dense
from ._op import FLOATS, check, declare, empty_statistic, wide
from ._weight_grad import weight_grad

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
        chunk_size: The most rows whose logits are held at once. The default is at least 512, and
            at least the number of features, since the matmuls of a smaller chunk wait for memory.
        skip_ignored: Leaves ignored rows out of the matmuls. On an accelerator, finding them waits
            for the device, so turn it off in order to capture a CUDA graph.
    """
    check_dense(hidden, weight, bias, "hidden")
    _check_labels(labels, hidden, weight)
    _check_options(reduction, label_smoothing, softcap, z_loss, logit_scale, chunk_size)
    dtype = autocast_dtype(hidden) or result_dtype(hidden, weight)
    formula = (label_smoothing, ignore_index, softcap or 0.0, z_loss, logit_scale)
    summed = reduction != "none"
    is_early = summed and dtype is not torch.float16 and torch.is_grad_enabled()
    early = [is_early and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    rows, flat_labels = hidden.reshape(labels.numel(), weight.shape[1]), labels.reshape(-1)
    options = (dtype, chunk_size or 0, skip_ignored, *formula)
    loss = head_loss(rows, weight, bias, flat_labels, summed, early, *options)[0]
    if reduction != "mean":
        return loss if summed else loss.view(labels.shape)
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
        return _capped(fused_dense(input, self.weight, self.bias), softcap or 0.0, scale)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{k}={v!r}" for k, v in self.options.items())])


def _check_labels(labels: Tensor, hidden: Tensor, weight: Tensor) -> None:
    if dtype_or_type(labels) is not torch.int64:
        raise TypeError(f"labels must be int64 indices in a tensor, not {dtype_or_type(labels)}")
    check_device("labels", labels, hidden)
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"labels have shape {tuple(labels.shape)}; there must be one for each row of hidden, "
            f"which is {tuple(hidden.shape[:-1])}"
        )
    if weight.shape[0] == 0:
        raise ValueError("weight has no row, so there is no class")


def _check_options(
    reduction: str,
    smoothing: float,
    softcap: float | None,
    z_loss: float,
    scale: float,
    chunk_size: int | None,
) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; use 'mean', 'sum' or 'none'")
    check_probability("label_smoothing", smoothing)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number or None, not {softcap}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be 0 or a positive number, not {z_loss}")
    if isinstance(scale, Tensor) or not -math.inf < scale < math.inf:
        raise ValueError(f"logit_scale must be a finite number, and not a tensor; it is {scale}")
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive int or None, not {chunk_size!r}")


_FORMULA = "float smoothing, int padding_idx, float softcap, float z_loss, float scale"
_OPTIONS = f"ScalarType dtype, int chunk_size, bool skip_ignored, {_FORMULA}"


class _Formula(NamedTuple):
    smoothing: float
    padding_idx: int
    softcap: float  # 0 for none
    z_loss: float
    scale: float


def _capped(logits: Tensor, softcap: float, scale: float) -> Tensor:
    logits = logits if scale == 1 else logits * scale
    return softcap * (logits / softcap).tanh() if softcap else logits


def _losses(logits: Tensor, labels: Tensor, formula: _Formula) -> Tensor:
    logits = _capped(wide(logits), formula.softcap, formula.scale)
    loss, lse = cross_entropy.reference(logits, labels, formula.smoothing, formula.padding_idx)
    return loss + formula.z_loss * lse * lse if formula.z_loss else loss


def _logit_gradient(logits: Tensor, labels: Tensor, dloss: Tensor, formula: _Formula) -> Tensor:
    """In the logits' dtype, and exactly 0 in an ignored row."""
    capped, classes = _capped(wide(logits), formula.softcap, formula.scale), logits.shape[1]
    lse = capped.logsumexp(1, keepdim=True)
    is_label = labels[:, None] == torch.arange(classes, device=labels.device)
    slope = (1 + 2 * formula.z_loss * lse) * (capped - lse).exp() - formula.smoothing / classes
    slope = torch.where(is_label, slope - (1 - formula.smoothing), slope)
    if formula.softcap:
        slope = slope * (1 - (capped / formula.softcap) ** 2)
    gradient = slope * (dloss[:, None] * formula.scale)
    return gradient.masked_fill((labels == formula.padding_idx)[:, None], 0).to(logits.dtype)


@declare(
    f"logit_loss(Tensor(a!) logits, Tensor labels, Tensor? dloss, {_FORMULA}) -> Tensor loss",
    shapes=lambda logits, *_: empty_statistic(logits),
    flops=8,
)
def logit_loss(logits: Tensor, labels: Tensor, dloss: Tensor | None, *formula: Any) -> Tensor:
    """Returns each row's loss. Given `dloss`, it overwrites the logits with their gradient.

    A label out of range is an IndexError, or an assertion on the device.
    """
    loss = _losses(logits, labels, _Formula(*formula))
    if dloss is not None:
        logits.copy_(_logit_gradient(logits, labels, dloss, _Formula(*formula)))
    return loss


def _in_chunks(
    inputs: Sequence[Any],
    dloss: Tensor | None,
    wanted: Sequence[bool],
    dtype: torch.dtype,
    chunk_size: int,
    skip_ignored: bool,
    *formula: Any,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and the `wanted` gradients of hidden, weight and bias, all in fp32."""
    hidden, weight, bias, labels = inputs
    total = _sum_dtype(dtype)
    kept = _kept_rows(labels, _Formula(*formula).padding_idx) if skip_ignored else None
    x, labels, dloss = (_gathered(tensor, kept) for tensor in (hidden, labels, dloss))
    x, w, b = (_for_matmul(tensor, dtype) for tensor in (x, weight, bias))

    loss = x.new_empty(len(x), dtype=total)
    dx = torch.empty_like(x) if wanted[0] else None
    dweight = torch.zeros_like(w, dtype=total) if wanted[1] else None
    dbias = torch.zeros_like(b, dtype=total) if wanted[2] else None
    size = _rows_per_chunk(len(x), len(w), w.shape[1], chunk_size)
    buffer = x.new_empty(min(size, len(x)), len(w))
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            logits = buffer[: len(x) - start]
            if b is None:
                torch.mm(x[rows], w.T, out=logits)
            else:
                torch.addmm(b, x[rows], w.T, out=logits)
            of_rows = None if dloss is None else dloss[rows]
            loss[rows] = logit_loss(logits, labels[rows], of_rows, *formula)
            if dx is not None:
                torch.mm(logits, w, out=dx[rows])
            if dweight is not None:
                weight_grad(x[rows], logits, dweight, True)
            if dbias is not None:
                dbias += logits.sum(0, dtype=total)
    dhidden = None if dx is None else _scattered(dx.to(total), kept, len(hidden))
    return _scattered(loss, kept, len(hidden)), [dhidden, dweight, dbias]


def _sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _for_matmul(x: Tensor | None, dtype: torch.dtype) -> Any:
    """x rounded to `dtype`. It is widened again for a CPU that would emulate such a matmul."""
    if x is None:
        return None
    x = x.to(dtype)
    return x.float() if x.is_cpu and dtype.itemsize == 2 and _widen.is_slow(dtype) else x


def _kept_rows(labels: Tensor, ignore_index: int) -> Tensor | None:
    """The indices of the rows that count, or None if all do."""
    counts = (labels != ignore_index).cpu()
    return None if counts.all() else counts.nonzero()[:, 0].to(labels.device)


def _gathered(x: Tensor | None, kept: Tensor | None) -> Any:
    return x if x is None or kept is None else x.index_select(0, kept)


def _scattered(x: Tensor, kept: Tensor | None, rows: int) -> Tensor:
    return x if kept is None else x.new_zeros((rows, *x.shape[1:])).index_put_((kept,), x)


def _rows_per_chunk(rows: int, classes: int, features: int, limit: int) -> int:
    """Chunks of about one size, which is a multiple of the matmul's tiles where it can be."""
    limit = limit or max(512, features, 2**24 // classes)
    even = math.ceil(rows / math.ceil(rows / limit)) if rows else 1
    return min(math.ceil(even / 64) * 64, limit)


def _forward_in_chunks(*args: Any) -> Any:
    *inputs, summed, early = args[:6]
    ones = torch.ones_like(inputs[3], dtype=_sum_dtype(args[6])) if any(early) else None
    loss, gradients = _in_chunks(inputs, ones, early, *args[6:])
    return loss.sum() if summed else loss, *gradients


def _backward_in_chunks(dloss: Tensor, *args: Any) -> Any:
    _, gradients = _in_chunks(args[:4], dloss, *args[4:])
    return tuple(None if g is None else g.to(x.dtype) for g, x in zip(gradients, args))


def _shapes(*args: Any) -> Any:
    *inputs, labels, summed, early, dtype = args[:7]
    loss = labels.new_empty(() if summed else labels.shape, dtype=_sum_dtype(dtype))
    return loss, *(loss.new_empty(x.shape) if made else None for x, made in zip(inputs, early))


def _backward_shapes(dloss: Tensor, *args: Any) -> Any:
    return tuple(x.new_empty(x.shape) if wanted else None for x, wanted in zip(args, args[4]))


def _all_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return F.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


@declare(
    "head_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, bool summed, "
    f"bool[3] early, {_OPTIONS}) -> (Tensor loss, Tensor dhidden, Tensor dweight, Tensor dbias)",
    shapes=_shapes,
    composition=_forward_in_chunks,
)
def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    summed: bool,
    early: Sequence[bool],
    dtype: torch.dtype,
    chunk_size: int,
    skip_ignored: bool,
    *formula: Any,
) -> Any:
    """Each row's loss or, if `summed`, their sum, from matmuls in `dtype`.

    The other results are the fp32 gradients of that sum, for the inputs that `early` marks. This
    form holds all the logits and leaves the gradients to autograd, so it makes none.
    """
    loss = _losses(_all_logits(hidden, weight, bias, dtype), labels, _Formula(*formula))
    return loss.sum() if summed else loss, None, None, None


@declare(
    "head_loss_backward(Tensor dloss, Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, "
    f"bool[3] wanted, {_OPTIONS}) -> (Tensor dhidden, Tensor dweight, Tensor dbias)",
    shapes=_backward_shapes,
    composition=_backward_in_chunks,
)
def head_loss_backward(
    dloss: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    wanted: Sequence[bool],
    dtype: torch.dtype,
    chunk_size: int,
    skip_ignored: bool,
    *formula: Any,
) -> Any:
    """The `wanted` gradients, each in its input's dtype, given that of each row's loss."""
    logits = _all_logits(hidden, weight, bias, dtype)
    dlogits = _logit_gradient(logits, labels, dloss, _Formula(*formula))
    return (
        (dlogits @ weight.to(dtype)).to(hidden.dtype) if wanted[0] else None,
        (dlogits.T @ hidden.to(dtype)).to(weight.dtype) if wanted[1] else None,
        dlogits.sum(0).to(bias.dtype) if wanted[2] and bias is not None else None,
    )


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.mark_non_differentiable(*(gradient for gradient in output[1:] if gradient is not None))
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.options = inputs[6:]


def _backward(ctx: Any, dloss: Tensor, *_: Any) -> Any:
    *inputs, labels, dhidden, dweight, dbias = ctx.saved_tensors
    early, wanted = (dhidden, dweight, dbias), list(ctx.needs_input_grad[:3])
    missing = any(want and gradient is None for want, gradient in zip(wanted, early))
    if missing or torch.is_grad_enabled() or is_transformed(dloss):
        return head_loss_backward(dloss.expand(labels.shape), *inputs, labels, wanted, *ctx.options)
    # Not in place, since backward may run again. `out` spares a wide copy on an accelerator.
    return tuple(
        torch.mul(gradient, dloss, out=gradient.new_empty(x.shape, dtype=x.dtype)) if want else None
        for gradient, x, want in zip(early, inputs, wanted)
    )


head_loss.differentiate(_save, _backward)


_EVERY_OPTION = {"label_smoothing": 0.2, "softcap": 3.0, "z_loss": 0.05, "logit_scale": 0.7}


def _losses_by_formula(logits: Tensor, labels: Tensor, options: dict[str, float]) -> Tensor:
    """With 2 as the ignored label."""
    logits = logits * options.get("logit_scale", 1)
    if "softcap" in options:
        logits = options["softcap"] * (logits / options["softcap"]).tanh()
    smoothing = options.get("label_smoothing", 0.0)
    loss = F.cross_entropy(
        logits, labels, reduction="none", ignore_index=2, label_smoothing=smoothing
    )
    return loss + options.get("z_loss", 0) * logits.logsumexp(1).square() * (labels != 2)


@check(FLOATS, ["mean", "sum", "none"], ["plain", "every_option"])
def _check_head_loss(trial: Trial, dtype: torch.dtype, reduction: str, form: str) -> None:
    options = _EVERY_OPTION if form == "every_option" else {}

    def layer(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        *bias, labels, chunking = rest
        keywords = {"reduction": reduction, "ignore_index": 2, **chunking, **options}
        return linear_cross_entropy(hidden, weight, labels, *bias, **keywords)

    def oracle(hidden: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        *bias, labels, _ = rest
        loss = _losses_by_formula(F.linear(hidden, weight, *bias), labels, options)
        return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / (labels != 2).sum()}[
            reduction
        ]

    for rows, classes, chunking in [
        (37, 40, {"chunk_size": 8}),
        (7, 1031, {"chunk_size": 3, "skip_ignored": False}),
        (4, 8195, {}),
    ]:
        labels = (torch.arange(rows) * 7919 - 1) % classes  # the first is the last class
        labels[2::3] = 2
        inputs = [trial.random(dtype, rows, 16), trial.random(dtype, classes, 16, std=0.3)]
        inputs += [trial.random(dtype, classes)] if options else []
        slack = trial.rounding(dtype)
        loss = trial.compare(layer, oracle, inputs, [labels, chunking], slack, 2 * slack)
        trial.require(loss.dtype is torch.float32, f"the loss is {loss.dtype}")


@check(FLOATS, ["plain", "every_option"])
def _check_logit_loss(trial: Trial, dtype: torch.dtype, form: str) -> None:
    """The kernel alone, where no matmul's rounding can hide an error."""
    options = _EVERY_OPTION if form == "every_option" else {}
    formula = _Formula(0.2, 2, 3.0, 0.05, 0.7) if options else _Formula(0.0, 2, 0.0, 0.0, 1.0)
    for index, (rows, classes) in enumerate([(0, 8), (3, 1), (5, 7), *trial.FEW_SIZES, (3, 50257)]):
        trial.restart("offset" if index % 2 else "aligned")
        labels = (torch.arange(rows) * 7919 - 1) % classes
        labels[2::3] = 2
        values, dloss = trial.random(dtype, rows, classes, std=3), trial.random(torch.float32, rows)
        exact = values.double().requires_grad_()
        expected = _losses_by_formula(exact, labels, options)
        (gradient,) = torch.autograd.grad(expected, exact, dloss.double())
        logits, labels = trial.place(values), trial.place(labels)
        for given, left in ((None, exact), (trial.place(dloss), gradient)):
            trial.require_close("the loss", logit_loss(logits, labels, given, *formula), expected)
            trial.require_close("what is left of the logits", logits, left)


@check([math.inf, math.nan], needs_inf=True)
def _check_logit_loss_passes_an_overflow_on(trial: Trial, value: float) -> None:
    labels, dloss = trial.place(torch.tensor([0, 0])), trial.place(torch.ones(2))

    def gradient(logits: Tensor) -> Tensor:
        logit_loss(logits, labels, dloss, *_Formula(0.0, -100, 0.0, 0.0, 1.0))
        return logits

    trial.require_overflow_to_show(gradient, value)
