"""A parameter whose `.grad` is its true gradient, wherever and at whatever scale that is kept.

Autograd's own slot for the gradient, which torch also calls `_grad`, keeps the weight's dtype, so
DDP and the compiler see nothing new. Inside a `scale_loss` block it is scaled, and otherwise not.
"""

from __future__ import annotations

import weakref
from functools import lru_cache, partial
from typing import Any, Callable, Iterable, Protocol

import torch
from torch import Tensor, nn

from .. import _torch
from ..dispatch._column import ABSENT, Column
from ._spent import SpentGrad


class Store(Protocol):
    """What a weight needs of `gradients._store.GradStore`, which works on many weights at once."""

    def settle(self) -> None: ...

    def complete_in_block(self, weight: Tensor) -> None: ...

    def forget_in_block(self, weight: Tensor) -> None: ...


class Ledger:
    """Where the gradients of a store's weights are. It keeps neither those nor the store alive.

    Attributes:
        rows: each weight's index into `deferred`, by its id.
        deferred: gradients that nobody has read yet, and that are still to be multiplied.
        factor: by what; the inverse of the loss scale, times that of any fused clip.
        norms: the partial 2-norms of those products, where the check for overflow left them.
        in_block: autograd's slots are scaled.
        refusal: why the gradients can be neither read nor written at present.
        spent: the ids of the weights whose gradient a sharded step has used, and nobody cleared.
        twins: the tensors on the host that have them, if the optimizer is offloaded.
    """

    def __init__(self, store: Store | None = None, rows: dict[int, int] | None = None) -> None:
        self.store: Callable[[], Store | None] = weakref.ref(store) if store else lambda: None
        self.rows = rows or {}
        self.deferred: Column | None = None
        self.factor: Tensor | None = None
        self.norms: Tensor | None = None
        self.in_block = False
        self.refusal: str | None = None
        self.spent: set[int] = set()
        self.twins: list[Tensor] = []
        if store:
            weakref.finalize(store, self._lapse).atexit = False

    def twin_of(self, weight: Tensor) -> Tensor:
        return self.twins[self.rows[id(weight)]]

    def _lapse(self) -> None:
        """The optimizer is gone, and backward leaves gradients in the slots again."""
        self.refusal, self.spent, self.twins = None, set(), []

    def take(self, weight: Tensor) -> Tensor:
        """Removes the weight's row of `deferred`. The column then needs a new survey."""
        if self.deferred is None:
            return ABSENT
        tensors, row = self.deferred.tensors, self.rows[id(weight)]
        grad, tensors[row] = tensors[row], ABSENT
        self.deferred.layout = self.norms = None
        return grad


class Gradient:
    """One weight's gradient, whichever optimizers have the weight.

    Attributes:
        dtype: that of a gradient which is wider than its weight, or else None.
        _grad: that wider gradient. It is named as autograd's slot is, so one pass reads either.
        outlives_amp: its optimizer needs it to be a `Weight` even without amp.
    """

    __slots__ = ("_grad", "dtype", "ledger", "outlives_amp", "weight")

    def __init__(self, weight: Tensor) -> None:
        self.weight = weakref.ref(weight, partial(_gradients.pop, id(weight)))
        self.dtype: torch.dtype | None = None
        self._grad: Tensor | None = None
        self.ledger, self.outlives_amp = _NO_LEDGER, False

    def get(self, weight: Tensor) -> Tensor | None:
        ledger, slot = self.ledger, weight._grad
        if _torch.is_compiler_at_work():
            return slot
        if ledger.spent and id(weight) in ledger.spent:
            return SpentGrad(weight)
        if ledger.in_block and not (ledger.twins and slot is None):
            if store := ledger.store():
                store.complete_in_block(weight)
            return weight._grad
        if slot is not None and _torch.current_graph_task_id() >= 0:  # A hook of backward asks.
            return slot
        if ledger.refusal:
            raise RuntimeError(ledger.refusal)
        if ledger.twins:
            return get_grad(ledger.twin_of(weight))
        if ledger.deferred is not None or (slot is not None and self.dtype):
            self._settle(weight)
        if self._grad is None:
            return weight._grad
        if self._grad.dtype is not self.dtype:  # `module.half()` converts gradients too.
            self._grad = self._grad.to(self.dtype)
        return self._grad

    def set(self, weight: Tensor, value: Tensor | None) -> None:
        ledger = self.ledger
        if ledger.refusal and not ledger.in_block:
            raise RuntimeError(ledger.refusal)
        if type(value) is SpentGrad:  # `module.to()` hands it back.
            return
        if ledger.spent:
            ledger.spent.discard(id(weight))
        # In a block or a hook of backward, the value replaces what `get` gave: the slot's part.
        is_for_slot = ledger.in_block or (
            weight._grad is not None and _torch.current_graph_task_id() >= 0
        )
        if ledger.twins and (value is None or weight._grad is None or not is_for_slot):
            set_grad(ledger.twin_of(weight), None if value is None else value.cpu())
            value = None
        if value is None:
            if ledger.in_block and (store := ledger.store()):
                store.forget_in_block(weight)
            ledger.take(weight)
            self._grad = weight._grad = None
        elif is_for_slot:
            weight._grad = value
        else:
            self._settle(weight)
            if self.dtype is None:
                weight._grad = value
            else:
                self._grad = _fitting(value, weight).to(self.dtype)
                if self._grad is not value and not value.is_inference():
                    memory = value if value._base is None else value._base
                    widened[self] = weakref.ref(memory), memory._version, id(self._grad)

    def widen(self, dtype: torch.dtype | None) -> None:
        """From now on the true gradient has `dtype`, or with None the weight's own."""
        weight = self.weight()
        if weight is not None and dtype is not self.dtype:
            self._settle(weight)
            grad, self._grad, self.dtype = self._grad, None, dtype
            if grad is not None and grad.shape == weight.shape:  # or else it has been resized
                self._add(weight, grad)

    @_torch.disable_dynamo
    @torch.inference_mode(False)
    def _settle(self, weight: Tensor) -> None:
        ledger = self.ledger
        if store := ledger.store():
            store.settle()
        elif (grad := ledger.take(weight)) is not ABSENT:  # The optimizer is gone.
            wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
            self._add(weight, wide if ledger.factor is None else wide * ledger.factor)
        if self.dtype and weight._grad is not None:
            grad, weight._grad = weight._grad, None
            self._add(weight, grad)

    def _add(self, weight: Tensor, grad: Tensor) -> None:
        holder: Any = self if self.dtype else weight
        grad = grad.to(self.dtype or weight.dtype)
        holder._grad = grad if holder._grad is None else grad + holder._grad


_NO_LEDGER = Ledger()
_gradients: dict[int, Gradient] = {}  # by the weight's id


widened: dict[Gradient, tuple[weakref.ref[Tensor], int, int]] = {}
"""For each 16-bit tensor that was assigned to a `.grad`: it, its version, and the copy's id."""


def require_unwritten_originals() -> None:
    """In fp32 a write to such a tensor would reach the gradient, and here it cannot."""
    for gradient, (reference, version, copy) in list(widened.items()):
        original = reference()
        if original is None or id(gradient._grad) != copy:
            del widened[gradient]
        elif original._version != version:
            widened.clear()
            raise RuntimeError(
                f"a {original.dtype} tensor was written to after it was assigned to a `.grad`, "
                f"which has only a wider copy of it. Assign a {gradient.dtype} tensor."
            )


def _fitting(grad: Any, weight: Tensor) -> Tensor:
    if not isinstance(grad, Tensor):
        raise TypeError(f"a gradient must be a Tensor or None; got {type(grad).__name__}")
    if (grad.shape, grad.device) != (weight.shape, weight.device):
        raise RuntimeError(
            f"a gradient of shape {tuple(grad.shape)} on {grad.device} does not fit a parameter of "
            f"shape {tuple(weight.shape)} on {weight.device}"
        )
    return grad


def get_grad(weight: Tensor) -> Tensor | None:
    if torch.compiler.is_dynamo_compiling():
        return _get_grad_eagerly(weight)
    gradient = _gradients.get(id(weight))
    return weight._grad if gradient is None else gradient.get(weight)


def set_grad(weight: Tensor, value: Tensor | None = None) -> None:
    if torch.compiler.is_dynamo_compiling():
        _set_grad_eagerly(weight, value)
    elif gradient := _gradients.get(id(weight)):
        gradient.set(weight, value)
    else:
        weight._grad = value


_get_grad_eagerly = _torch.disable_dynamo(get_grad)
_set_grad_eagerly = _torch.disable_dynamo(set_grad)


def _as_plain(name: str) -> Callable[..., Any]:
    """The method as the weight's former class has it, so that no copy or file is a `Weight`."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        ours = type(self)
        try:
            self.__class__ = ours.__bases__[1]
            return getattr(self, name)(*args, **kwargs)
        finally:
            self.__class__ = ours

    return method


class _TrueGrad:
    __slots__ = ()

    grad: Any = property(get_grad, set_grad, set_grad)
    __deepcopy__ = _as_plain("__deepcopy__")
    __reduce_ex__ = _as_plain("__reduce_ex__")
    __repr__: Any = _as_plain("__repr__")

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(param)(data)` is how libraries make a parameter of the same kind."""
        return cls.__bases__[1](*args, **kwargs)


class Weight(_TrueGrad, nn.Parameter):
    """What amp makes of an `nn.Parameter` whose gradient it keeps. The object stays the same."""


@lru_cache(maxsize=None)
def _weight_class(former: type) -> type:
    if former is nn.Parameter:
        return Weight
    plain = {"__torch_function__": nn.Parameter.__torch_function__} if former is Tensor else {}
    return type(former.__name__, (_TrueGrad, former), plain)


def gradient_of(weight: Tensor) -> Gradient | None:
    return _gradients.get(id(weight))


def may_have_grad(weight: Tensor) -> bool:
    """Unlike a read of `.grad`, it unscales nothing. Gradients that are away count as there."""
    gradient = _gradients.get(id(weight))
    if gradient is None or weight._grad is not None:
        return weight._grad is not None
    ledger = gradient.ledger
    if ledger.refusal or ledger.twins:
        return weight.requires_grad
    unread = ABSENT if ledger.deferred is None else ledger.deferred.tensors[ledger.rows[id(weight)]]
    return gradient._grad is not None or unread is not ABSENT


def make_weight(param: Tensor) -> Gradient:
    """Turns `param` into a `Weight`, in place."""
    gradient = _gradients.get(id(param)) or _gradients.setdefault(id(param), Gradient(param))
    if not isinstance(param, _TrueGrad):
        param.__class__ = _weight_class(type(param))
    return gradient


def clear_unread(params: Iterable[Tensor], set_to_none: bool) -> None:
    """Clears what is outside autograd's slots, without the unscaling that a read would cost."""
    for param in params:
        gradient = _gradients.get(id(param))
        if gradient is None or not (set_to_none or gradient.ledger.in_block):
            continue
        if set_to_none:
            gradient.set(param, None)
        elif store := gradient.ledger.store():
            store.forget_in_block(param)
            if gradient._grad is not None:
                gradient._grad.detach().zero_()


def unmake_weight(weight: Any) -> None:
    """Gives a `Weight` its class back, and its gradient in autograd's slot."""
    gradient = _gradients.get(id(weight))
    if gradient is not None and isinstance(weight, _TrueGrad):
        gradient._settle(weight)  # type: ignore[arg-type]
        gradient.widen(None)
        if not gradient.outlives_amp:
            weight.__class__ = type(weight).__bases__[1]
            del _gradients[id(weight)]


def unmake_weights() -> None:
    for gradient in list(_gradients.values()):
        unmake_weight(gradient.weight())
