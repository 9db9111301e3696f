"""Methods that amp sets on each module, to follow its saves, loads, conversions and copies.

torch has no hook for a conversion or a copy. It walks a model from the top for each of the four, so
a module that was added after `initialize` gets the methods from its parent, just in time.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import contextmanager
from itertools import chain
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from .. import _torch
from ..combine._flat import standalone
from ..optimizers._storage import HALVES
from ..weights import _watched
from ..weights._master import InOptimizer, master_of, separates_of
from ..weights._masters import publish
from . import _calls, _copies
from ._mixed import WIDE
from ._state_dict import load_masters, narrowed, own_tensors, rewrite_entries

before_module_forward = _calls.before_module_forward  # Stored models have it as a hook.

_installed: weakref.WeakKeyDictionary[nn.Module, Overrides] = weakref.WeakKeyDictionary()


class Overrides:
    """Those of a module that is not cast.

    Attributes:
        keeps_fp32: a conversion to 16 bits leaves the module's tensors alone.
        is_copy: the module is a copy that has not been given to `initialize`.
    """

    keeps_fp32 = False
    is_copy = False

    def __init__(self, module: nn.Module | None) -> None:
        if module is not None:
            self._module: Any = weakref.ref(module)
            methods, attributes = self._methods(), vars(module)
            self._replaced = {name: attributes[name] for name in methods if name in attributes}
            attributes.update(methods)

    @classmethod
    def put_on(cls, module: nn.Module) -> Overrides:
        found = _installed.get(module)
        if not isinstance(found, cls):
            if found is not None:
                found.remove()
            found = _installed[module] = cls(module)
        return found

    def remove(self) -> None:
        attributes = vars(self._module())
        attributes.update(self._replaced)
        for name in self._methods().keys() - self._replaced.keys():
            attributes.pop(name, None)
        _calls.take_off(self._module())

    def save(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._original("_save_to_state_dict")(state, prefix, keep_vars)
        rewrite_entries(self._module(), state, prefix, widen=isinstance(self, CastOverrides))

    def load(self, *args: Any, **kwargs: Any) -> None:
        with _keeping_parameters():
            self._original("_load_from_state_dict")(*args, **kwargs)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        with _keeping_parameters():
            return self._original("_apply")(*args, **kwargs)

    def state(self) -> Any:
        state = self._original("__getstate__")()
        if isinstance(state, dict):
            ours, calls = self._methods(), state.get("_amp_calls")
            state = {name: x for name, x in _calls.without_calls(state).items() if name not in ours}
            state.update(self._replaced)
            if isinstance(calls, _calls.Autocast):
                state["_amp_copied"] = _BeingCopiedAtO1(self._module(), calls)
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Overrides:
        """For a module that copies its `__dict__` itself, as a parametrized one does."""
        twin = copy.deepcopy(self._module(), memo)
        result = _installed[twin] = type(self)(twin)
        result.keeps_fp32, result.is_copy = self.keeps_fp32, isinstance(self, CastOverrides)
        result._replaced = copy.deepcopy(self._replaced, memo)
        return result

    def __reduce__(self) -> Any:
        """For a traced module, which pickles its `__dict__` but restores no methods from it."""
        return type(self), (None,)

    def _methods(self) -> dict[str, Callable[..., Any]]:
        return {
            "_save_to_state_dict": self.save,
            "_load_from_state_dict": self.load,
            "_apply": self.apply,
            "__getstate__": self.state,
        }

    def _original(self, name: str) -> Callable[..., Any]:
        module = self._module()
        for child in module.children():
            self.put_on(child)
        return self._replaced.get(name) or getattr(type(module), name).__get__(module)


class CastOverrides(Overrides):
    """Those of a module of a cast model."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Overrides:
        _widen_copies(copy.deepcopy(_weights_to_copy(self._module()), memo))
        return super().__deepcopy__(memo)

    def save(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super().save(state, prefix, keep_vars)
        for name, weight in self._module()._parameters.items():
            # Its entry must take the model's in a `lerp_`, and with narrow state that is 16-bit.
            if prefix + name in state and not getattr(weight, "_follows_halves", False):
                state[prefix + name] = _copies.plain(state[prefix + name])

    def remove(self) -> None:
        super().remove()
        hooks = self._module()._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is before_module_forward]:
            del hooks[key]

    def load(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """`assign=True` copies too, so that the optimizer and the masters keep their weights."""
        if not prefix:  # An average of checkpoints needs no step and no forward pass.
            _watched.look_for_writes()
        metadata = {**metadata, "assign_to_params_buffers": False}
        with _watched.unwatched(self._module()._parameters.values()):
            with _keeping_parameters():
                self._original("_load_from_state_dict")(state, prefix, metadata, *rest)
            load_masters(self._module(), state, prefix)

    def apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """`float()`, `half()`, `to()` and their like, which lose no bit that amp keeps."""
        tensors = [tensor for _, tensor in own_tensors(self._module())]
        separates = separates_of(tensors)
        for separate in separates:
            separate.catch_up()
        kept = tensors if self.keeps_fp32 else _wide_buffers(self._module())
        for weight in tensors:
            if isinstance(weight, _copies.CopiedWeight):
                weight.computes_in = convert(weight.new_empty(0, dtype=weight.computes_in)).dtype
                kept = [*kept, weight]
        precise_values = [
            (master, master.read())
            for weight in tensors
            if (master := master_of(weight)) and master not in separates
            if convert(weight.new_empty(0)).dtype != weight.dtype
        ]
        with _watched.unwatched(tensors):
            with _keeping_parameters():
                result = self._original("_apply")(_sparing(kept, convert), *args, **kwargs)
            publish(separates)
            for master, values in precise_values:
                master.write(values)
        return result

    def state(self) -> Any:
        module = self._module()
        publish(separates_of(chain(module.parameters(), module.buffers())))
        state = super().state()
        if isinstance(state, dict):
            equip = _Rebuilt(_equip_copy, module, self.keeps_fp32, [], *_to_copy(module))
            state["_amp_copied"] = equip, state.get("_amp_copied")
        return state


def remove_all() -> list[nn.Module]:
    """Returns the modules that had them. A copy keeps them, and carries on alone."""
    modules = [module for module, overrides in _installed.items() if not overrides.is_copy]
    for module in modules:
        _installed.pop(module).remove()
    return modules


def take_off_copy(module: nn.Module) -> bool:
    """Returns whether the module was a copy. If so, it is now ready for `initialize`."""
    is_copy = module in _installed and _installed[module].is_copy
    if is_copy:
        _installed.pop(module).remove()
    return is_copy


class _Rebuilt:
    """Stands in a module's state to give the copy what it needs, and becomes None there."""

    def __init__(self, equip: Callable[..., None], *arguments: Any) -> None:
        self._recipe = equip, arguments

    def __reduce__(self) -> Any:
        return self._recipe


class _BeingCopiedAtO1:
    """A deep copy has the model's casts. A file has plain torch, and loads without this package."""

    def __init__(self, module: nn.Module, calls: _calls.Autocast) -> None:
        self._module, self._calls = module, calls

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        twin = copy.deepcopy(self._module, memo)
        Overrides.put_on(twin)
        _calls.put_on(twin, self._calls)

    def __reduce__(self) -> Any:
        return bool, ()


def _to_copy(module: nn.Module) -> tuple[Any, ...]:
    calls = _calls.calls_of(module)
    holds_wide = calls.holds_wide if isinstance(calls, _calls.Cast) else None
    cast = [tensor for _, tensor in own_tensors(module) if tensor in narrowed]
    return cast, holds_wide, _weights_to_copy(module)


def _weights_to_copy(module: nn.Module) -> list[Any]:
    """Each weight that a copy holds in fp32: all but a frozen one that came in 16 bits."""
    found: list[Any] = []
    for weight in module._parameters.values():
        if isinstance(weight, _copies.CopiedWeight):
            found.append((weight, None, weight.computes_in, weight._follows_halves, type(weight)))
        elif weight is not None and weight.dtype in HALVES:
            if master := master_of(weight):
                values = standalone(master.read())
                found.append((weight, values, weight.dtype, isinstance(master, InOptimizer)))
            elif weight.requires_grad or weight in narrowed:
                found.append((weight, None, weight.dtype, False))
    return found


def _widen_copies(weights: Iterable[Any]) -> None:
    for arguments in weights:
        _copies.widen(*arguments)


def _equip_copy(
    module: nn.Module,
    keeps_fp32: bool,
    _unused: list[Tensor],
    cast: list[Tensor],
    holds_wide: bool | None = True,
    weights: Iterable[Any] = (),
) -> None:
    """`module` has no state yet. Stored models name this function, some with four arguments."""
    overrides = _installed[module] = CastOverrides(module)
    overrides.keeps_fp32, overrides.is_copy = keeps_fp32, True
    if holds_wide is not None:
        _calls.put_on(module, _calls.Cast(holds_wide=holds_wide, is_copy=True))
    narrowed.update((tensor, True) for tensor in cast)
    _widen_copies(weights)


def _wide_buffers(module: nn.Module) -> list[Tensor]:
    """Those that a conversion to 16 bits leaves alone, as `initialize` did."""
    if isinstance(module, _torch.BatchNorm) or not isinstance(_calls.calls_of(module), _calls.Cast):
        return []
    return [x for x in module._buffers.values() if x is not None and x.dtype in WIDE]


def _sparing(kept: list[Tensor], convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`convert`, but it leaves these tensors and their gradients in full precision."""
    ids = {*map(id, kept), *(id(x.grad) for x in kept if x.requires_grad and x.is_leaf)}

    def sparing(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if id(tensor) in ids and tensor.is_floating_point() and result.element_size() < 4:
            return tensor.to(result.device)
        return result

    return sparing if kept else convert


@contextmanager
def _keeping_parameters() -> Iterator[None]:
    """Switches off torch's modes that replace a parameter's object or swap its contents."""
    future = torch.__future__
    swaps = future.get_swap_module_params_on_conversion()
    overwrites = future.get_overwrite_module_params_on_conversion()
    try:
        future.set_swap_module_params_on_conversion(False)
        future.set_overwrite_module_params_on_conversion(False)
        yield
    finally:
        future.set_swap_module_params_on_conversion(swaps)
        future.set_overwrite_module_params_on_conversion(overwrites)
