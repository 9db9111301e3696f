"""The one layout of a flat buffer, shared by grads, parameters, state and `combine_tensors`."""

from __future__ import annotations

from typing import Callable, Iterable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..dispatch._column import ABSENT
from ..dispatch._contract import overrides
from ..dispatch._runs import Runs, declare_slots, is_flat_buffer
from ..dispatch._runtime import runtime
from ..dispatch._walk import bump_versions, has_plain_storage

PADDING = 32  # elements after each tensor, as in Ascend's layout


def slot_length(numel: int, alignment: int) -> int:
    return -(-(numel + PADDING) // alignment) * alignment


def can_combine(tensor: Tensor) -> bool:
    return has_plain_storage(tensor) and runtime().on(tensor.device).backend.can_combine(tensor)


class FlatBuffers:
    """Zeroed storage shaped like `templates[row]` for each of `rows`, laid out in that order.

    There is one buffer per device and dtype. A tensor that cannot be combined gets storage of its
    own, listed in `loose`, and `views` is ABSENT outside `rows`. A template counts as having
    `dtypes[row]` if that is set, and its buffer has `dtype_for` that.
    """

    def __init__(
        self,
        templates: Sequence[Tensor],
        rows: Iterable[int],
        dtype_for: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
        dtypes: Sequence[torch.dtype | None] = (),
    ) -> None:
        self.views = [ABSENT] * len(templates)
        self.flats: list[Tensor] = []
        self.loose: list[Tensor] = []
        self._slots: dict[int, tuple[Tensor, int, int]] = {}

        kinds: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for row in rows:
            template = templates[row]
            dtype = (dtypes and dtypes[row]) or template.dtype
            if can_combine(template):
                kinds.setdefault((template.device, dtype), []).append(row)
            else:
                self.views[row] = torch.zeros_like(template, dtype=dtype_for(dtype))
                self.loose.append(self.views[row])
        for (device, dtype), members in kinds.items():
            alignment = runtime().on(device).profile.combine["alignment"]
            lengths = [templates[row].numel() for row in members]
            bounds = [0]
            for length in lengths:
                bounds.append(bounds[-1] + slot_length(length, alignment))
            flat = torch.zeros(bounds[-1], dtype=dtype_for(dtype), device=device)
            declare_slots(flat, bounds[:-1], lengths)
            self.flats.append(flat)
            for row, start, end in zip(members, bounds, bounds[1:]):
                self._slots[row] = flat, start, end
                self.views[row] = _view_like(templates[row], flat, start)

    def holds(self, row: int, tensor: Tensor) -> bool:
        """Whether `tensor` lies in the slot of `row`; true too for a row that has no slot."""
        if row not in self._slots or tensor.numel() == 0:
            return True
        flat, start, _ = self._slots[row]
        address = flat.data_ptr() + start * flat.element_size()
        return has_plain_storage(tensor) and tensor.data_ptr() == address

    def move_in(self, tensors: Sequence[Tensor], copy: bool = True) -> None:
        """Re-points each tensor object at its slot."""
        with torch.no_grad():
            for row in self._slots:
                if copy:
                    self.views[row].copy_(tensors[row])
                tensors[row].data = self.views[row]

    def spans(self, rows: Iterable[int]) -> list[Tensor]:
        """For each buffer, the part that the neighbouring slots of `rows` cover."""
        slots = [self._slots[row] for row in rows if row in self._slots]
        by_flat = ([slot for slot in slots if slot[0] is flat] for flat in self.flats)
        return [
            held[0][0][min(slot[1] for slot in held) : max(slot[2] for slot in held)]
            for held in by_flat
            if held
        ]

    def cover(self, rows: Sequence[int]) -> list[Tensor]:
        """`spans`, and the storage of those of `rows` that have their own."""
        return [*self.spans(rows), *(self.views[row] for row in rows if row not in self._slots)]

    def masks(self, rows: Sequence[int]) -> list[Tensor]:
        """Like `spans`, but fp32 with 1 on elements and 0 on padding."""
        masks = FlatBuffers(self.views, self._slots, lambda dtype: torch.float32)
        for row in self._slots:
            masks.views[row].fill_(1)
        return masks.spans(rows)


_slices: WeakValueDictionary[tuple[torch.device, int, int], torch.UntypedStorage]
_slices = WeakValueDictionary()


def standalone(tensor: Tensor) -> Tensor:
    """`tensor`, or if it lies in a flat buffer, an alias whose storage is only its own slot.

    safetensors and Accelerate take all tensors of one storage for tied weights, and `torch.save`
    writes a storage whole. Two aliases of one tensor share their storage, so they do stay tied.
    """
    if not (has_plain_storage(tensor) and is_flat_buffer(tensor.untyped_storage())):
        return tensor
    if tensor.stride() != packed_strides(tensor):
        return tensor
    key, start = (tensor.device, tensor.data_ptr(), tensor.nbytes), tensor.storage_offset()
    storage = _slices.get(key)
    if tensor.numel() == 0:  # torch_npu 2.7.1 refuses an empty slice
        storage = tensor.new_empty(0).untyped_storage()
    elif storage is None:
        start *= tensor.element_size()
        storage = _slices[key] = tensor.untyped_storage()[start : start + tensor.nbytes]
    with torch.inference_mode(False):
        alias = tensor.detach()  # which keeps the version counter through the assignment
        alias.data = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
    return alias


def zero(tensors: list[Tensor]) -> None:
    """Where the profile works on whole buffers, neighbours are zeroed by one op."""
    chosen = runtime().on(tensors[0].device) if tensors else None
    if chosen and (
        chosen.profile.combine["persistent"] or overrides(chosen.backend, "can_combine")
    ):
        bump_versions(tensors)
        plain: list[Tensor] = []
        for tensor in tensors:
            if can_combine(tensor):
                plain.append(tensor)
            else:  # `_foreach` ops refuse a private format
                tensor.zero_()
        tensors = [run["x"] for _, run in Runs().merge({"x": plain}, None, [None] * len(plain))]
    if tensors:
        torch._foreach_zero_(tensors)


def fits(view: Tensor, template: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether `view` is what a new buffer would give `template`."""
    wanted = dtype or template.dtype, template.device, template.shape
    if (view.dtype, view.device, view.shape) != wanted:
        return False
    return not has_plain_storage(template) or view.stride() == packed_strides(template)


def packed_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of `tensor`, or of a copy without its gaps."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def _view_like(template: Tensor, flat: Tensor, offset: int) -> Tensor:
    # `.data` gives the view a version counter of its own, which tells who wrote to which slot.
    return flat.as_strided(template.shape, packed_strides(template), offset).data
