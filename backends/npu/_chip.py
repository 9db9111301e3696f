"""What the chip reports, its storage formats, constants on it, and its float-status register."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any, Callable

import torch
from torch import Tensor

_BASE_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW; the rest reorder and pad their elements
_STATUS_LENGTH = 8


def npu() -> Any:
    """`torch.npu`, which exists once torch_npu is loaded."""
    return vars(torch)["npu"]


@lru_cache(maxsize=None)
def problem() -> str | None:
    """Why a loaded torch_npu has no device to offer, or None."""
    if not npu().is_available():
        return "torch_npu finds no device. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES."
    try:
        if not npu().is_initialized():  # or every rank would take memory on the first card
            npu().set_device(_launchers_card())
        facts()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        return f"torch_npu cannot start the device ({cause}). Install one that supports this chip."
    return None


def device() -> torch.device:
    """torch's current card. While that is still the first, a launcher's LOCAL_RANK decides."""
    return torch.device("npu", npu().current_device() or _launchers_card())


def _launchers_card() -> int:
    return max(int(os.environ.get("LOCAL_RANK") or 0), 0) % npu().device_count()


@lru_cache(maxsize=None)
def facts() -> dict[str, object]:
    return {
        "chip": npu().get_device_name(),
        # On A2 and A3 the environment can switch saturation on, so the name does not tell.
        "overflow": "inf_nan" if npu().utils.is_support_inf_nan() else "saturation",
        "bfloat16": npu().is_bf16_supported(),
    }


def saturates() -> bool:
    return facts()["overflow"] == "saturation"


def is_first_generation() -> bool:
    """Ask for a capability: the bare name Ascend910B is a first-generation chip too."""
    return not facts()["bfloat16"]


def has_base_format(tensor: Tensor) -> bool:
    """Whether the elements lie in memory as the strides say."""
    return torch.ops.npu.get_npu_format(tensor) in _BASE_FORMATS


@lru_cache(maxsize=16)
def constant(value: float, device: torch.device) -> Tensor:
    """Read-only. It is filled on the device, since a copy from the host would cost a sync."""
    return torch.full((), value, dtype=torch.float32, device=device)


def read_later(values: Tensor) -> Callable[[bool], list[float] | None]:
    """Copies to pinned memory, since a copy to any other would wait for the stream."""
    copy = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    copy.copy_(values, non_blocking=True)
    arrived = npu().current_stream(values.device).record_event()

    def read(wait: bool) -> list[float] | None:
        if wait:
            arrived.synchronize()
        return copy.tolist() if wait or arrived.query() else None

    return read


def take_overflow_status(found_inf: Tensor) -> None:
    """Unlike `torch.npu.get_npu_overflow_flag`, this stays on the device and costs no sync."""
    if not saturates():
        raise RuntimeError(
            f"this {facts()['chip']} is in inf/NaN mode, where its status register stays clear. "
            "Set `overflow_check: auto` in the profile."
        )
    status = torch.ops.npu.npu_get_float_status(found_inf.new_zeros(_STATUS_LENGTH))
    found_inf.masked_fill_(status[0] != 0, 1)
    torch.ops.npu.npu_clear_float_status(found_inf.new_zeros(_STATUS_LENGTH))
