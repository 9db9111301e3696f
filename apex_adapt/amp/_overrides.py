"""Methods that amp sets on each module, to follow its saves, loads, conversions and copies.

torch has no hook for a conversion or a copy. It walks a model from the top for each of the four, so
a module that was added after `initialize` gets the methods from its parent, just in time.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import contextmanager
from itertools import chain
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from ..dispatch._walk import has_plain_storage
from ..gradients._masters import Masters, link_of, links_of, publish
from . import _compiler
from ._copies import Copy
from ._forward import prepare_forward
from ._precise import PreciseTensor, can_mark, is_precise, mark
from ._state_dict import keeper_of, load_masters, narrowed, own_tensors, rewrite_entries
from ._temporary import any_links_of

_installed: weakref.WeakKeyDictionary[nn.Module, Overrides] = weakref.WeakKeyDictionary()


class Overrides:
    """Those of a module that is not cast. They put it in no reference cycle.

    Attributes:
        keeps_fp32: a conversion to 16 bits leaves the module's tensors alone.
    """

    keeps_fp32 = False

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

    def save(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._original("_save_to_state_dict")(state, prefix, keep_vars)
        rewrite_entries(self._module(), state, prefix, widen=isinstance(self, CastOverrides))

    def state(self) -> Any:
        state = self._original("__getstate__")()
        if isinstance(state, dict):
            ours = self._methods()
            state = {name: value for name, value in state.items() if name not in ours}
            state.update(self._replaced)
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Overrides:
        """For a module that copies its `__dict__` itself, as a parametrized one does."""
        twin = copy.deepcopy(self._module(), memo)
        result = _installed[twin] = type(self)(twin)
        result.keeps_fp32 = self.keeps_fp32
        result._replaced = copy.deepcopy(self._replaced, memo)
        return result

    def __reduce__(self) -> Any:
        """For a traced module, which pickles its `__dict__` but restores no methods from it."""
        return type(self), (None,)

    def _methods(self) -> dict[str, Callable[..., Any]]:
        return {"_save_to_state_dict": self.save, "__getstate__": self.state}

    def _original(self, name: str) -> Callable[..., Any]:
        module = self._module()
        for child in module.children():
            self.put_on(child)
        return self._replaced.get(name) or getattr(type(module), name).__get__(module)


class CastOverrides(Overrides):
    """Those of a module of a cast model."""

    @classmethod
    def put_on(cls, module: nn.Module) -> Overrides:
        has_weights = any(param is not None for param in module._parameters.values())
        if has_weights and before_module_forward not in module._forward_pre_hooks.values():
            # A scripted module hides the method.
            nn.Module.register_forward_pre_hook(module, before_module_forward)
            _compiler.allow_export_with(before_module_forward)
        return super().put_on(module)

    def remove(self) -> None:
        super().remove()
        hooks = self._module()._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is before_module_forward]:
            del hooks[key]

    def load(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """`assign=True` copies too, so that the optimizer and the masters keep their weights."""
        metadata = {**metadata, "assign_to_params_buffers": False}
        with _keeping_parameters():
            self._original("_load_from_state_dict")(state, prefix, metadata, *rest)
        load_masters(self._module(), state, prefix)

    def apply(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """`float()`, `half()`, `to()` and their like, which lose no bit that amp keeps."""
        tensors = [tensor for _, tensor in own_tensors(self._module())]
        links = any_links_of(tensors)
        Masters(links).adopt_weights()
        kept = [x for x in tensors if self.keeps_fp32 or isinstance(x, PreciseTensor)]
        precise_values = [
            (weight, keeper_of(weight).fp32_weight(weight))
            for weight in filter(keeper_of, tensors)
            if convert(weight.new_empty(0)).dtype != weight.dtype
        ]
        with _keeping_parameters():
            result = self._original("_apply")(_sparing(kept, convert), *args, **kwargs)
        publish(links)
        for weight, values in precise_values:
            keeper_of(weight).set_fp32_weight(weight, values.to(weight.device))
        return result

    def state(self) -> Any:
        module = self._module()
        publish(any_links_of(chain(module.parameters(), module.buffers())))
        state = super().state()
        if isinstance(state, dict):
            state["_amp_copied"] = _BeingCopied(module, self.keeps_fp32)
        return state

    def _methods(self) -> dict[str, Callable[..., Any]]:
        return {**super()._methods(), "_load_from_state_dict": self.load, "_apply": self.apply}


def remove_all() -> None:
    for overrides in list(_installed.values()):
        overrides.remove()
    _installed.clear()


def before_module_forward(module: nn.Module, args: tuple[Any, ...]) -> Any:
    """The root's `forward` covers the whole model, but some trainers never call it.

    A layer may check its input's dtype or pass it to a kernel of its own, so a `PreciseTensor` is
    rounded before it gets there.
    """
    if not torch.compiler.is_compiling():
        weights = module._parameters.values()
        prepare_forward(links_of(weights), filter(torch.is_tensor, weights))
    if args and is_precise(args[0]) and not module._modules:
        for weight in module._parameters.values():
            if weight is not None and weight.dtype in (torch.float16, torch.bfloat16):
                return (args[0].to(weight.dtype), *args[1:])
    return None


class _BeingCopied:
    """Stands in a module's state to give the copy what it needs, and becomes None there."""

    def __init__(self, module: nn.Module, keeps_fp32: bool) -> None:
        tensors = [tensor for _, tensor in own_tensors(module)]
        precise: list[Tensor] = [x for x in tensors if isinstance(x, PreciseTensor)]
        self._weights = [x for x in tensors if x.requires_grad and (link_of(x) or keeper_of(x))]
        self._arguments = module, keeps_fp32, precise, [x for x in tensors if x in narrowed]

    def __deepcopy__(self, memo: dict[Any, Any]) -> None:
        _equip_copy(*copy.deepcopy(self._arguments, memo))
        for weight in self._weights:
            copied = copy.deepcopy(weight, memo)  # a fake tensor, if the compiler is copying
            if weight.numel() and has_plain_storage(copied):
                if Copy not in memo:
                    memo[Copy] = Copy(weight, copied)
                memo[Copy].add(copied)

    def __reduce__(self) -> Any:
        return _equip_copy, self._arguments


def _equip_copy(
    module: nn.Module, keeps_fp32: bool, precise: list[Tensor], cast: list[Tensor]
) -> None:
    """`module` has no state yet. Stored models name this function."""
    overrides = _installed[module] = CastOverrides(module)
    overrides.keeps_fp32 = keeps_fp32
    _compiler.allow_export_with(before_module_forward)
    if precise or keeps_fp32:
        _compiler.allow_subclasses()
    for buffer in precise:
        mark(buffer)
    narrowed.update((tensor, True) for tensor in cast)


def _sparing(kept: list[Tensor], convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`convert`, but it leaves these tensors and their gradients in full precision."""
    ids = {*map(id, kept), *(id(x.grad) for x in kept if x.requires_grad)}

    def sparing(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        if id(tensor) not in ids or not tensor.is_floating_point():
            return result
        if result.element_size() < 4:
            result = tensor.to(result.device)
        return mark(result) if isinstance(tensor, PreciseTensor) and can_mark(result) else result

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
