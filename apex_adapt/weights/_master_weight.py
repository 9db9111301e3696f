"""The tensors through which a script reaches a separate master.

Before one is written to, the master takes up any write to its weight. Afterwards the weight follows
at once, so that even a compiled forward pass sees it.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .. import _torch
from ._weight import get_grad, set_grad


class Owner(Protocol):
    """What they need of `_master.Separate`."""

    weight: weakref.ref[Tensor]
    is_stepping: bool
    views: weakref.WeakValueDictionary[int, Tensor]

    def before_use(self, view: Tensor | None = None) -> None: ...

    def follow_write(self) -> None: ...


class MasterWeight(nn.Parameter):
    """Stands in an optimizer for a 16-bit weight, and has that weight's `grad`."""

    __slots__ = ("_owner",)

    def __init__(self, *args: Any) -> None:
        self._owner: Callable[[], Owner | None] = _no_owner
        self.register_hook(unserializable_hook(_refuse_backward))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function.__name__ in _ABOUT_THE_TENSOR and types == (cls,):
            with _torch.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return _call_eagerly(function, types, args, kwargs or {})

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
        with _torch.DisableTorchFunctionSubclass():
            owner, alias = self._owner(), Tensor.detach(self)
        if owner is None or owner.is_stepping or not _torch.is_torch_function_enabled():
            return alias
        return MasterView.make(alias, owner)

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


_REQUIRES_GRAD: Any = Tensor.requires_grad
_SEES_WRITES = vars(MasterWeight)["__torch_function__"]


@contextmanager
def as_plain_parameters() -> Iterator[None]:
    """Spares a stock optimizer's step a Python call in each op on a master."""
    cls: Any = MasterWeight
    try:
        cls.__torch_function__ = nn.Parameter.__torch_function__
        yield
    finally:
        cls.__torch_function__ = _SEES_WRITES


def is_in_place(name: str) -> bool:
    return (name[-1] == "_" and name[-2:] != "__" and name not in _NO_WRITES) or name in _OPERATORS


def written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a function of torch writes to. `nn.init` passes its own by name."""
    if kwargs.get("out") is not None:
        return _torch.tree_leaves(kwargs["out"])
    return _torch.tree_leaves(args[:1] or kwargs) if is_in_place(function.__name__) else []


def is_graphs_op(function: Any) -> bool:
    """A compiled graph first runs under a dispatch mode, which refuses a view's class."""
    return isinstance(function, _torch.OpOverload) and _torch.dispatch_mode_count() > 0


def aliases_made(function: Any, result: Any, of: Tensor) -> list[Tensor]:
    """The plain tensors in a function's result that show the values of `of`."""
    results = result if type(result) is tuple else [result]
    plain = [x for x in results if type(x) is Tensor and x.dtype is of.dtype]
    views = [x for x in plain if function.__name__ == "detach" or x._base is not None]
    return [x for x in views if _torch.is_alias_of(x, of)]


def _call_on_masters(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    found = (x._owner() for x in written_by(function, args, kwargs) if isinstance(x, MasterWeight))
    owners = [owner for owner in found if owner and not owner.is_stepping]
    for owner in owners:
        owner.before_use()
    if types == (MasterWeight,):
        with _torch.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            is_view = type(result) is Tensor and args and result._base is args[0]
    else:  # Another subclass has rules of its own.
        with as_plain_parameters():
            result, is_view = function(*args, **kwargs), False
    for owner in owners:
        owner.follow_write()
    viewed = args[0]._owner() if is_view and isinstance(args[0], MasterWeight) else None
    return MasterView.make(result, viewed) if viewed else result


_call_eagerly = _torch.disable_dynamo(_call_on_masters)


class _LikeTensor(type(Tensor)):  # type: ignore[misc]
    """`assert_close` compares two tensors only if one is an instance of the other's class."""

    def __instancecheck__(cls, x: Any) -> bool:
        has_no_rules = getattr(x, "__torch_function__", None) is nn.Parameter.__torch_function__
        return has_no_rules or type(x) is MasterWeight or issubclass(type(x), cls)


class View(Tensor, metaclass=_LikeTensor):
    """An alias of a weight or its master. It is copied, saved and printed as a plain tensor."""

    def _plain(self) -> Tensor:
        with _torch.DisableTorchFunctionSubclass(), _torch.disable_dispatch_modes():
            return Tensor.detach(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)

    @classmethod
    @_torch.disable_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_graphs_op(function):
            return cls._call(function, (), args, kwargs or {})
        return cls._see(function, types, args, kwargs or {})

    @classmethod
    def _see(cls, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def _call(cls, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls it as on plain tensors, so that any other subclass keeps its own rules."""
        if {*types} - {Tensor} != {cls}:
            plain, kwargs = _torch.tree_map_only(
                Tensor, lambda x: _without_class(x) if type(x) is cls else x, (args, kwargs)
            )
            result = function(*plain, **kwargs)
            return args[0] if args and result is plain[0] else result
        with _torch.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


def _without_class(view: Any) -> Tensor:
    with _torch.DisableTorchFunctionSubclass(), _torch.disable_dispatch_modes():
        return view.as_subclass(Tensor) if view.requires_grad else Tensor.detach(view)


class MasterView(View):  # type: ignore[metaclass]
    """A master's memory, as its `.data` or a state dict's entry."""

    _owner: weakref.ref[Owner]

    @classmethod
    def make(cls, alias: Tensor, owner: Owner) -> Tensor:
        """Turns a plain tensor that shares the master's version counter into one, in place."""
        alias.__class__ = cls
        vars(alias)["_owner"], owner.views[id(alias)] = weakref.ref(owner), alias
        return alias

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    @classmethod
    def _see(cls, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function.__name__ in _ABOUT_THE_TENSOR:
            with _torch.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs)
            if type(result) is not Tensor:  # as `.T` is
                return result
        views = [x for x in _torch.tree_leaves((args, kwargs)) if type(x) is cls]
        owners = [(x, owner) for x in views if (owner := x._owner()) and not owner.is_stepping]
        if not _only_slices(function, args):
            writes = written_by(function, args, kwargs)  # The whole master is then published.
            for view, owner in owners:
                owner.before_use(None if writes else view)
        if "lerp" in function.__name__ and cls in map(type, _torch.tree_leaves(args[:1])):
            args = _torch.tree_map_only(Tensor, _widened, args)  # It takes only one dtype.
        result = cls._call(function, types, args, kwargs)
        for view, owner in owners:
            owner.follow_write()
            for alias in aliases_made(function, result, view):
                cls.make(alias, owner)
        return result

    def _plain(self) -> Tensor:
        if owner := self._owner():
            owner.before_use(self)
        return super()._plain()


def _only_slices(function: Any, args: Any) -> bool:
    if function.__name__ != "__getitem__":
        return False
    indices = args[1] if type(args[1]) is tuple else args[1:]
    return all(type(index) in (int, slice) for index in indices)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize == 2 else tensor


_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
_NO_WRITES = {"requires_grad_", "share_memory_", "detach_"}
_ABOUT_THE_TENSOR = {
    *("__get__", "__set__", "__len__", "__hash__", "dim", "numel", "nelement", "size", "stride"),
    *("element_size", "is_contiguous", "is_floating_point", "is_complex", "storage_offset"),
}


def _refuse_backward(grad: Tensor) -> None:
    raise RuntimeError(
        "the loss depends on a master weight, which takes no part in backward. Compute it from "
        "model.parameters(), not from the optimizer's."
    )
