"""What `initialize` refuses in a model, before it changes anything."""

from __future__ import annotations

from typing import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..dispatch._shards import any_distributed
from ..dispatch._walk import has_plain_storage
from ._forward import forward_parameters
from ._options import Options
from ._selection import Selection, is_scripted, matches


def check_names(models: Sequence[nn.Module], options: Options) -> None:
    """Each entry of `keep_fp32` and `keep_fp32_inputs` must apply to one of the models."""
    for wanted in options.keep_fp32:
        named = (pair for model in models for pair in model.named_modules(remove_duplicate=False))
        found = [module for name, module in named if matches(wanted, name, module)]
        if not found:
            raise ValueError(
                f"keep_fp32 has {wanted!r}, which matches no module. Give a module's class, or a "
                "name from model.named_modules()."
            )
        if any(map(is_scripted, found)):
            raise ValueError(f"keep_fp32 has {wanted!r}, which is scripted. Pass it unscripted.")
    for name in options.keep_fp32_inputs:
        parameters = [x for model in models for x in forward_parameters(model)]
        if not any(x.name == name or x.kind is x.VAR_KEYWORD for x in parameters):
            raise ValueError(
                f"keep_fp32_inputs has {name!r}, but the arguments of forward are "
                f"{[x.name for x in parameters]}."
            )


def check_tensors(model: nn.Module, options: Options) -> None:
    dtype = options.cast_model_type
    named = [*model.named_parameters(), *model.named_buffers()]
    for name, tensor in named if dtype else ():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise RuntimeError(
                f"{name} has no values yet, so it cannot be cast. Materialize the model (a lazy "
                "module needs one forward pass) before amp.initialize."
            )
    cast = {id(tensor) for tensor in Selection(model, options).cast if tensor.dtype != dtype}
    if cast and any_distributed(list(model.parameters())):
        raise RuntimeError(
            "the model's parameters are DTensors, which amp cannot cast. Use opt_level='O1'. Under "
            f"FSDP2, fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype={dtype}, "
            "reduce_dtype=torch.float32)) then gives O2's effect: 16-bit weights with fp32 masters."
        )
    if cast or options.master_weights or options.combine_grad:
        _refuse_shared_memory(named)


def _refuse_shared_memory(named: list[tuple[str, Tensor]]) -> None:
    """A cast, a master or a flat buffer gives each tensor object memory of its own."""
    for (name, tensor), (other_name, other) in _with_overlapping_extents(named):
        if (tensor.requires_grad or other.requires_grad) and _share_elements(tensor, other):
            raise RuntimeError(
                f"{name} and {other_name} are two tensors over the same memory, as `b.data = "
                "a.data` makes, and amp would untie them. Tie them by using one Parameter for both "
                "(`b = a`), or give one of them a clone."
            )


def _with_overlapping_extents(
    named: list[tuple[str, Tensor]],
) -> Iterator[tuple[tuple[str, Tensor], tuple[str, Tensor]]]:
    dense = [
        (name, x)
        for name, x in named
        if not nn.parameter.is_lazy(x) and has_plain_storage(x) and x.numel()
    ]
    dense.sort(key=lambda pair: (str(pair[1].device), pair[1].data_ptr()))
    still_open: list[tuple[str, Tensor]] = []
    for pair in dense:
        device, start = pair[1].device, pair[1].data_ptr()
        still_open = [x for x in still_open if x[1].device == device and _end(x[1]) > start]
        for earlier in still_open:
            yield earlier, pair
        still_open.append(pair)


def _end(tensor: Tensor) -> int:
    """The address after the last element."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """For two with overlapping extents, which may yet interleave, as blocks of columns do."""
    size = first.element_size()
    if size != second.element_size():
        return True
    length = (max(_end(first), _end(second)) - first.data_ptr()) // size
    used = torch.zeros(length, dtype=torch.bool, device="cpu")
    used.as_strided(first.shape, first.stride()).fill_(True)
    offset = (second.data_ptr() - first.data_ptr()) // size
    return bool(used.as_strided(second.shape, second.stride(), offset).any())
