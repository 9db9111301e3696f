"""Which modules of a model stay in fp32, and which tensors are cast."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from .. import _torch
from ..dispatch._shards import any_distributed
from ..dispatch._walk import has_plain_storage
from ._options import Options


def matches(wanted: str | type, name: str, module: nn.Module) -> bool:
    """A name may have wildcards, and may leave out the names of the module's parents."""
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    return fnmatchcase(name, wanted) or fnmatchcase(name, f"*.{wanted}")


class Selection:
    """What `initialize` does to each part of one model.

    Attributes:
        regions: the outermost modules that compute in fp32.
        in_fp32: those, and the modules inside them.
        kept: the modules whose own tensors are not cast to 16 bits.
        widened: the tensors that are to be fp32.
        cast: the tensors that get the model's dtype.
        followers: the weights that would get it, but stay fp32 and are rounded for each call.
    """

    def __init__(self, model: nn.Module, options: Options, followers: Collection[int] = ()) -> None:
        named = model.named_modules(remove_duplicate=False) if options.keep_fp32 else ()
        modules = [m for name, m in named if any(matches(x, name, m) for x in options.keep_fp32)]
        tensors: set[int] = set()
        for found in chain(_declared(model, options), _beyond_range(model, options)):
            if isinstance(found, Tensor):
                tensors.add(id(found))
            elif not is_scripted(found):
                modules.append(found)
        self.in_fp32 = _with_relatives(model, modules)
        self.regions = list(dict.fromkeys(_regions(model, self.in_fp32)))
        self.kept = set(self.in_fp32)
        self.widened: list[Tensor] = []
        self.cast: list[Tensor] = []
        for module in model.modules():
            self._select(module, tensors, options)
        self.followers = [x for x in self.cast if id(x) in followers]
        self.cast = [x for x in self.cast if id(x) not in followers]

    def _select(self, module: nn.Module, wide: set[int], options: Options) -> None:
        dtype, numbers = options.cast_model_type, own_numbers(module)
        is_batchnorm = isinstance(module, _torch.BatchNorm)
        self.widened += [x for x in numbers if module in self.in_fp32 or id(x) in wide]
        if module in self.in_fp32 or dtype is None:
            return
        numbers = [x for x in numbers if id(x) not in wide]
        if is_batchnorm and options.keep_batchnorm_fp32:
            self.kept.add(module)
        elif is_batchnorm or dtype.itemsize >= 4 or is_scripted(module):
            self.cast += numbers
        else:  # A wide buffer keeps its precision.
            buffers = set(map(id, module._buffers.values()))
            self.cast += [x for x in numbers if id(x) not in buffers or x.dtype.itemsize < 4]


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def own_numbers(module: nn.Module) -> list[Tensor]:
    """Its floating parameters and buffers, but for a quantized layer's codes and their scales."""
    params = dict(module.named_parameters(recurse=False))
    if any(map(_is_quantized, params.values())):
        tensors: list[Tensor] = [x for name, x in params.items() if name == "bias"]
    else:
        tensors = [*params.values(), *module.buffers(recurse=False)]
    return [x for x in tensors if x.is_floating_point() and x.dtype.itemsize > 1]


def _is_quantized(param: Tensor) -> bool:
    """One byte wide; or packed into any dtype, as by bitsandbytes; or wrapped, as by torchao."""
    is_wrapped = hasattr(param, "__tensor_flatten__") and not any_distributed([param])
    is_code = param.dtype.itemsize == 1 and param.dtype is not torch.bool
    return is_code or is_wrapped or hasattr(param, "quant_state")


def _declared(model: nn.Module, options: Options) -> Iterator[nn.Module | Tensor]:
    """What transformers and diffusers leave in fp32 when they load a model in 16 bits."""
    for owner in model.modules() if options.computes_in_half else ():
        is_declared = _declaration(owner, options.half_dtype)
        if is_declared is None:
            continue
        for path, module in owner.named_modules(remove_duplicate=False):
            own = chain(module.named_parameters(path, False), module.named_buffers(path, False))
            found = {name: x for name, x in own if is_declared(name)}
            weights = [name for name, _ in module.named_parameters(path, False)]
            is_whole_layer = weights and not module._modules and found.keys() >= set(weights)
            if is_whole_layer or (is_declared(f"{path}.") and _has_tensors(module)):
                yield module
            yield from found.values()


def _declaration(owner: nn.Module, half: torch.dtype) -> Callable[[str], Any] | None:
    """A test of names, as the owner's library makes it."""

    def listed(name: str) -> list[str]:  # A wrapper may pass `getattr` on to the model inside it.
        return list(vars(owner).get(name, getattr(type(owner), name, None)) or ())

    names = listed("_keep_in_fp32_modules")
    if not hasattr(type(owner), "_keep_in_fp32_modules_strict"):  # diffusers
        return (lambda name: set(names) & set(name.split("."))) if names else None
    names = listed("_keep_in_fp32_modules_strict") + (names if half is torch.float16 else [])
    return re.compile("|".join(names).replace("*", ".*")).search if names else None


def _has_tensors(module: nn.Module) -> bool:
    return next(chain(module.parameters(), module.buffers()), None) is not None


def _beyond_range(model: nn.Module, options: Options) -> Iterator[nn.Module | Tensor]:
    """The weights that fp16 would make inf, and the layers that have them."""
    for module in model.modules() if options.cast_model_type is torch.float16 else ():
        for weight in own_numbers(module):
            is_cast = isinstance(weight, nn.Parameter) or weight.dtype is torch.bfloat16
            if is_cast and weight.dtype is not torch.float16 and _overflows(weight):
                yield weight
                if not module._modules and module is not model:
                    yield module


def _overflows(weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight) or not has_plain_storage(weight):
        return False
    return bool((weight.detach().half().isinf() != weight.isinf()).any())


def _with_relatives(model: nn.Module, pending: list[nn.Module]) -> set[nn.Module]:
    """These modules, their descendants, and any that shares a weight with them."""
    found: set[nn.Module] = set()
    while pending:
        found.update(descendant for module in pending for descendant in module.modules())
        weights = {id(weight) for module in pending for weight in module.parameters()}
        pending = [
            module
            for module in model.modules()
            if module not in found and not weights.isdisjoint(map(id, module._parameters.values()))
        ]
    return found


def _regions(module: nn.Module, in_fp32: set[nn.Module]) -> Iterator[nn.Module]:
    if module in in_fp32 and not isinstance(module, _NEVER_CALLED):
        yield module
    elif in_fp32:
        for child in module.children():
            yield from _regions(child, in_fp32)


_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
