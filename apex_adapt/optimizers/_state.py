"""One parameter's entry in `optimizer.state`: its keys, and bringing it into a `Form`.

An entry describes itself, so any form can be read and converted into any other:

    exp_avg                         a slot, as floats of any width
    exp_avg_codes, exp_avg_scales   the same slot in 8 bits
    master_param                    an fp32 master
    bfloat16_remainder              the bits of a master below those of its bf16 weight

Conversions go a bounded piece at a time, and round to nearest.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor

from ..combine._flat import packed_strides
from ..dispatch import formats
from ..dispatch._column import ABSENT
from ..dispatch._shards import local_shard, spread_like
from ..dispatch._walk import has_plain_storage
from ..dispatch.formats import NEAREST, StateFormat
from ..dispatch.rules import Rule
from ._storage import Form, full_precision

Entry = Dict[str, Any]

MASTER = "master_param"
REMAINDERS = {torch.float16: "float16_remainder", torch.bfloat16: "bfloat16_remainder"}
MASTERS = (MASTER, *REMAINDERS.values())
CODES, SCALES = "_codes", "_scales"

_PIECE = 1 << 18  # elements


class Stored(NamedTuple):
    """A slot. torch's optimizers would take codes under the slot's own name for its values."""

    codes: Tensor
    scales: Tensor | None = None

    def items(self, slot: str) -> Entry:
        if self.scales is None:
            return {slot: self.codes}
        return {slot + CODES: self.codes, slot + SCALES: self.scales}


def find(entry: Mapping[str, Any], slot: str, what: str | None = None) -> Stored | None:
    """`what` names the slot in an error."""
    if entry.get(slot) is not None:
        return Stored(entry[slot])
    if slot + CODES not in entry:
        return None
    if slot + SCALES not in entry:
        raise ValueError(f"the {what or slot} has codes but no scales. The state is damaged.")
    return Stored(entry[slot + CODES], entry[slot + SCALES])


def put(entry: Entry, slot: str, stored: Stored) -> None:
    items = stored.items(slot)
    entry.update(items)
    for key in {slot, slot + CODES, slot + SCALES} - items.keys():
        entry.pop(key, None)


def slot_names(entry: Mapping[str, Any]) -> set[str]:
    """The entry's keys, with a slot's name in place of those of its codes and scales."""
    coded = {key[: -len(CODES)] for key in entry if key.endswith(CODES)}
    return coded | (entry.keys() - {slot + end for slot in coded for end in (CODES, SCALES)})


def allocate(param: Tensor, form: Form, format: StateFormat, view: Tensor = ABSENT) -> Stored:
    """Zeros. `view` is the slot's place in a flat buffer, if it has one."""
    if view is not ABSENT:
        return Stored(view.zero_())
    codes = torch.zeros_like(param, dtype=format.dtype)
    if not format.has_scales:
        return Stored(codes)
    shape = form.scales_shape
    if local_shard(param) is not param:
        shape = (len(local_shard(param)), *shape[1:])
    scales = torch.zeros(shape, dtype=torch.float32, device=param.device)
    return Stored(codes, spread_like(scales, param, form.scales_shape))


def in_form(
    stored: Stored,
    param: Tensor,
    form: Form,
    format: StateFormat,
    view: Tensor = ABSENT,
    copy: bool = False,
) -> Stored:
    """A slot in `format`, on the parameter's device and in its element order."""
    if view is not ABSENT and stored.scales is None:
        is_in_place = stored.codes.device == view.device and stored.codes.is_set_to(view)
        return stored if is_in_place else Stored(view.copy_(stored.codes.detach()))
    if stored.scales is None and not format.has_scales:
        return Stored(_like(stored.codes, param, format.dtype, copy))
    is_grouped_alike = stored.scales is not None and stored.scales.shape == form.scales_shape
    if stored.scales is not None and is_grouped_alike and stored.codes.dtype is format.dtype:
        scales = stored.scales.detach() if copy else stored.scales
        scales = scales.to(param.device, torch.float32, copy=copy).contiguous()
        return Stored(_like(stored.codes, param, format.dtype, copy), scales)
    if stored.scales is not None and format.has_scales and not is_grouped_alike:
        stored = in_form(stored, param, form, formats.of_codes(form.exact))
    result = allocate(param, form, format, view)
    _convert(stored, result, form.width)
    return result


def _like(tensor: Tensor, param: Tensor, dtype: torch.dtype, copy: bool) -> Tensor:
    in_order = not has_plain_storage(param) or tensor.stride() == packed_strides(param)
    if not copy and in_order and (tensor.dtype, tensor.device) == (dtype, param.device):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor.detach())


def _convert(source: Stored, target: Stored, width: int) -> None:
    """If both have scales, their groups must be the same."""
    order = target.scales if source.scales is None else source.scales
    device = target.codes.device
    codes, new = (formats.in_group_order(local_shard(x.codes), order) for x in (source, target))
    codes = _line(codes)
    scales = None if source.scales is None else _line(source.scales)
    with _writable_line(new) as line:
        for span in formats.spans(len(codes), width, _PIECE):
            values = codes[span.elements].to(device)
            if scales is not None:
                own_scales = scales[span.groups].to(device, torch.float32)
                values = formats.of_codes(codes.dtype).decode(values, own_scales, span.width)
            format = formats.of_codes(line.dtype)
            new_codes, new_scales = format.encode(values.float(), span.width, NEAREST)
            line[span.elements] = new_codes
            if target.scales is not None and new_scales is not None:
                _line(target.scales)[span.groups] = new_scales


def fill(
    entry: Entry, param: Tensor, form: Form, rule: Rule, slot: str, view: Tensor = ABSENT
) -> None:
    """Brings a slot into form, or starts it if the entry lacks it."""
    stored, format = find(entry, slot), form.format_of(rule, slot)
    if stored is None and slot in rule.initial:
        start = rule.initial[slot]
        if callable(start):
            stored = Stored(start(full_value(entry, param)))
        else:
            stored = Stored(torch.full_like(param, start, dtype=form.exact))
    if stored is None:
        put(entry, slot, allocate(param, form, format, view))
    else:
        require_fit(stored, param, form, f"optimizer's {slot}")
        put(entry, slot, in_form(stored, param, form, format, view))


def require_fit(stored: Stored, param: Tensor, form: Form, what: str) -> None:
    """Kernels reach codes and scales by address, so each must have exactly its size."""
    if stored.codes.shape != param.shape:
        raise ValueError(
            f"the {what} has shape {tuple(stored.codes.shape)}, but the parameter has shape "
            f"{tuple(param.shape)}. It comes from another model, or the parameter was resized. "
            "Build a new optimizer."
        )
    if stored.scales is None:
        return
    dtypes = [format.dtype for format in formats.REGISTERED.values() if format.has_scales]
    shapes = [form.scales_shape]
    if param.dim() in (4, 5):  # it may have been saved in the other memory format
        shapes = [form.scales_shape[:2], (*form.scales_shape[:2], 1)]
    if stored.codes.dtype not in dtypes or stored.scales.shape not in shapes:
        raise ValueError(
            f"the {what} has codes of {stored.codes.dtype} and scales of shape "
            f"{tuple(stored.scales.shape)}, but needs 8-bit codes and {form.scales_shape}. "
            "Something has cast or cut the state: keep it as `state_dict()` gives it."
        )


def master_of(param: Tensor, entry: Entry) -> Tensor:
    """The fp32 master of a 16-bit parameter, which is made if there is none."""
    if MASTER not in entry:
        entry[MASTER] = full_value(entry, param)
    return entry[MASTER]


def master_in_form(
    entry: Entry, param: Tensor, form: Form, copy: bool = False, create: bool = False
) -> None:
    """Turns whatever the entry has of a master into the form's remainder, or drops it.

    It does not read the weight, which may be loaded before or after the state.
    """
    master, remainder = entry.get(MASTER), entry.get(REMAINDERS[param.dtype])
    dtype, new = form.remainder, None
    for tensor in (master, remainder):
        if tensor is not None:
            require_fit(Stored(tensor), param, form, "optimizer's master")
    if dtype is not None and remainder is not None and remainder.dtype is dtype:
        new = _like(remainder, param, dtype, copy)
    elif dtype is not None and remainder is not None:
        new = _mapped(lambda x: formats.convert_remainder(x, dtype), param, dtype, remainder)
    elif dtype is not None and master is not None:
        new = _mapped(
            lambda x: formats.remainder_beside(x.float(), param.dtype, dtype), param, dtype, master
        )
    elif dtype is not None and create:
        new = torch.zeros_like(param, dtype=dtype)
    for key in MASTERS:
        if new is not None and key == REMAINDERS[param.dtype]:
            entry[key] = new
        else:
            entry.pop(key, None)


def full_value(entry: Mapping[str, Any], weight: Tensor) -> Tensor:
    """A new tensor with the weight, and the low bits that the entry has of it.

    Low bits beside a wider weight are from a time when it had 16. They belong to the elements that
    16 bits still hold exactly: any others have come from a more precise source.
    """
    weight, dtype = weight.detach(), full_precision(weight.dtype)
    if MASTER in entry:
        master = entry[MASTER].to(weight.device)
        is_same = master.to(weight.dtype) == weight
        for half in REMAINDERS if weight.element_size() >= 4 else ():  # A device may lack bf16.
            is_same |= master.cpu().to(half).to(weight.dtype).to(weight.device) == weight
        return torch.where(is_same, master, weight)
    for half, key in REMAINDERS.items():
        if key in entry and weight.dtype in (half, dtype):

            def join(high: Tensor, low: Tensor, half: torch.dtype = half) -> Tensor:
                rounded = high.to(half)
                return torch.where(rounded == high, formats.join_weight(rounded, low), high)

            return _mapped(join, weight, dtype, weight, entry[key])
    return weight.to(weight.device, dtype, copy=True)


def take_up_remainder(entry: Entry, param: Tensor, keeps_master: bool) -> None:
    """Adds a loaded remainder to a full-precision parameter, or makes an fp32 master with it."""
    if not entry.keys().isdisjoint(REMAINDERS.values()):
        if param.element_size() >= 4:
            param.data.copy_(full_value(entry, param))
        elif keeps_master:
            master_of(param, entry)
        for key in REMAINDERS.values():
            entry.pop(key, None)


def write_weight(weight: Tensor, remainder: Tensor, value: Tensor) -> None:
    """Splits `value` between the two."""
    values = _line(value)
    with _writable_line(weight) as high, _writable_line(remainder) as low:
        for at in _slices(len(values)):
            piece = values[at].to(high.device, torch.float32).contiguous()
            high[at], rest = formats.split_weight(piece, high.dtype, low.dtype, NEAREST)
            assert rest is not None
            low[at] = rest


def _mapped(
    function: Callable[..., Tensor], like: Tensor, dtype: torch.dtype, *sources: Tensor
) -> Tensor:
    result, lines = torch.empty_like(like, dtype=dtype), list(map(_line, sources))
    with _writable_line(result) as line:
        for at in _slices(len(line)):
            line[at] = function(*(x[at].to(line.device).contiguous() for x in lines))
    return result


def _slices(length: int) -> Iterator[slice]:
    return (slice(start, start + _PIECE) for start in range(0, length, _PIECE))


def _line(tensor: Tensor) -> Tensor:
    """This rank's elements in the order of their indices: a view, if they are contiguous."""
    return local_shard(tensor).detach().reshape(-1)


@contextmanager
def _writable_line(tensor: Tensor) -> Iterator[Tensor]:
    """`_line`. If that is a copy, what is written to it is carried back to the tensor."""
    line, local = _line(tensor), local_shard(tensor).detach()
    yield line
    if line.data_ptr() != local.data_ptr():
        local.copy_(line.view(local.shape))
