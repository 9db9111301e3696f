"""Which modules of a model stay in fp32, and which tensors are cast."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Iterator, Sequence

import torch
from torch import Tensor, nn

from .. import _torch
from ._options import Options
from ._precise import can_mark


def matches(wanted: str | type, name: str, module: nn.Module) -> bool:
    """A name may have wildcards, and may leave out the names of the module's parents."""
    if isinstance(wanted, type):
        return isinstance(module, wanted)
    return fnmatchcase(name, wanted) or fnmatchcase(name, f"*.{wanted}")


class Selection:
    """What `initialize` does to each part of one model.

    Attributes:
        regions: the outermost modules that compute in fp32, because of `keep_fp32`.
        kept: the modules whose own tensors are not cast to 16 bits.
        widened: the tensors of `regions`, which become fp32.
        precise: the buffers that become `PreciseTensor`s.
        cast: the tensors that get the model's dtype.
    """

    def __init__(self, model: nn.Module, options: Options) -> None:
        in_fp32 = _in_fp32(model, options.keep_fp32)
        self.regions = list(dict.fromkeys(_regions(model, in_fp32)))
        self.kept = set(in_fp32)
        self.widened: list[Tensor] = []
        self.precise: list[Tensor] = []
        self.cast: list[Tensor] = []
        dtype = options.cast_model_type
        if dtype is None:
            return
        for module in model.modules():
            params = list(filter(Tensor.is_floating_point, module.parameters(recurse=False)))
            buffers = list(filter(Tensor.is_floating_point, module.buffers(recurse=False)))
            is_batchnorm = isinstance(module, _torch.BatchNorm)
            if module in in_fp32:
                self.widened += params + buffers
            elif is_batchnorm and options.keep_batchnorm_fp32:
                self.kept.add(module)
            elif is_batchnorm or dtype.itemsize >= 4 or is_scripted(module):
                self.cast += params + buffers
            else:
                self.cast += params + [buffer for buffer in buffers if not can_mark(buffer)]
                self.precise += filter(can_mark, buffers)


def is_scripted(module: nn.Module) -> bool:
    """TorchScript runs no Python, so it would take a `PreciseTensor` for a plain one."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def _in_fp32(model: nn.Module, keep_fp32: Sequence[str | type]) -> set[nn.Module]:
    """The modules that are asked for, their descendants, and any that shares a weight with them."""
    found: set[nn.Module] = set()
    named = model.named_modules(remove_duplicate=False) if keep_fp32 else ()
    pending = [m for name, m in named if any(matches(x, name, m) for x in keep_fp32)]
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
    is_container = isinstance(module, (nn.ModuleList, nn.ModuleDict))  # which is never called
    if module in in_fp32 and not is_container:
        yield module
    elif in_fp32:
        for child in module.children():
            yield from _regions(child, in_fp32)
