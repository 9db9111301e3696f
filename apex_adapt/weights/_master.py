"""The one record of a 16-bit weight's low bits: beside it, on the host, or in an optimizer.

A write to a weight may leave no trace, so its master *adopts* each element that is not the rounded
master. A write to a master is *published*: rounded into the weight.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Iterable

import torch
from torch import Tensor

from .. import _torch
from ..combine._flat import standalone
from ._master_weight import MasterView, MasterWeight
from ._watched import unwatched
from ._weight import make_weight

_masters: dict[int, Master] = {}  # by the weight's id, and a separate one also by its parameter's

unsettled: weakref.WeakSet[Separate] = weakref.WeakSet()
"""The separate masters that a script may have written to without a trace, or that are temporary."""


class Master(ABC):
    """Making one replaces the weight's record."""

    changes = 0
    """How many records have come or gone, for telling whether a list of them still holds."""

    def __init__(self, weight: Tensor, *aliases: Tensor) -> None:
        drop_master(weight)
        Master.changes += 1
        self._keys = tuple(map(id, (weight, *aliases)))
        self.weight = weakref.ref(weight, partial(_forget, _masters, self._keys))
        _masters.update(dict.fromkeys(self._keys, self))

    @abstractmethod
    def read(self) -> Tensor:
        """The weight at full precision, on its device. It is not to be written to."""

    @abstractmethod
    def write(self, value: Tensor) -> None:
        """Gives the weight this value, and keeps its low bits."""

    @abstractmethod
    def low_bits(self) -> Tensor | None:
        """What ranks with equal weights must also have in common, to be written to in place."""

    def release(self) -> None:
        _forget(_masters, self._keys)
        Master.changes += 1


class OnHost(Master):
    """That of a weight which no optimizer updates. It takes none of an accelerator's memory."""

    def __init__(self, weight: Tensor, values: Tensor) -> None:
        super().__init__(weight)
        self._values, self._dtype = values.detach().cpu(), weight.dtype

    def read(self) -> Tensor:
        weight: Any = self.weight()
        return _with_low_bits(weight.detach(), self._values.to(weight.device), self._dtype)

    def write(self, value: Tensor) -> None:
        weight: Any = self.weight()
        self._values = value.detach().to("cpu", _wide(value.dtype), copy=True)
        self._dtype = weight.dtype
        weight.detach().copy_(value.detach())

    def low_bits(self) -> None:
        """They are evened out once the weight is in an optimizer."""


class InOptimizer(Master):
    """The remainder that an optimizer with narrow storage keeps in its state."""

    def __init__(self, weight: Tensor, optimizer: Any) -> None:
        super().__init__(weight)
        self.optimizer = weakref.ref(optimizer)

    def read(self) -> Tensor:
        weight: Any = self.weight()
        optimizer = self.optimizer()
        return weight.detach() if optimizer is None else optimizer.fp32_weight(weight)

    def write(self, value: Tensor) -> None:
        weight: Any = self.weight()
        if optimizer := self.optimizer():
            optimizer.set_fp32_weight(weight, value.detach().to(weight.device, torch.float32))
        else:
            weight.detach().copy_(value.detach())

    def low_bits(self) -> Tensor | None:
        optimizer = self.optimizer()
        return optimizer and optimizer._remainder_of(self.weight())


class Separate(Master):
    """A full-precision tensor beside the weight, which an optimizer or a state dict holds.

    Attributes:
        param: that tensor. Our own ops write through aliases, so its version counts only others'.
        counter: an empty plain tensor with the same version counter, which is quicker to read.
        version, dtype: its version and the weight's dtype, when the weight last matched it.
        is_temporary: it exists for a state dict's sake, and no optimizer knows of it.
        is_stepping: a stock optimizer is writing to it, and the weight will follow afterwards.
        views: the aliases of it that a script holds, by their ids.
    """

    def __init__(
        self, weight: Tensor, values: Tensor | None = None, temporary: bool = False
    ) -> None:
        """It starts from `values`, or from all that is known of the weight."""
        former = master_of(weight)
        values = (precise_value(weight) if values is None else values).data
        with torch.inference_mode(False):  # An inference tensor has no version counter.
            self.param = MasterWeight(values.to(_wide(values.dtype), copy=values.is_inference()))
            self.counter = self.values
            self.counter.data = self.counter.new_empty(0)
        super().__init__(weight, self.param)
        self.param.attach(self)
        self.version, self.dtype = self.counter._version, weight.dtype
        self.is_temporary, self.is_stepping = True, False
        self._loaded: Tensor | None = None
        self._has_low_bits = former is not None
        self._base: Tensor | None = None  # the weight as it was, while `watch` lasts
        self.views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._free_views = weakref.finalize(self, _make_plain, self.views)
        self._free_views.atexit = False
        if temporary:
            unsettled.add(self)
        else:
            self.make_lasting()

    def make_lasting(self) -> None:
        self.is_temporary = False
        make_weight(self._weight()).widen(self.param.dtype)

    @property
    def values(self) -> Tensor:
        """The master as a plain tensor, with no catching up."""
        with _torch.DisableTorchFunctionSubclass():
            return Tensor.detach(self.param)

    def read(self) -> Tensor:
        self.catch_up()
        return self.values.to(self._weight().device)

    def write(self, value: Tensor) -> None:
        value, loaded, self._loaded = value.detach().to(self.values, copy=True), self._loaded, None
        self.publish()
        if loaded is not None and loaded.shape == value.shape:
            value = _with_low_bits(value, loaded.to(value), self.dtype)
        self.values.copy_(value)
        self.follow_write()

    def take_low_bits(self, values: Tensor) -> None:
        """From another master, wherever the weight is its rounding, or next loads as that."""
        if values.shape == self.param.shape:
            self.catch_up()
            master, wide = self.values.data, values.to(self.param)
            is_same = wide.to(self.dtype) == master.to(self.dtype)
            master.copy_(wide.where(is_same, master))
            self._loaded = None if is_same.all() else values

    def low_bits(self) -> Tensor:
        self.catch_up()
        return self.values.data

    def release(self) -> None:
        super().release()
        self.param.attach(None)
        self._free_views()
        unsettled.discard(self)

    def catch_up(self) -> None:
        """Makes the master current, whichever side was written to."""
        weight = self.weight()
        self.publish(keeps_watching=True)
        if weight is not None and self._base is None:
            master = self.values.data
            weight = weight.detach().to(master.device)
            with _torch.DisableAutocast():
                master.copy_(master.where(master.to(weight.dtype) == weight, weight))

    def before_use(self, view: Tensor | None = None) -> None:
        """`catch_up`, unless all that `view` shows is current. Off the host, to ask is a sync."""
        weight = self.weight()
        if weight is not None and not _torch.is_compiler_at_work():
            with _torch.DisableFuncTorch():
                if view is None or not self._is_current(weight, view):
                    self.catch_up()

    def _is_current(self, weight: Tensor, view: Tensor) -> bool:
        with _torch.DisableTorchFunctionSubclass():
            master, weight = self.values, Tensor.detach(weight)
            is_like = (weight.shape, weight.stride()) == (master.shape, master.stride())
            if not (is_like and weight.is_cpu and view.is_cpu and weight.dtype is self.dtype):
                return False
            # An entry of a flat buffer has a storage of its own, so offsets do not compare.
            start = (view.data_ptr() - master.data_ptr()) // master.element_size()
            if self.counter._version != self.version or not 0 <= start < master.numel():
                return False
            shown = weight.as_strided(view.shape, view.stride(), weight.storage_offset() + start)
            return shown.equal(Tensor.detach(view).to(weight.dtype))

    def follow_write(self) -> None:
        """Comes after a write that `catch_up` came before."""
        if self.counter._version != self.version:
            self.publish(keeps_watching=True)

    def publish(self, keeps_watching: bool = False) -> None:
        """Rounds the master into the weight, if it may have been written to."""
        weight = self.weight()
        if weight is None:
            return
        is_written = self.counter._version != self.version
        with unwatched([weight]):
            if weight.dtype is not self.dtype or weight.shape != self.param.shape:
                self._follow_conversion(weight, is_written)
            elif self._base is not None:
                # Either side may have been written to. The weight wins wherever it has changed,
                # unless both have moved together, as in the replay of a captured step.
                master, now = self.values.data, weight.detach().to(self.param.device)
                stays = (now == self._base.to(now.device)) | (now == master.to(now.dtype))
                master.copy_(master.where(stays, now))
                (weight.detach() if is_written else weight.data).copy_(master)
            elif is_written:
                weight.detach().copy_(self.values)
        self._has_low_bits |= is_written or self._base is not None
        self.mark_equal(keeps_watching)

    def mark_equal(self, keeps_watching: bool = False) -> None:
        """The weight is the rounded master, but for what is still to be adopted."""
        self.version, self.dtype = self.counter._version, self._weight().dtype
        if self._base is not None and keeps_watching:
            self.watch()
        elif self._base is not None:
            self._base = None
            if not self.is_temporary:
                unsettled.discard(self)

    def watch(self) -> None:
        """Comes before the master is handed out in a form whose writes may leave no trace."""
        self._base = self._weight().detach().clone()
        unsettled.add(self)

    def entry(self) -> Tensor:
        """The master as a state dict's entry, which a collective may write to without a trace."""
        self.catch_up()
        self.watch()
        return MasterView.make(standalone(self.values), self)

    def retire_if_unused(self) -> None:
        """A temporary master leaves the device once no state dict shows it."""
        weight = self.weight()
        if self.is_temporary and weight is not None and not self.views:
            if self._has_low_bits and not torch.equal(self.read(), weight.to(self.param.dtype)):
                OnHost(weight, self.values)
            else:
                self.release()

    def _weight(self) -> Tensor:
        weight = self.weight()
        assert weight is not None
        return weight

    def _follow_conversion(self, weight: Tensor, is_written: bool) -> None:
        """The weight has another dtype or shape. An unchanged element keeps its low bits."""
        master = self.values
        if master.shape != weight.shape:
            self.param.data = _with_low_bits(weight.detach().to(master.device), master, self.dtype)
        elif not is_written:
            master.copy_(_with_low_bits(weight.detach().to(master.device), master, self.dtype))
        weight.detach().copy_(self.values)


def _make_plain(views: weakref.WeakValueDictionary[int, Tensor]) -> None:
    """They no longer show any weight."""
    for view in list(views.values()):
        if type(view) is MasterView:
            del view._owner
            view.__class__ = Tensor  # type: ignore[assignment]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _with_low_bits(weight: Tensor, master: Tensor, rounded_to: torch.dtype) -> Tensor:
    """A copy of `weight`, with `master` wherever the weight is its rounding to that dtype."""
    result = weight.to(master.dtype, copy=True)
    if weight.dim() == master.dim():
        common = tuple(slice(min(sizes)) for sizes in zip(weight.shape, master.shape))
        is_same = master[common].to(rounded_to).to(weight.dtype) == weight[common]
        result[common] = master[common].where(is_same, result[common])
    return result


def _forget(masters: dict[int, Master], keys: Iterable[int], _: object = None) -> None:
    for key in keys:
        masters.pop(key, None)


def master_of(tensor: Tensor | None) -> Master | None:
    """The record of a weight, or of the parameter that stands for one in an optimizer."""
    return _masters.get(id(tensor))


def separate_of(tensor: Tensor | None) -> Separate | None:
    """The same, if it is a separate master that optimizers are to hold."""
    master = _masters.get(id(tensor))
    return master if isinstance(master, Separate) and not master.is_temporary else None


def separates_of(tensors: Iterable[Tensor | None]) -> list[Separate]:
    """The separate masters among these tensors' records, temporary ones included."""
    return [x for x in dict.fromkeys(map(_masters.get, map(id, tensors))) if type(x) is Separate]


def separates() -> list[Separate]:
    return [x for x in dict.fromkeys(list(_masters.values())) if isinstance(x, Separate)]


def weights_of(params: Iterable[Tensor]) -> list[Any]:
    """An optimizer's parameters, with the model's weight in place of each master."""
    return [master.weight() if (master := _masters.get(id(x))) else x for x in params]


def make_separate(weight: Tensor) -> Separate:
    master = master_of(weight)
    if not isinstance(master, Separate):
        return Separate(weight)
    master.make_lasting()
    return master


def precise_value(weight: Tensor) -> Tensor:
    master = master_of(weight)
    return weight.detach() if master is None else master.read()


def low_bits_of(weights: Iterable[Tensor]) -> list[Tensor]:
    found = (master.low_bits() for master in map(master_of, weights) if master)
    return [tensor for tensor in found if tensor is not None]


def drop_master(weight: Tensor) -> None:
    if master := master_of(weight):
        master.release()


def drop_all_masters() -> None:
    for master in list(_masters.values()):
        master.release()
