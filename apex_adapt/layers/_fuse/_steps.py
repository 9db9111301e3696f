"""What a model may do to its logits between the head and a loss that is fused.

It reshapes, slices or masks their rows, casts, scales or caps them, or adds a bias. Each such step
turns one `Formula` of the logits into another, whose terms `linear_cross_entropy` takes.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor

from ._swap import is_ordinary


class Formula(NamedTuple):
    """cap * tanh(scale * z / cap), or without a cap scale * z, for z = hidden @ weight.T + bias."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float = 0.0

    def but(self, hidden: Tensor | None = None, factor: float = 1.0) -> Formula:
        hidden = self.hidden if hidden is None else hidden
        return Formula(hidden, self.weight, self.bias, self.scale * factor, self.cap * factor)


# A step takes the formula of its input, its result, and its other arguments. It returns the formula
# of the result, or None if that has none.
Step = Callable[..., "Formula | None"]


def _reshaped(of: Formula, result: Tensor, *_: Any, **__: Any) -> Formula | None:
    """Also a cast, since the kernel works in fp32 whatever the dtype."""
    if result.dtype not in (of.hidden.dtype, torch.float32, torch.float16, torch.bfloat16):
        return None
    if result.shape[-1:] != of.weight.shape[:1] or result.device != of.hidden.device:
        return None
    return of.but(of.hidden.reshape(*result.shape[:-1], of.hidden.shape[-1]))


def _viewed(of: Formula, result: Tensor, *args: Any, **kwargs: Any) -> Formula | None:
    reads_the_bits = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
    return None if reads_the_bits else _reshaped(of, result)


def _indexed(of: Formula, _: Tensor, index: Any) -> Formula | None:
    if isinstance(index, Tensor):  # such as an attention mask
        indexed = index.dim() if index.dtype in (torch.bool, torch.uint8) else 1
        return of.but(of.hidden[index]) if indexed < of.hidden.dim() else None
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is Ellipsis or type(part) in (slice, int) for part in parts):
        return None
    if parts and parts[-1] is Ellipsis:
        parts = parts[:-1]
    reaches_classes = len(parts) == of.hidden.dim() or any(part is Ellipsis for part in parts)
    if reaches_classes and parts[-1] != slice(None):
        return None
    return of.but(of.hidden[index])


def _multiplied(of: Formula, result: Tensor, other: Any) -> Formula | None:
    """By a number, or by one for each class, which then scales the weight's rows."""
    if _is_positive_number(other):
        return of.but(factor=other)
    rows = _reshaped(of, result) if _is_by_class(of, other) else None
    if rows is None:
        return None
    factors = other.reshape(-1)
    weight = (of.weight * factors[:, None]).to(of.weight.dtype)
    return Formula(rows.hidden, weight, None if of.bias is None else of.bias * factors, of.scale)


def _divided(of: Formula, _: Tensor, other: Any, rounding_mode: Any = None) -> Formula | None:
    return of.but(factor=1 / other) if _is_positive_number(other) and not rounding_mode else None


def _capped(of: Formula, _: Tensor) -> Formula | None:
    return None if of.cap else Formula(of.hidden, of.weight, of.bias, of.scale, 1.0)


def _shifted(of: Formula, result: Tensor, other: Any, alpha: Any = 1) -> Formula | None:
    """By one number for each class, as BART's `final_logits_bias` is."""
    rows = _reshaped(of, result) if alpha == 1 and _is_by_class(of, other) else None
    if rows is None:
        return None
    bias = other.reshape(-1) / of.scale
    bias = bias if of.bias is None else of.bias + bias
    return Formula(rows.hidden, of.weight, bias, of.scale)


def _is_by_class(of: Formula, other: Any) -> bool:
    """Whether it has one float for each class, which no cap keeps from the weight and the bias."""
    if of.cap or not is_ordinary(other) or not other.is_floating_point():
        return False
    return bool(other.shape[-1:] == of.weight.shape[:1] and other.numel() == len(of.weight))


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


STEPS: Mapping[str, Step] = {
    **dict.fromkeys(["reshape", "flatten", "squeeze", "unsqueeze", "contiguous"], _reshaped),
    **dict.fromkeys(["to", "float", "half", "bfloat16", "clone"], _reshaped),
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], _multiplied),
    **dict.fromkeys(["div", "__truediv__"], _divided),
    **dict.fromkeys(["add", "__add__"], _shifted),
    "view": _viewed,
    "__getitem__": _indexed,
    "tanh": _capped,
}
"""By the name of torch's function or method."""
