"""What one module's state dict holds under amp, and where loaded values go."""

from __future__ import annotations

import weakref
from itertools import chain
from typing import Any, Iterator

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..combine._flat import standalone
from ..gradients._masters import Link, Masters
from ._precise import plain
from ._temporary import any_link_of, make_temporary

narrowed = WeakIdKeyDictionary()
"""The tensors that amp cast down to 16 bits, and their copies."""

keepers = WeakIdKeyDictionary()
"""A weak reference to the optimizer that keeps a weight's low bits itself, by the weight."""


def set_keeper(weight: Tensor, optimizer: Any) -> None:
    keepers[weight] = weakref.ref(optimizer)


def keeper_of(weight: Tensor) -> Any:
    reference = keepers.get(weight) if keepers else None
    return reference and reference()


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's parameters and buffers, without its children's, and tied ones by every name."""
    for name, tensor in chain(module._parameters.items(), module._buffers.items()):
        if tensor is not None:
            yield name, tensor


def rewrite_entries(module: nn.Module, state: dict[str, Any], prefix: str, widen: bool) -> None:
    """Puts masters in place of weights, and gives each view of a flat buffer a storage of its own.

    Every entry is still the model's own memory, so a write to it reaches the model.
    """
    links: dict[str, Link] = {}
    for name, tensor in own_tensors(module):
        key = prefix + name
        if _is_detached(state.get(key), tensor):
            link = any_link_of(tensor)
            if link is None and widen and _is_saved_in_fp32(tensor):
                link = make_temporary(tensor)
            if link is None:
                state[key] = standalone(plain(state[key]))
            else:
                links[key] = link
    if links:
        Masters(list(dict.fromkeys(links.values()))).show(as_plain_tensors=True)
    for key, link in links.items():
        state[key] = standalone(link.values)
        link.watch_entry(state[key])


def load_masters(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Follows the module's own loader, which has rounded the same values into the weights."""
    for name, weight in own_tensors(module):
        value = state.get(prefix + name)
        if not isinstance(value, Tensor) or value.shape != weight.shape:
            continue
        link, keeper = any_link_of(weight), keeper_of(weight)
        if link is not None:
            masters = Masters([link])
            masters.follow_shapes()
            link.values.copy_(value.detach())
            masters.mark_equal()
        elif keeper is not None and value.element_size() > weight.element_size():
            keeper.set_fp32_weight(weight, value.detach().to(weight.device, torch.float32))


def _is_saved_in_fp32(tensor: Tensor) -> bool:
    """For a tensor without a master. As in apex, a cast model's state dict is fp32.

    A frozen weight that came in 16 bits, such as a LoRA's base, has nothing to gain from that. Nor
    has one whose low bits are in the optimizer's state dict.
    """
    if not tensor.is_floating_point() or tensor.element_size() != 2 or keeper_of(tensor):
        return False
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    return not is_frozen or tensor in narrowed


def _is_detached(entry: Any, tensor: Tensor) -> bool:
    """Whether a state dict's entry is torch's usual one, and not `keep_vars`'s or a subclass's."""
    if not isinstance(entry, Tensor) or entry is tensor or nn.parameter.is_lazy(tensor):
        return False
    return (entry.dtype, entry.shape) == (tensor.dtype, tensor.shape)
