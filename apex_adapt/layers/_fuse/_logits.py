"""Logits that are computed only if something other than a cross entropy needs their values.

Between its head and its loss, a model reshapes, slices, widens, scales or caps the logits. Those
steps are noted, and become arguments of `linear_cross_entropy`. Any other use gets the real tensor,
so the result is right whatever the model's code does.
"""

from __future__ import annotations

import math
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ...amp._nested import map_leaves
from .._arguments import autocast_dtype
from .._linear_cross_entropy import linear_cross_entropy


def warn_of_logits(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"The loss is not fused, and all the logits are made: {reason}", stacklevel=2)


class Projection:
    """A call of the head that has not run yet, with the modes in which it was made."""

    def __init__(self, head: Any, hidden: Tensor) -> None:
        self.head, self.device = head, hidden.device
        self.autocast, self.grad_enabled = autocast_dtype(hidden), torch.is_grad_enabled()
        self.dtype = self.autocast or hidden.dtype
        self.has_logits = self.has_loss = False

    def run(self, hidden: Tensor, **options: Any) -> Tensor:
        modes: Any = nullcontext()
        if autocast_dtype(hidden) is not self.autocast:
            modes = torch.autocast(self.device.type, self.autocast, self.autocast is not None)
        with modes:
            return self.head._call_now(hidden, **options)


class DeferredLogits:
    """cap * tanh(scale * head(hidden) / cap), or without a cap, scale * head(hidden)."""

    def __init__(self, projection: Projection, hidden: Tensor) -> None:
        self._projection, self._hidden = projection, hidden
        self._scale, self._cap = 1.0, 0.0
        self._dtype = projection.dtype
        self._parent: DeferredLogits | None = None
        self._step: Any = None  # makes this tensor of its parent's
        self._value: Tensor | None = None

    def as_output(self) -> Tensor | None:
        """What the model's caller gets: nothing, if the logits only served a fused loss."""
        if self._projection.has_loss and not self._projection.has_logits:
            return None
        return self._tensor("the model returns them without passing them to cross_entropy")

    def _tensor(self, reason: str) -> Tensor:
        if self._value is None:
            with torch.set_grad_enabled(self._projection.grad_enabled):
                if self._parent is None:
                    warn_of_logits(reason)
                    self._projection.has_logits = True
                    self._value = self._projection.run(self._hidden)
                else:
                    self._value = _apply(self._step, self._parent._tensor(reason))
        return self._value

    def _then(self, step: tuple[Any, ...], **changes: Any) -> Any:
        """The logits after `step`, which is a method's name and its arguments."""
        projection = self._projection
        if projection.has_logits or torch.is_grad_enabled() != projection.grad_enabled:
            return self._now(*step)
        result = DeferredLogits(projection, changes.get("hidden", self._hidden))
        result._scale, result._cap = (
            changes.get("scale", self._scale),
            changes.get("cap", self._cap),
        )
        result._dtype = changes.get("dtype", self._dtype)
        result._parent, result._step = self, step
        return result

    def _now(self, method: str, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _with_tensors((args, kwargs), method)
        return getattr(self._tensor(f"the model calls {method} on them"), method)(*args, **kwargs)

    # What is known without the values.

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self._hidden.shape[:-1], self._projection.head.out_features])

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._projection.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self._hidden.dim()

    # Steps that keep each row whole, and so apply to the rows of `hidden` instead.

    def contiguous(self) -> Any:
        return self._then(("contiguous",))

    def view(self, *shape: Any) -> Any:
        return self._reshaped("view", shape)

    def reshape(self, *shape: Any) -> Any:
        return self._reshaped("reshape", shape)

    def _reshaped(self, method: str, given: tuple[Any, ...]) -> Any:
        *rows, last = given[0] if isinstance(given[0], (tuple, list)) else given
        if last == -1 and math.prod(rows) == math.prod(self.shape[:-1]):
            last = self.shape[-1]
        if last != self.shape[-1]:
            return self._now(method, *given)
        hidden = self._hidden.reshape(*rows, self._hidden.shape[-1])
        return self._then((method, *given), hidden=hidden)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        if end_dim in (-1, self.dim() - 1):
            return self._now("flatten", start_dim, end_dim)
        hidden = self._hidden.flatten(start_dim, end_dim)
        return self._then(("flatten", start_dim, end_dim), hidden=hidden)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        sliced = all(part is Ellipsis or isinstance(part, (slice, int)) for part in parts)
        reaches_classes = len(parts) >= self.dim() or any(part is Ellipsis for part in parts)
        if not sliced or (reaches_classes and parts[-1] not in (slice(None), Ellipsis)):
            return self._now("__getitem__", index)
        return self._then(("__getitem__", index), hidden=self._hidden[index])

    # Steps on each value, which the kernel does in fp32.

    def float(self) -> Any:
        return self._then(("float",), dtype=torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        targets = [*args, *kwargs.values()]
        if targets in ([self.device], [self.dtype]):
            return self
        return self.float() if targets == [torch.float32] else self._now("to", *args, **kwargs)

    def __mul__(self, factor: Any) -> Any:
        if not _is_positive_number(factor):
            return self._now("__mul__", factor)
        return self._then(("__mul__", factor), scale=self._scale * factor, cap=self._cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        if not _is_positive_number(divisor):
            return self._now("__truediv__", divisor)
        step = ("__truediv__", divisor)
        return self._then(step, scale=self._scale / divisor, cap=self._cap / divisor)

    def tanh(self) -> Any:
        return self._now("tanh") if self._cap else self._then(("tanh",), cap=1.0)

    # The loss, and every other use.

    def _cross_entropy(
        self,
        target: Any,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        **options: Any,
    ) -> Tensor | None:
        """`F.cross_entropy`, or None if it has class weights or soft targets."""
        plain = weight is None and size_average is None and reduce is None
        labelled = isinstance(target, Tensor) and not target.is_floating_point()
        if not (plain and labelled and self.dim() == 2) or self._projection.has_logits:
            return None
        scale = 1.0 if abs(self._scale - 1) < 1e-12 else self._scale
        loss = partial(
            linear_cross_entropy,
            labels=target,
            logit_scale=scale,
            softcap=self._cap or None,
            **options,
        )
        self._projection.has_loss = True
        return self._projection.run(self._hidden, loss=loss)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], DeferredLogits):
            if function is torch.tanh and not kwargs:
                return args[0].tanh()
            if function is F.cross_entropy:
                loss = args[0]._cross_entropy(*args[1:], **kwargs)
                if loss is not None:
                    return loss
        args, kwargs = _with_tensors((args, kwargs), function.__name__)
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._tensor(f"the model uses their {name}"), name)


def _apply(step: tuple[Any, ...], tensor: Tensor) -> Tensor:
    return getattr(tensor, step[0])(*step[1:])


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and value > 0


def _with_tensors(arguments: Any, function: str) -> Any:
    def computed(leaf: Any) -> Any:
        if isinstance(leaf, DeferredLogits):
            return leaf._tensor(f"the model passes them to {function} in a way that needs them")
        return leaf

    return map_leaves(computed, arguments)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: self._now(name, *args)


# Python looks operators up on the class, and never asks `__getattr__` for them.
for _name in (
    *("add", "radd", "iadd", "sub", "rsub", "isub", "imul", "rtruediv", "itruediv", "neg", "abs"),
    *("pow", "rpow", "ipow", "matmul", "rmatmul", "lt", "le", "gt", "ge", "eq", "ne"),
    *("setitem", "iter", "len"),
):
    setattr(DeferredLogits, f"__{_name}__", _operator(f"__{_name}__"))
