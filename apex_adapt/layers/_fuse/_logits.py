"""Logits that know their formula, so that `cross_entropy` of them is `linear_cross_entropy`.

They are tensors like any other, and have values if anything else needs those. In eager mode they
are lazy. Under the compiler they are computed, and it drops that work if nothing reads them.
"""

from __future__ import annotations

import weakref
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import _torch
from ...amp._nested import leaves, map_leaves
from .._arguments import autocast_dtype
from .._head import all_logits
from .._linear_cross_entropy import linear_cross_entropy
from .._logit_loss import capped
from ._lazy import LazyTensor, Lineage, in_memory, name_of, with_memory
from ._steps import STEPS, Formula
from ._swap import is_autograd_compiled, is_ordinary

_NEED_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "stride", "is_contiguous", "layout"),
    *("dtype", "is_floating_point", "element_size", "device", "is_cpu", "is_cuda", "is_meta"),
    *("is_nested", "is_sparse", "requires_grad", "_base", "__hash__"),
}
_SEE_THE_GRADIENT = {"register_hook", "retain_grad", "grad_fn", "grad", "backward"}


def modes(is_compiled: bool) -> Any:
    """What must stay as it was when the model was called, for the logits to be deferred.

    Other hooks on saved tensors mean a checkpoint, which will run again without deferring.
    """
    return torch.is_grad_enabled(), None if is_compiled else _torch.saved_tensors_hooks()


class Projection:
    """One call of the head, and what has become of its logits. This is the compiler's form."""

    is_compiled = True

    def __init__(self, hidden: Tensor, modes: Any) -> None:
        self.modes, self.autocast = modes, autocast_dtype(hidden)
        self.dtype = self.autocast or hidden.dtype
        self.is_open = True  # until the model returns
        self.has_loss = self.is_watched = False
        self.use: str | None = None  # the first thing that needed their values

    def logits(self, of: Formula) -> Tensor:
        return self.labelled(_torch.nn_bindings.linear(of.hidden, of.weight, of.bias), of)

    def step(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def labelled(self, tensor: Tensor, formula: Formula) -> Tensor:
        logits = tensor.as_subclass(Logits)
        logits._projection, logits._formula = self, formula
        return logits

    def need(self, use: str) -> None:
        self.use = self.use or use

    def is_needed(self) -> bool:
        return self.use is not None

    def can_fuse(self) -> bool:
        return self.is_open and not self.is_needed() and modes(self.is_compiled) == self.modes

    def watch(self) -> None:
        if self.has_loss and not self.is_watched:
            raise RuntimeError(
                "a compiled model cannot give the gradient of logits whose loss was fused; "
                "call it with skip_logits=False"
            )
        self.is_watched = True

    def loss(self, logits: Logits, labels: Tensor, options: dict[str, Any]) -> Tensor:
        hidden, weight, bias, scale, cap = logits._formula
        casts: Any = nullcontext()
        if autocast_dtype(hidden) is not self.autocast:
            casts = torch.autocast(hidden.device.type, self.autocast, self.autocast is not None)
        scale = 1.0 if abs(scale - 1) < 1e-12 else scale  # a cap divides, and multiplies again
        self.has_loss = True
        with casts:
            return linear_cross_entropy(
                hidden, weight, labels, bias, logit_scale=scale, softcap=cap or None, **options
            )

    def output(self, logits: Tensor) -> Tensor:
        return logits.as_subclass(Tensor)

    def close(self) -> None:
        self.is_open = False


class LazyProjection(Projection):
    is_compiled = False

    def __init__(self, hidden: Tensor, modes: Any) -> None:
        super().__init__(hidden, modes)
        self.lineage = Lineage()
        self._given: list[weakref.ref[Tensor]] = []

    def logits(self, of: Formula) -> Tensor:
        self._weight, self._version = of.weight, _version(of.weight)
        logits = _LazyLinear.apply(of.hidden, of.weight, of.bias, self)
        return self.labelled(logits, of)

    def values(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._check(weight)
        return all_logits(hidden, weight, bias, self.dtype)

    def step(self, func: Any, args: Any, kwargs: Any) -> Any:
        # A bias or an index may be changed in place before the result is computed.
        others = map_leaves(lambda x: x.clone() if is_ordinary(x) else x, args[1:])
        if name_of(func) == "__getitem__" and _is_row_mask(others[0], args[0]):
            others = (others[0].nonzero(as_tuple=True),)
        with self.lineage.postponing():
            return func(args[0], *others, **kwargs)

    def labelled(self, tensor: Any, formula: Formula) -> Any:
        tensor._projection, tensor._formula = self, formula
        self._given.append(weakref.ref(tensor))
        return tensor

    def need(self, use: str) -> None:
        super().need(use)
        self.lineage.compute()

    def is_needed(self) -> bool:
        return self.lineage.is_computed

    def watch(self) -> None:
        self.is_watched = True

    def loss(self, logits: Logits, labels: Tensor, options: dict[str, Any]) -> Tensor:
        self._check(self._weight)
        loss = super().loss(logits, labels, options)
        return _Junction.apply(loss, logits, labels, *logits._formula, self, options)

    def output(self, logits: Tensor) -> Any:
        self.watch()  # We shall not know if the caller asks for their gradient.
        return in_memory(logits)

    def close(self) -> None:
        """The weight is about to change, so logits that the model has kept get their values."""
        super().close()
        if self.is_needed():
            self.need("the model reads them")
        elif any(reference() is not None for reference in self._given):
            self.need("the model keeps them")
        del self._weight  # The graph keeps this object, and the next call would find an alias.

    def _check(self, weight: Tensor) -> None:
        if _version(weight) != self._version:
            raise RuntimeError(
                "the head's weight was changed in place between its call and the use of the "
                "logits, which the fused loss had deferred; call the model with skip_logits=False"
            )


class Logits(Tensor):
    _projection: Any = None  # None for a result that has no formula
    _formula: Formula

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.DisableTorchFunctionSubclass():
            return _call(func, types, args, kwargs or {})


class LazyLogits(Logits, LazyTensor):
    @classmethod
    @_torch.disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.DisableTorchFunctionSubclass():
            return _call(func, types, args, kwargs or {})


def _call(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    if name in _NEED_NO_VALUES or (name == "register_hook" and _is_fsdps(args[-1])):
        return func(*args, **kwargs)
    found = [x for x in leaves((args, kwargs)) if _has_formula(x)]
    if len(found) == 1 and args and _has_formula(args[0]) and args[0]._projection.can_fuse():
        if func is F.cross_entropy:
            options = _options_of_plain_loss(*args, **kwargs)
            if options is not None:
                return args[0]._projection.loss(args[0], args[1], options)
        elif name in STEPS and _are_plain(args[1:], kwargs):
            return _step(name, func, args[0], args[1:], kwargs)

    for logits in found:
        if name in _SEE_THE_GRADIENT:
            logits._projection.watch()
        logits._projection.need(f"the model uses them in {name}")
    if not all(issubclass(kind, Logits) or kind is Tensor for kind in types):
        return NotImplemented  # The other subclass decides.
    return func(*with_memory(name, args), **kwargs)


def _has_formula(value: Any) -> bool:
    return isinstance(value, Logits) and value._projection is not None


def _are_plain(args: Any, kwargs: dict[str, Any]) -> bool:
    by_keyword = any(isinstance(x, Tensor) for x in kwargs.values())
    return not by_keyword and all(is_ordinary(x) for x in args if isinstance(x, Tensor))


def _is_row_mask(index: Any, logits: Tensor) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype is torch.bool and index.dim() > 0
    return is_mask and index.shape == logits.shape[:-1][: index.dim()]


def _step(name: str, func: Any, logits: Logits, others: Any, kwargs: dict[str, Any]) -> Any:
    projection = logits._projection
    result = projection.step(func, (logits, *others), kwargs)
    given = {key: value for key, value in kwargs.items() if value is not None}
    formula = STEPS[name](logits._formula, result, *others, **given)
    if formula is None or projection.is_needed():
        projection.need(f"the model uses them in {name}")
        return result
    return projection.labelled(result, formula)


def _options_of_plain_loss(
    input: Tensor,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    **options: Any,
) -> dict[str, Any] | None:
    """None for a `cross_entropy` with class weights or soft targets, or one that torch refuses."""
    is_plain = weight is None and size_average is None and reduce is None and input.dim() == 2
    labelled = is_ordinary(target) and target.dtype is torch.int64 and target.device == input.device
    return options if is_plain and labelled and target.shape == input.shape[:1] else None


def _is_fsdps(hook: Any) -> bool:
    """FSDP's hook only marks the start of a backward, and is called without a gradient too."""
    module = getattr(hook, "__module__", None) or ""
    return module.startswith("torch.distributed.") and "fsdp" in module


def _version(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


class _LazyLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, projection: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        value = projection.lineage.add(projection.values, (hidden, weight, bias), {})
        shape = *hidden.shape[:-1], len(weight)
        return LazyLogits.of_shape(value, shape, projection.dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> Any:
        if dlogits is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        rows, wanted = dlogits.reshape(-1, len(weight)), ctx.needs_input_grad
        hidden = hidden.reshape(len(rows), weight.shape[1])
        return (
            dlogits @ weight.to(rows.dtype) if wanted[0] else None,
            rows.T @ hidden.to(rows.dtype) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )


class _Junction(torch.autograd.Function):
    """Sends the loss's gradient to the fused loss, or through the logits if anyone waits there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(*rest[:4])
        ctx.constants = rest[4:]
        ctx.inputs = [
            (x.shape, x.dtype) if wanted else None
            for x, wanted in zip((loss, logits, *rest), ctx.needs_input_grad)
        ]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> Any:
        gradients = list(_Junction._gradients(ctx, dloss))
        if is_autograd_compiled():  # Its graph adds up gradients without a look for None.
            for place, like in enumerate(ctx.inputs):
                if like is not None and gradients[place] is None:
                    gradients[place] = dloss.new_zeros(like[0], dtype=like[1])
        return tuple(gradients)

    @staticmethod
    def _gradients(ctx: Any, dloss: Tensor) -> Any:
        scale, cap, projection, options = ctx.constants
        if not projection.is_watched:
            return dloss, *[None] * 9
        labels, hidden, weight, bias = ctx.saved_tensors
        logits = all_logits(hidden, weight, bias, projection.dtype).to(dloss.dtype)
        logits = capped(logits, cap, scale).requires_grad_()
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            loss = F.cross_entropy(logits, labels, **options)
        (dlogits,) = torch.autograd.grad(loss, logits, dloss, create_graph=create_graph)
        return None, dlogits, *[None] * 8
