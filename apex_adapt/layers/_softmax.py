"""Attention's softmax, with its scale and its mask in the same kernel."""

from __future__ import annotations

import enum
import math
from typing import TYPE_CHECKING, Any, Callable, Sequence

import torch
from torch import Tensor, nn

from ._arguments import check_device, check_floats, check_rank, dtype_or_type, narrowed_dtype
from ._op import FLOATS, check, contiguous, contiguous_rows, declare, empty_like, wide

if TYPE_CHECKING:
    from ..conformance._layer_ops import Trial

_MASK_DTYPES = (torch.bool, torch.uint8)


class AttnMaskType(enum.Enum):
    """`padding` hides only what the mask says. `causal` also hides each query's future."""

    padding = 1
    causal = 2


def scaled_softmax(inputs: Tensor, scale: float | Tensor) -> Tensor:
    """softmax(scale * inputs) over the keys of [batch, heads, queries, keys]."""
    return _scaled_softmax(inputs, None, scale, causal=False)


def scaled_masked_softmax(inputs: Tensor, mask: Tensor | None, scale: float | Tensor) -> Tensor:
    """`scaled_softmax` without the keys that are True, or non-zero, in `mask`.

    The mask is bool or uint8, and broadcasts to `inputs`. A fully hidden row gives zeros.
    """
    return _scaled_softmax(inputs, mask, scale, causal=False)


def scaled_upper_triang_masked_softmax(
    inputs: Tensor, mask: Tensor | None, scale: float | Tensor
) -> Tensor:
    """`scaled_masked_softmax` that also hides the keys after each query.

    With fewer queries than keys, as when decoding from a cache, the queries are the last ones.
    """
    return _scaled_softmax(inputs, mask, scale, causal=True)


class FusedScaleMaskSoftmax(nn.Module):
    """Attention's scale, mask and softmax, at any size and in any dtype.

    A bool or uint8 mask goes to the kernel. `mask_func(scores, mask)` is called for any other mask,
    and for all of them if `scaled_masked_softmax_fusion` is off. `attn_mask_type` is
    `AttnMaskType.padding` or `.causal`, and `scale` multiplies the scores. `input_in_fp16`,
    `input_in_bf16` and `softmax_in_fp32` say whether that unfused path widens the scores.
    """

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: enum.Enum,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[[Tensor, Tensor], Tensor] | None,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        if input_in_fp16 and input_in_bf16:
            raise RuntimeError("input_in_fp16 and input_in_bf16 are both set; keep one")
        if scale is not None and not softmax_in_fp32:
            raise RuntimeError("a scale needs softmax_in_fp32=True")
        # By name, since Megatron and its forks each have an enum of their own.
        if getattr(attn_mask_type, "name", None) not in AttnMaskType.__members__:
            raise ValueError(
                f"attn_mask_type is {attn_mask_type!r}; use AttnMaskType.padding or .causal"
            )
        self.input_in_fp16, self.input_in_bf16 = input_in_fp16, input_in_bf16
        self.input_in_float16 = input_in_fp16 or input_in_bf16
        self.attn_mask_type = attn_mask_type
        self.scaled_masked_softmax_fusion = scaled_masked_softmax_fusion
        self.mask_func = mask_func
        self.softmax_in_fp32 = softmax_in_fp32
        self.scale = scale

    def forward(self, input: Tensor, mask: Tensor | None) -> Tensor:
        check_rank("input", input, "batch", "heads", "queries", "keys")
        if self.is_kernel_available(mask, *input.shape):
            return self.forward_fused_softmax(input, mask)
        return self.forward_torch_softmax(input, mask)

    def is_kernel_available(self, mask: Tensor | None, b: int, np: int, sq: int, sk: int) -> bool:
        """The sizes never rule it out."""
        return self.scaled_masked_softmax_fusion and (mask is None or mask.dtype in _MASK_DTYPES)

    def forward_fused_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        scale = 1.0 if self.scale is None else self.scale
        return _scaled_softmax(input, mask, scale, self.attn_mask_type.name == "causal")

    def forward_torch_softmax(self, input: Tensor, mask: Tensor | None) -> Tensor:
        widened = self.input_in_float16 and self.softmax_in_fp32
        scores = input.float() if widened else input
        scores = scores if self.scale is None else scores * self.scale
        hidden = mask.bool() if mask is not None and mask.dtype in _MASK_DTYPES else None
        if mask is not None:
            if self.mask_func is None:
                raise ValueError(f"this {mask.dtype} mask is not fused, so it needs a mask_func")
            scores = self.mask_func(scores, mask)
        if self.attn_mask_type.name == "causal":
            scores = scores.masked_fill(_future(input), torch.finfo(scores.dtype).min)
            hidden = _future(input, hidden)
        if hidden is None:
            result = scores.softmax(-1)
        else:  # a fully hidden row gives zeros, as in the kernel
            blind = hidden.all(-1, keepdim=True)
            result = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        flagged = torch.float16 if self.input_in_fp16 else torch.bfloat16
        return result.to(flagged) if widened else result


class GenericFusedScaleMaskSoftmax(FusedScaleMaskSoftmax):
    """`FusedScaleMaskSoftmax` of the padding type."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        scaled_masked_softmax_fusion: bool,
        mask_func: Callable[[Tensor, Tensor], Tensor] | None,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        rest = (scaled_masked_softmax_fusion, mask_func, softmax_in_fp32, scale)
        super().__init__(input_in_fp16, input_in_bf16, AttnMaskType.padding, *rest)


def _scaled_softmax(x: Tensor, mask: Tensor | None, scale: float | Tensor, causal: bool) -> Tensor:
    check_floats("inputs", x)
    check_rank("inputs", x, "batch", "heads", "queries", "keys")
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale gets no gradient; to learn it, multiply the inputs by it instead")
    if mask is not None:
        mask = _checked_mask(mask, x)
    if causal and x.shape[2] != x.shape[3]:
        mask, causal = _future(x, mask), False
    narrow = narrowed_dtype(x)
    x = x if narrow is None else x.to(narrow)
    mask = None if mask is None else mask.expand(x.shape)
    if isinstance(scale, Tensor) and torch.compiler.is_compiling():  # a graph cannot read its value
        scores = x.to(torch.promote_types(x.dtype, torch.float32)) * scale
        return softmax(scores, mask, 1.0, causal).to(x.dtype)
    return softmax(x, mask, float(scale), causal)


def _checked_mask(mask: Tensor, x: Tensor) -> Tensor:
    if dtype_or_type(mask) not in _MASK_DTYPES:
        raise TypeError(
            f"mask is {dtype_or_type(mask)}; it must be bool or uint8, a tensor that is True where "
            "a key is hidden. Add an additive mask to the inputs instead."
        )
    check_device("mask", mask, x)
    # A 2-D or 3-D mask could as well begin with the batch as end with the queries.
    fits = [size == 1 or size == full for size, full in zip(mask.shape, x.shape)]
    if mask.dim() != 4 or not all(fits):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; it must have the inputs' four sizes "
            f"{tuple(x.shape)}, or 1 for any of them"
        )
    return mask.bool()


def _future(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """True for the keys after each query, and wherever `mask` is."""
    queries, keys = x.shape[2:]
    future = x.new_ones((queries, keys), dtype=torch.bool).triu(1 + keys - queries)
    return future if mask is None else future | mask


@declare(
    "softmax(Tensor x, Tensor? mask, float scale, bool causal) -> Tensor y",
    shapes=lambda x, *_: empty_like(x),
    flops=5,
    arrange=lambda x, mask, *options: (contiguous(x), contiguous_rows(mask), *options),
)
def softmax(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """softmax(scale * x) over the keys that are not hidden, for [batch, heads, queries, keys].

    True in `mask` hides a key. The mask has x's shape, through any strides in the first three
    dimensions. `causal` also hides key j from query i < j. A hidden key gives exactly 0
    whatever its score, and so does all of a row that has no visible score above -inf.
    """
    scores = wide(x) * scale
    hidden = scores == -math.inf
    if mask is not None:
        hidden = hidden | mask
    if causal:
        hidden = hidden | torch.ones(x.shape[2:], dtype=torch.bool, device=x.device).triu(1)
    # Not -inf, which a chip that saturates would report as an overflow.
    scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
    return scores.softmax(-1).masked_fill(hidden, 0).to(x.dtype)


@declare(
    "softmax_backward(Tensor dy, Tensor y, float scale, bool causal) -> Tensor dx",
    shapes=lambda dy, y, *_: empty_like(y),
    flops=4,
)
def softmax_backward(dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    """dx = scale * y * (dy - sum(dy * y)). With `causal`, hidden keys need not be read."""
    p, dp = wide(y), wide(dy)
    return (scale * p * (dp - (dp * p).sum(-1, keepdim=True))).to(y.dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.options = inputs[2:]


def _backward(ctx: Any, dy: Tensor) -> Any:
    return (softmax_backward(dy, *ctx.saved_tensors, *ctx.options),)


softmax.differentiate(_save, _backward)


def _compare_softmax(trial: Trial, x: Tensor, mask: Tensor | None, causal: bool) -> None:
    hidden = torch.zeros(x.shape, dtype=torch.bool) if mask is None else mask.expand(x.shape)
    if causal:
        hidden = hidden | torch.ones(x.shape[2:], dtype=torch.bool).triu(1)

    def oracle(x: Tensor, mask: Any, scale: float) -> Tensor:
        scores = (x * scale).masked_fill(hidden, -math.inf)
        blind = scores.isneginf().all(-1, keepdim=True)
        return scores.masked_fill(blind, 0).softmax(-1) * ~blind

    layer = scaled_upper_triang_masked_softmax if causal else scaled_masked_softmax
    y = trial.compare(layer, oracle, [x], [mask, 0.7], gradient_slack=trial.rounding(x.dtype))
    trial.require(not y.detach().cpu()[hidden].any(), "a hidden key did not give exactly 0")


@check(["plain", "masked", "causal", "both"], FLOATS)
def _check_softmax(trial: Trial, masking: str, dtype: torch.dtype) -> None:
    causal, masked = masking in ("causal", "both"), masking in ("masked", "both")
    shapes = [(1, 1, rows, keys) for rows, keys in trial.SIZES] + [(2, 3, 5, 0), (2, 3, 32, 64)]
    if causal:
        shapes = [(0, 2, 4, 4), (2, 1, 1, 1), (2, 3, 7, 7), (1, 2, 32, 32), (1, 1, 67, 67)]
    for shape in shapes:
        trial.restart()
        x, mask = trial.random(dtype, *shape, std=3), None
        if masked:
            mask = trial.random(torch.float32, shape[0], 1, *shape[2:]) > 0.5
            mask[:, :, :1] = True  # a fully hidden row
        _compare_softmax(trial, x, mask, causal)


@check()
def _check_softmax_of_a_long_causal_sequence(trial: Trial) -> None:
    _compare_softmax(trial, trial.random(torch.float16, 1, 1, 264, 264), None, True)


@check(["aligned", "offset"])
def _check_softmax_broadcasts_its_mask(trial: Trial, placement: str) -> None:
    for shape in ((2, 3, 5, 16), (1, 3, 1, 16), (2, 1, 1, 16), (1, 1, 5, 16), (2, 1, 5, 1)):
        trial.restart(placement)
        mask = trial.random(torch.float32, *shape) > 0.3
        _compare_softmax(trial, trial.random(torch.float16, 2, 3, 5, 16), mask, False)


@check(needs_inf=True)
def _check_softmax_of_extreme_scores(trial: Trial) -> None:
    """Far from zero, -inf in part or all of a row, and NaN or inf where they are hidden."""
    for keys in (40, 5003):
        trial.restart()
        x, mask = trial.random(torch.float32, 1, 1, 5, keys), torch.zeros(1, 1, 5, keys).bool()
        x[0, 0, 0] += 200
        x[0, 0, 1] -= 200
        x[0, 0, 2, : keys - 3] = x[0, 0, 3] = -math.inf
        x[0, 0, 4, 1], x[0, 0, 4, 2], mask[0, 0, 4, 1:3] = math.nan, math.inf, True
        _compare_softmax(trial, x, mask, False)


@check([math.inf, math.nan], needs_inf=True)
def _check_softmax_passes_an_overflow_on(trial: Trial, value: float) -> None:
    trial.require_overflow_to_show(lambda x: scaled_softmax(x[None, None], 1.0), value)
