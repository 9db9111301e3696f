"""A 16-bit weight that tells of the first write to it, before that write is made.

An update that 16 bits round away leaves no trace afterwards, so it has to be seen as it comes.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch
from ..weights._master import Separate, master_of
from ..weights._weight import gradient_of, make_weight
from . import _frames
from ._copies import SET_DATA, Exact
from ._nested import leaves, map_leaves

_Call = Callable[..., Any]

_listeners = WeakIdKeyDictionary()  # by weight
_views = WeakIdKeyDictionary()  # weak references to each weight's, from the oldest on
_traced = WeakIdKeyDictionary()  # the version of each weight that the compiler has looked at

_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_WRITES = {
    *(name for name in (*dir(Tensor), *dir(torch)) if name[-1] == "_" and name[-2:] != "__"),
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"),
} - {"requires_grad_", "share_memory_", "detach_"}


class Watched(Tensor):
    @classmethod
    def __torch_function__(cls, func: _Call, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return _call_uncompiled(func, types, args, kwargs or {})
        if func == _GET_DATA or _written_by(func, args, kwargs or {}):
            return _call_eagerly(func, types, args, kwargs or {})
        with _torch.DisableTorchFunction():
            return func(*args, **kwargs or {})


class WatchedWeight(Watched, nn.Parameter, metaclass=Exact):
    """Its copies are plain, as is what a library makes with `type(weight)(data)`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with unwatched([self]):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with unwatched([self]):
            return self.__reduce_ex__(protocol)


class _Origin(NamedTuple):
    weight: Tensor
    func: _Call
    args: Any
    kwargs: dict[str, Any]


class WatchedView(Watched):
    """A watched weight's memory, as its `.data`, a state dict's entry or a slice."""

    _origin: _Origin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_plain(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __format__(self, spec: str) -> str:
        return format(_plain(self), spec)


def watch(weight: Tensor, listener: Callable[[Tensor], None]) -> None:
    """`listener` gets the weight, which is then no longer watched, and may give it other memory."""
    _listeners[weight] = listener
    _set_class(weight, WatchedWeight)


def is_watched(weight: Tensor) -> bool:
    return weight in _listeners


def stop(weights: Iterable[Tensor] | None = None) -> None:
    """Of these weights, or of all."""
    for weight in list(_listeners.keys()) if weights is None else weights:
        if _listeners.pop(weight, None) is not None:
            _traced.pop(weight, None)
            _set_class(weight, nn.Parameter)
            for view in _views_of(weight):
                del view._origin
                view.__class__ = Tensor  # type: ignore[assignment]
            _views.pop(weight, None)


def look_for_compiled_writes() -> None:
    """The compiler hides a `torch._foreach_*` write from a subclass, so that is seen afterwards."""
    if _traced:
        with _torch.DisableTorchFunctionSubclass():
            written = [x for x, version in _traced.items() if x._version != version]
        for weight in written:
            _tell_listener(weight)


@contextmanager
def unwatched(tensors: Iterable[Any]) -> Iterator[None]:
    """For a load or a conversion, which is no update."""
    classes = [(x, type(x)) for x in tensors if isinstance(x, WatchedWeight)]
    try:
        for weight, _ in classes:
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
        yield
    finally:
        for weight, cls in classes:
            _pass_over_writes(weight)
            weight.__class__ = cls


def _pass_over_writes(weight: Tensor) -> None:
    if weight in _traced:
        _traced[weight] = weight._version


def _set_class(weight: Any, cls: type) -> None:
    weight.__class__ = cls
    if gradient_of(weight) is not None:
        make_weight(weight)


def _written_by(func: _Call, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if kwargs.get("out") is not None:
        return [kwargs["out"]]
    return list(args[:1]) if func.__name__ in _WRITES or func == SET_DATA else []


def _call(func: _Call, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = _written_by(func, args, kwargs)
    is_publishing = func is Tensor.copy_ and _is_from_master(*args)
    if not is_publishing and (written or types != (WatchedWeight,)):
        weights = [_weight_of(x) for x in leaves(written) if isinstance(x, Watched)]
        for weight in weights:
            _tell_listener(weight)
        if weights:
            return func(*args, **kwargs)
        if not all(issubclass(x, Watched) or x in (Tensor, nn.Parameter) for x in types):
            # Another subclass has rules of its own.
            return func(*map_leaves(_plain, args), **map_leaves(_plain, kwargs))
    with _torch.DisableTorchFunctionSubclass():
        result = func(*args, **kwargs)
        first = args[0] if args else None
        if not isinstance(first, Watched):
            return result
        if is_publishing:
            _pass_over_writes(_weight_of(first))
        elif _torch.is_compiler_at_work() and isinstance(first, WatchedWeight):
            _traced.setdefault(first, first._version)
        elif type(result) is Tensor and _is_view(result, first):
            result.__class__ = WatchedView
            weight = _weight_of(first)
            vars(result)["_origin"] = _Origin(weight, func, args, kwargs)
            _views[weight] = list(map(weakref.ref, [*_views_of(weight), result]))
    return result


_call_uncompiled = _frames.under(None, _call)
_call_eagerly = _torch.disable_dynamo(_call)  # which breaks the graph
_torch.skip_frames_of(Watched.__torch_function__)


def _is_view(result: Tensor, of: Tensor) -> bool:
    return result.dtype is of.dtype and _torch.is_alias_of(result, of)


def _weight_of(tensor: Tensor) -> Tensor:
    return tensor._origin.weight if isinstance(tensor, WatchedView) else tensor


def _is_from_master(target: Tensor, source: Any = None, *_: Any) -> bool:
    """A state dict's master is rounded into its weight, whether or not it was written to."""
    master = master_of(_weight_of(target))
    if not isinstance(master, Separate) or type(source) is not Tensor:
        return False
    return bool(_torch.is_alias_of(source, master.values))


def _views_of(weight: Tensor) -> list[WatchedView]:
    return [view for reference in _views.get(weight, ()) if (view := reference()) is not None]


def _tell_listener(weight: Tensor) -> None:
    """The views that share the weight's memory go with it, if it is given other memory."""
    listener = _listeners.get(weight)
    if listener is None:
        return
    with _torch.DisableTorchFunctionSubclass():
        views = [(x, x._origin) for x in _views_of(weight) if _torch.is_alias_of(x, weight)]
    stop([weight])
    with torch.inference_mode(False), torch.no_grad():
        listener(weight)
        for view, (_, func, args, kwargs) in views:
            view.data = renewed = func(*args, **kwargs)
            view.__class__ = type(renewed)


def _plain(value: Any) -> Any:
    if not isinstance(value, Watched):
        return value
    with _torch.DisableTorchFunctionSubclass():
        return value.as_subclass(Tensor)
