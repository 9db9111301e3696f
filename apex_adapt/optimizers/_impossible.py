"""Refuses saved state that no run could have left, and that would turn the weights into NaN."""

from __future__ import annotations

import math
from typing import Any, Collection, Mapping

import torch
from torch import Tensor

from ..dispatch import formats
from ..dispatch._shards import local_shards
from ..dispatch.rules import RULES, Rule
from ._state import Stored

_NEVER_NEGATIVE = {"grad_norm", *(slot for rule in RULES.values() for slot in rule.squares or ())}
_MOST_STEPS = 2**31 - 1


def check_layout(saved: Mapping[str, Any]) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "an optimizer's state dict has the keys 'state' and 'param_groups', but this one has "
            f"{list(saved)[:4]}. Is it the model's, or a whole checkpoint?"
        )


def check_values(saved: Mapping[str, Any], slots: Collection[str]) -> None:
    for index, group in enumerate(saved["param_groups"]):
        _check_count(group.get("step"), f"group {index}")
        for key in group["params"]:
            for name, value in saved["state"].get(key, {}).items():
                if name == "step":
                    _check_count(value, f"parameter {key}")
                elif isinstance(value, Tensor):
                    _check_tensor(value, name not in _NEVER_NEGATIVE, f"{name} of parameter {key}")
                elif name in slots and value is not None:
                    raise ValueError(
                        f"the saved {name} of parameter {key} is a {type(value).__name__}, but "
                        "must be a tensor. The checkpoint is damaged."
                    )


def check_slot(stored: Stored, what: str, slot: str, rule: Rule) -> None:
    """The slot has the right shapes already."""
    codes, scales = stored
    fix = "Something has cast or damaged the state: keep it as `state_dict()` gives it."
    if scales is None:
        if not codes.is_floating_point():
            raise ValueError(f"the {what} is {codes.dtype}, and has no scales. {fix}")
        return
    format = formats.of_codes(codes.dtype)
    is_square = slot in (rule.squares or ()) or slot in _NEVER_NEGATIVE
    wanted = formats.for_moment(format.bits, is_square)
    if format is not wanted:
        raise ValueError(f"the {what} has codes of {codes.dtype}, but needs {wanted.dtype}. {fix}")
    (scales,) = local_shards([scales])
    if scales.dtype is not torch.float32:
        raise ValueError(f"the {what} has scales of {scales.dtype}, but needs float32. {fix}")
    if not (scales.is_meta or format.could_write(scales)):
        raise ValueError(
            f"the {what} has a scale that would make the weights NaN. Load an earlier checkpoint."
        )


def _check_count(count: Any, owner: str) -> None:
    is_number = isinstance(count, (int, float)) or (
        isinstance(count, Tensor) and count.numel() == 1
    )
    if count is not None and not (is_number and 0 <= float(count) < _MOST_STEPS and count % 1 == 0):
        raise ValueError(
            f"the saved step of {owner} is {count!r}, but must be a whole number from 0 to "
            f"{_MOST_STEPS - 1}. The checkpoint is damaged."
        )


def _check_tensor(tensor: Tensor, signed: bool, what: str) -> None:
    (tensor,) = local_shards([tensor])
    if hasattr(tensor, "__tensor_flatten__"):
        raise ValueError(
            f"the saved {what} is a {type(tensor).__name__}, which is another library's format. "
            "Have that library turn its state into plain tensors, as `dequantize()` does."
        )
    if tensor.is_floating_point() and tensor.numel() and not (tensor.is_meta or tensor.is_sparse):
        # Both are NaN if any element is. A square that has overflowed only stops its weight.
        least, most = float(tensor.detach().amin()), float(tensor.detach().amax())
        for extreme in (least, most):
            if not (math.isfinite(extreme) if signed else extreme >= 0):
                raise ValueError(
                    f"the saved {what} holds {extreme:g}, which would make the weights NaN. "
                    "Load an earlier checkpoint."
                )
