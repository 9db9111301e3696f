"""A 16-bit weight that tells when code starts to update it. Ops that only read it cost nothing.

An update that 16 bits round away leaves no trace in the values, so it is the writes that count. To
scale the weight by a number in place is an update, and so is a second write of any kind. The weight
sees its own in-place methods, and all that is done to its `.data` or `detach()`. Any other write,
as by `torch._foreach_*` or a compiled graph, shows afterwards in a version counter.
"""

from __future__ import annotations

import gc
import math
import weakref
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from .. import _torch
from ._master_weight import View, aliases_made, is_in_place, written_by
from ._weight import _as_plain, _weight_class, gradient_of, make_weight

_Call = Callable[..., Any]

watches: dict[int, _Watch] = {}  # by the weight's id

_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SCALINGS = ("mul", "imul", "rmul", "foreach_mul", "lerp", "foreach_lerp")
_NO_SLICES: Any = (1, ())
_CONVERSIONS = ("to", "type", "float", "double", "half", "bfloat16")


class _Watch:
    """What is known of one weight's writes.

    Attributes:
        counter: an empty tensor with the weight's version counter.
        version, address: the weight's, after the last write that was seen.
        allowed, spare: how many elements may be written before that is an update, at first and by
            now. A load may come in pieces.
        slices: the plain views of the weight, as of when it had that many users.
        converted: the latest conversion of its `.data`, which is no write if it is assigned.
        traced: a view that a compiled graph takes, and its version before that ran.
        is_paused: the writes are amp's own, or a load's.
    """

    def __init__(self, weight: Tensor, listener: Callable[[Tensor], None], allowed: float) -> None:
        self.weight: Any = weakref.ref(weight, partial(watches.pop, id(weight)))
        self.listener, self.allowed, self.spare, self.is_paused = listener, allowed, allowed, False
        self.slices: tuple[int, list[weakref.ref[Tensor]]] = _NO_SLICES
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.converted: Callable[[], Tensor | None] = lambda: None
        self.traced: tuple[Tensor, int] | None = None
        with torch.inference_mode(False):
            self.counter = torch.empty(0) if weight.is_inference() else Tensor.detach(weight)
            self.counter.data = self.counter.new_empty(0)
        self.version, self.address = self.counter._version, weight.data_ptr()

    def view(self, alias: Any, has_version: bool) -> Tensor:
        alias.__class__, self.views[id(alias)] = WatchedView, alias
        alias._watch, alias._has_version = self, has_version
        return alias

    def before_write(self, elements: int) -> None:
        self.spare -= 0 if self.is_paused else elements
        if self.spare < 0 or self.counter._version != self.version:
            self.tell()

    def tell(self) -> None:
        """The views of the weight go with it, if the listener gives it other memory."""
        weight = self.weight()
        if self.is_paused or watches.get(id(weight)) is not self:
            return
        old, views = _GET_DATA(weight), list(self.views.values())
        if weight._use_count() not in (1, self.slices[0]):
            _find_slices()
        views += [x for reference in self.slices[1] if (x := reference()) is not None]
        stop([weight])
        with torch.inference_mode(False), torch.no_grad():
            self.listener(weight)
            views = [x for x in views if x.dtype is old.dtype and _torch.is_alias_of(x, old)]
            if views and weight.stride() != old.stride():
                weight.data = weight.new_empty_strided(old.shape, old.stride()).copy_(weight)
            for view in views if weight.dtype is not old.dtype else ():
                start = view.storage_offset() - old.storage_offset() + weight.storage_offset()
                view.data = weight.as_strided(view.shape, view.stride(), start)
                view.__class__ = type(weight.detach())


def _find_slices() -> None:
    """A view of a weight itself, such as `weight[0]`, is plain. One scan serves every watch."""
    for watch in list(watches.values()):
        watch.slices = (1 if (weight := watch.weight()) is None else weight._use_count()), []
    for x in gc.get_objects():
        if type(x) is Tensor and (its_watch := watches.get(id(x._base))):
            its_watch.slices[1].append(weakref.ref(x))


class Exact(type(nn.Parameter)):  # type: ignore[misc]
    """In torch 2.4 a parameter of any tensor subclass passes for every kind of `Parameter`."""

    __instancecheck__ = type.__instancecheck__


class _SeesWrites:
    """Has each in-place method of a tensor."""

    __slots__ = ()


class WatchedWeight(_SeesWrites, nn.Parameter, metaclass=Exact):
    """Its copies are plain, as is what a library makes with `type(weight)(data)`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)

    __deepcopy__ = _as_plain("__deepcopy__")
    __reduce_ex__ = _as_plain("__reduce_ex__")
    __repr__: Any = _as_plain("__repr__")

    def detach(self) -> Tensor:
        """The result has a version counter of its own, or DDP's first broadcast would count."""
        if torch.compiler.is_dynamo_compiling() or _is_transforming():
            return Tensor.detach(self)
        return _view_of(self, _GET_DATA(self), has_version=True)

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return Tensor.detach(self)
        return _view_of(self, super().data, has_version=False)

    @data.setter
    @_torch.disable_dynamo
    def data(self, value: Tensor) -> None:
        watch = _watch_of(self)
        is_like = (value.shape, value.device) == (self.shape, self.device)
        if watch and is_like and value is not watch.converted():
            if value.element_size() > self.element_size():
                watch.tell()
            elif value.dtype is self.dtype and not _torch.is_alias_of(value, self):
                watch.before_write(self.numel())
        SET_DATA(self, value)
        if watch:
            watch.address = self.data_ptr()


def _seeing_writes(method: _Call) -> _Call:
    return _torch.disable_dynamo(wraps(method)(lambda *args, **kwargs: _call(method, args, kwargs)))


for _name in filter(is_in_place, dir(Tensor)):
    setattr(_SeesWrites, _name, _seeing_writes(getattr(Tensor, _name)))


class WatchedView(View):  # type: ignore[metaclass]
    """A watched weight's memory, as its `.data`, a state dict's entry or a slice of those."""

    _watch: _Watch
    _has_version: bool  # In torch, a write to it would show in the weight's version.

    @classmethod
    def _see(cls, function: _Call, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, first = _call(function, args, kwargs, types), args[0] if args else None
        if type(first) is not cls:
            return result
        watch, is_data = first._watch, function == _GET_DATA
        with _torch.DisableTorchFunctionSubclass():
            if _torch.is_compiler_at_work():
                watch.traced = watch.traced or (first, first._version)
            elif function.__name__ in _CONVERSIONS and isinstance(result, Tensor):
                watch.converted = weakref.ref(result)
            for alias in [result] if is_data else aliases_made(function, result, first):
                watch.view(alias, first._has_version and not is_data)
        return result


CLASSES = WatchedWeight, _weight_class(WatchedWeight), WatchedView


def watch(weight: Tensor, listener: Callable[[Tensor], None], needs_scaling: bool) -> None:
    """`listener` gets the weight, which is then no longer watched, and may give it other memory.

    With `needs_scaling`, writes that the weight sees are no update until it has been scaled.
    """
    if not is_watched(weight):
        watches[id(weight)] = _Watch(
            weight, listener, math.inf if needs_scaling else weight.numel()
        )
        _set_class(weight, WatchedWeight)
    watches[id(weight)].listener = listener


def is_watched(weight: Tensor) -> bool:
    return id(weight) in watches


def weights() -> list[Tensor]:
    return [weight for x in list(watches.values()) if (weight := x.weight()) is not None]


def stop(weights: Iterable[Tensor] | None = None) -> None:
    """Of these weights, or of all."""
    for key in list(watches) if weights is None else map(id, weights):
        if watch := watches.pop(key, None):
            _set_class(watch.weight(), nn.Parameter)
            for view in list(watch.views.values()):
                del view._watch, view._has_version
                view.__class__ = Tensor


def look_for_writes() -> None:
    """For those that no weight has seen. Each was rounded, and the next one need not be."""
    if torch.compiler.is_compiling():
        return
    for watch in list(watches.values()):
        weight, traced, watch.slices = watch.weight(), watch.traced, _NO_SLICES
        if watch.counter._version != watch.version or (traced and traced[0]._version != traced[1]):
            watch.tell()
        elif weight is not None and weight.data_ptr() != watch.address:
            watch.address = weight.data_ptr()  # The compiler may hide an assignment to `.data`.
            watch.before_write(weight.numel())


@contextmanager
def unwatched(tensors: Iterable[Any]) -> Iterator[None]:
    """For a load, a conversion or the rounding of a master, which is no update."""
    paused = list(filter(None, map(watches.get, map(id, tensors)))) if watches else []
    before = [(x.is_paused, x.counter._version - x.version) for x in paused]
    try:
        for watch in paused:
            watch.is_paused = True
        yield
    finally:
        for watch, (was_paused, unseen) in zip(paused, before):
            watch.is_paused, watch.version = was_paused, watch.counter._version - unseen


def forget_writes(weight: Tensor) -> None:
    """It has been loaded anew."""
    if watch := watches.get(id(weight)):
        watch.spare = watch.allowed


def _set_class(weight: Any, cls: type) -> None:
    weight.__class__ = cls
    if gradient_of(weight) is not None:
        make_weight(weight)


def _is_transforming() -> bool:
    return bool(_torch.are_functorch_transforms_active() or _torch.is_jit_tracing())


def _view_of(weight: Tensor, alias: Tensor, has_version: bool) -> Tensor:
    """The compiler's dispatch modes read `.data`, and refuse a class that they do not know."""
    is_below_dispatch = _torch.is_key_excluded(_torch.DispatchKey.PythonTLSSnapshot)
    watch = watches.get(id(weight)) if type(alias) is Tensor and not is_below_dispatch else None
    return alias if watch is None else watch.view(alias, has_version)


def _watch_of(tensor: Any) -> _Watch | None:
    """A view is none of its weight's once that has been assigned other memory."""
    watch = tensor._watch if type(tensor) is WatchedView else watches.get(id(tensor))
    weight = None if watch is None else watch.weight()
    is_live = weight is not None and (weight is tensor or _torch.is_alias_of(tensor, weight))
    return watch if is_live else None


def _call(func: _Call, args: Any, kwargs: dict[str, Any], types: Any = ()) -> Any:
    """Calls a function of torch, which may write to watched weights or start an average of them."""
    with _torch.DisableTorchFunctionSubclass():
        if func.__name__.strip("_") in _SCALINGS and _has_number((args[1:], kwargs)):
            for watch in filter(None, map(_watch_of, _torch.tree_leaves(args[:1]))):
                watch.spare = 0
        written = [(x, w, x.numel()) for x in written_by(func, args, kwargs) if (w := _watch_of(x))]
    for _, watch, elements in written:
        watch.before_write(elements)
    result = WatchedView._call(func, () if written else types, args, kwargs)
    for tensor, watch, _ in written:
        if type(tensor) is WatchedView and tensor._has_version:
            torch.autograd.graph.increment_version(watch.counter)
        watch.version = watch.counter._version
    return result


def _has_number(operands: Any) -> bool:
    return any(not isinstance(x, Tensor) or not x.dim() for x in _torch.tree_leaves(operands))
