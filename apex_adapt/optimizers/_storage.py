"""`storage=`: how many bits an optimizer keeps, and what that means for one parameter."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import formats, noise
from ..dispatch._runtime import runtime
from ..dispatch._shards import first_index, is_cut_by_rows, is_distributed
from ..dispatch.formats import GROUP, Place, StateFormat
from ..dispatch.rules import Rule

_LEAST_ELEMENTS, _LEAST_WIDTH = 4096, 32  # below these, scales would cost what the codes save
_REMAINDERS = {32: torch.int16, 24: torch.int8, 16: None}
HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Storage:
    """How many bits a fused optimizer keeps of each weight and moment. See docs/storage.md.

    Args:
        master_bits: of a 16-bit parameter's master, counting the parameter's own 16: 32, 24, or 16
            for no master, in which case the weight is rounded stochastically.
        moment_bits: of each moment: 32 for fp32, 16 for bf16, or 8 for codes with a scale per
            group of 256.
        seed: of the stochastic rounding. Every rank must give the same one.
    """

    master_bits: int = 32
    moment_bits: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        widths = sorted({x.bits for x in formats.REGISTERED.values() if x.bits <= 32}, reverse=True)
        for name, valid in (("master_bits", (32, 24, 16)), ("moment_bits", tuple(widths))):
            if type(getattr(self, name)) is not int or getattr(self, name) not in valid:
                raise ValueError(f"{name} must be one of {valid}; got {getattr(self, name)!r}")
        if type(self.seed) is not int or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be an int from 0 to 2**32 - 1; got {self.seed!r}")


_NAMED = {"fp32": None, "16bit": Storage(32, 16), "8bit": Storage(24, 8)}


def resolve(storage: object) -> Storage | None:
    """The value of a `storage=` argument, which is None for "fp32"."""
    if isinstance(storage, Storage):
        return storage
    if not (isinstance(storage, str) and storage in _NAMED):
        raise ValueError(
            f"storage must be 'fp32', '16bit', '8bit' or an optimizers.Storage; got {storage!r}"
        )
    return _NAMED[storage]


def objection(storage: Storage, rule: Rule) -> str | None:
    """Why `rule` cannot keep its state so, with the fix; None if it can."""
    if rule.by_channel or rule.scalar:
        return f"its rule {rule.name!r} is not element-wise. Leave storage out."
    if (
        _has_scales(storage.moment_bits)
        and rule.squares is None
        and set(rule.slots) - set(rule.wide)
    ):
        return (
            f"its rule {rule.name!r} does not say which of its slots are sums of squares, which 8 "
            "bits must keep above zero. Give the Rule squares=(...), or use moment_bits=16."
        )
    profile = runtime().profile
    if (
        storage.moment_bits < 32
        and runtime().backend.runs_torch_forms
        and not profile.supports_bfloat16
    ):
        return (
            f"narrow moments need bfloat16, which the profile {profile.name} lacks. Use "
            "moment_bits=32, which still narrows the masters."
        )
    return None


def full_precision(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the maths on a tensor of `dtype`, and of state that is not narrowed."""
    return torch.promote_types(dtype, torch.float32)


class Form(NamedTuple):
    """How one parameter's state is stored."""

    exact: torch.dtype
    width: int  # groups of 8-bit codes start afresh after this many elements
    scales_shape: tuple[int, ...]
    moment_bits: int = 32
    remainder: torch.dtype | None = None
    place: Place | None = None  # None unless the state is narrow
    note: str | None = None  # why it is wider than was asked

    def format_of(self, rule: Rule, slot: str) -> StateFormat:
        if self.moment_bits == 32 or slot in rule.wide:
            return formats.of_codes(self.exact)
        return formats.for_moment(self.moment_bits, is_square=slot in (rule.squares or ()))

    @property
    def has_scales(self) -> bool:
        return _has_scales(self.moment_bits)


def form_of(storage: Storage | None, param: Tensor, index: int = 0) -> Form:
    """`index` counts the optimizer's parameters, and decides only the random bits."""
    lines = param.shape[:1] if param.dim() > 1 else ()
    length = math.prod(param.shape[len(lines) :])
    width = length if lines and length % GROUP else GROUP
    form = Form(full_precision(param.dtype), width, formats.scales_shape(param))
    if storage is None:
        return form
    if param.dtype not in (*HALVES, torch.float32):
        return form._replace(note=f"parameters of {param.dtype} keep their state in that")
    reason = _reason_for_16_bits(param, length) if _has_scales(storage.moment_bits) else None
    bits = 16 if reason else storage.moment_bits
    stream, first = noise.stream(storage.seed, index), first_index(param) % 2**32
    return form._replace(
        moment_bits=bits,
        remainder=_REMAINDERS[storage.master_bits] if param.dtype in HALVES else None,
        place=Place(width if _has_scales(bits) else GROUP, stream, first),
        note=reason and f"16-bit moments for tensors that {reason}",
    )


def _has_scales(moment_bits: int) -> bool:
    return formats.for_moment(moment_bits, is_square=False).has_scales


def _reason_for_16_bits(param: Any, row_length: int) -> str | None:
    if param.numel() < _LEAST_ELEMENTS:
        return f"have fewer than {_LEAST_ELEMENTS:,} elements"
    if row_length < _LEAST_WIDTH:
        return f"have rows of fewer than {_LEAST_WIDTH} elements"
    if not (param.is_contiguous() or formats.is_channels_last(param)):
        return "are neither contiguous nor channels-last"
    if is_distributed(param) and not is_cut_by_rows(param):
        return "are sharded within a row"
    return None
