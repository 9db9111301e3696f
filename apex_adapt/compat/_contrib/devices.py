"""What apex's modules ask of a device, answered for any."""

from __future__ import annotations

from typing import Any

import torch

from ...dispatch import device


def driver() -> Any:
    """torch's namespace for the profile's device, which has only what that device can do."""
    return getattr(torch, device().type)


def get_cc_and_sm_count(device_index: int) -> tuple[tuple[int, int], int]:
    """A GPU's compute capability and its number of multiprocessors. Other devices give zeros."""
    read = getattr(driver(), "get_device_properties", None)
    found = read(device_index) if read else None
    major, minor, count = (
        getattr(found, name, None) or 0 for name in ("major", "minor", "multi_processor_count")
    )
    return (major, minor), count
