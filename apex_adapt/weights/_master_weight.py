"""The tensors through which a script reaches a separate master.

Before one is written to, the master takes up any write to its weight. Afterwards the weight follows
at once, so that even a compiled forward pass sees it.
"""

from __future__ import annotations

import copy
import weakref
from functools import wraps
from typing import Any, Callable, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .. import _torch
from ._weight import get_grad, set_grad


class Owner(Protocol):
    """What they need of `_masters.Separate`."""

    weight: weakref.ref[Tensor]
    is_stepping: bool

    def catch_up(self) -> None: ...

    def follow_write(self) -> None: ...


class MasterWeight(nn.Parameter):
    """Stands in an optimizer for a 16-bit weight, and has that weight's `grad`."""

    __slots__ = ("_owner",)

    def __init__(self, *args: Any) -> None:
        self._owner: Callable[[], Owner | None] = _no_owner
        self.register_hook(unserializable_hook(_refuse_backward))

    def attach(self, owner: Owner | None) -> None:
        self._owner = _no_owner if owner is None else weakref.ref(owner)

    @property
    def grad(self) -> Tensor | None:
        return get_grad(self._weight_or_self())

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        set_grad(self._weight_or_self(), value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        """Unlike torch's, it shares the version counter."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)

    def detach(self) -> Tensor:
        owner, alias = self._owner(), Tensor.detach(self)
        return alias if owner is None or owner.is_stepping else MasterView.make(alias, owner)

    @property
    def requires_grad(self) -> bool:
        """That of the weight, which decides whether the pair is trained."""
        return _REQUIRES_GRAD.__get__(self._weight_or_self())

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _REQUIRES_GRAD.__set__(self._weight_or_self(), value)

    def requires_grad_(self, mode: bool = True) -> Any:
        self.requires_grad = mode
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _weight_or_self(self) -> Tensor:
        owner = self._owner()
        weight = None if owner is None else owner.weight()
        return self if weight is None else weight


def _no_owner() -> None:
    return None


def _writing_through(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def write(self: MasterWeight, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner()
        if owner is None or owner.is_stepping:
            return method(self, *args, **kwargs)
        owner.catch_up()
        result = method(self, *args, **kwargs)
        owner.follow_write()
        return result

    return write


_REQUIRES_GRAD: Any = Tensor.requires_grad
_WRITES = {
    *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")),
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"),
}
for _name in _WRITES - set(vars(MasterWeight)):
    setattr(MasterWeight, _name, _writing_through(getattr(Tensor, _name)))


class MasterView(Tensor):
    """A master's memory, as its `.data` or in a state dict that is kept. Copies are plain."""

    _owner: weakref.ref[Owner]

    @classmethod
    def make(cls, alias: Tensor, owner: Owner) -> Tensor:
        """Turns a plain tensor that shares the master's version counter into one, in place."""
        alias.__class__ = cls
        vars(alias)["_owner"] = weakref.ref(owner)
        return alias

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    @classmethod
    @_torch.disable_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with _torch.DisableTorchFunctionSubclass():
            if function.__name__ in _ABOUT_THE_TENSOR:
                return function(*args, **kwargs)
            views = [x for x in _torch.tree_leaves((args, kwargs)) if isinstance(x, cls)]
            owners = {x: owner for x in views if (owner := x._owner()) and not owner.is_stepping}
            for owner in owners.values():
                owner.catch_up()
            result = function(*args, **kwargs)
            for owner in owners.values():
                owner.follow_write()
            is_view = function is Tensor.detach or getattr(result, "_base", None) is not None
            for view, owner in owners.items() if is_view and type(result) is Tensor else ():
                if _torch.is_alias_of(result, view):
                    return cls.make(result, owner)
            return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self._plain())

    def _plain(self) -> Tensor:
        with _torch.DisableTorchFunctionSubclass():
            if owner := self._owner():
                owner.catch_up()
            return Tensor.detach(self)


_ABOUT_THE_TENSOR = {"__get__", "__set__", "__len__", "dim", "numel", "size", "stride"}


def _refuse_backward(grad: Tensor) -> None:
    raise RuntimeError(
        "the loss depends on a master weight, which takes no part in backward. Compute it from "
        "model.parameters(), not from the optimizer's."
    )
