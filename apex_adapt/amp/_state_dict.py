"""What one module's state dict holds under amp, and where loaded values go."""

from __future__ import annotations

from itertools import chain
from typing import Any, Iterator

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ..combine._flat import standalone
from ..gradients._arrivals import owners_of
from ..weights._master import InOptimizer, OnHost, Separate, master_of
from ..weights._watched import forget_writes, is_watched

narrowed = WeakIdKeyDictionary()
"""The tensors that amp cast down to 16 bits, and their copies."""


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's parameters and buffers, without its children's, and tied ones by every name."""
    for name, tensor in chain(module._parameters.items(), module._buffers.items()):
        if tensor is not None:
            yield name, tensor


def rewrite_entries(module: nn.Module, state: dict[str, Any], prefix: str, widen: bool) -> None:
    """Puts masters in place of weights, and gives each view of a flat buffer a storage of its own.

    Every entry is still the model's own memory, so a write to it reaches the model.
    """
    for name, tensor in own_tensors(module):
        key, master = prefix + name, master_of(tensor)
        if not _is_detached(state.get(key), tensor):
            continue
        if not isinstance(master, Separate) and widen and _is_saved_in_fp32(tensor):
            master = Separate(tensor, temporary=True)
        state[key] = master.entry() if isinstance(master, Separate) else standalone(state[key])


def load_masters(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Follows the module's own loader, which has rounded the same values into the weights."""
    for name, weight in own_tensors(module):
        value, master = state.get(prefix + name), master_of(weight)
        if not isinstance(value, Tensor) or is_lazy(weight) or value.shape != weight.shape:
            continue
        forget_writes(weight)
        is_wider = value.element_size() > weight.element_size()
        if is_wider and weight.requires_grad:
            _give_to_shards(weight, value)
        if is_wider and master is None and is_watched(weight):  # An average may be kept by loading.
            master, narrowed[weight] = OnHost(weight, value), True
        # Narrow state's own state dict has the low bits that go with 16-bit weights.
        if master is not None and (is_wider or not isinstance(master, InOptimizer)):
            master.write(value)


def _give_to_shards(weight: Tensor, value: Tensor) -> None:
    """A value without low bits is a sharded run's own, whose optimizer's state has them."""
    for gradients in owners_of(weight):
        if gradients.reducer.is_sharded and not value.equal(value.to(weight.dtype).to(value.dtype)):
            gradients._optimizer().set_fp32_weight(weight, value.detach().to(weight.device))


def _is_saved_in_fp32(tensor: Tensor) -> bool:
    """For a tensor without a master. As in apex, a cast model's state dict is fp32.

    A frozen weight that came in 16 bits, such as a LoRA's base, has nothing to gain from that. Nor
    has one whose low bits are in the optimizer's state dict.
    """
    if not tensor.is_floating_point() or tensor.element_size() != 2:
        return False
    if isinstance(master_of(tensor), InOptimizer):
        return False
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    return not is_frozen or tensor in narrowed


def _is_detached(entry: Any, tensor: Tensor) -> bool:
    """Whether a state dict's entry is torch's usual one, and not `keep_vars`'s or a subclass's."""
    if not isinstance(entry, Tensor) or entry is tensor or is_lazy(tensor):
        return False
    return (entry.dtype, entry.shape) == (tensor.dtype, tensor.shape)
