"""Which vendor's device the script is told that it has.

A script that imports torch_npu was written for Ascend, where torch has no CUDA unless the script
also imports `transfer_to_npu`. Any other script was written for CUDA.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from ._target import Target

_TRANSFER = "torch_npu.contrib.transfer_to_npu"


def is_for_ascend(frame: FrameType) -> bool:
    """`frame` is the script's."""
    if getattr(sys.modules.get("torch_npu"), "__file__", None):
        # torch itself imports the real one, so only the script's own names can tell.
        return "torch_npu" in frame.f_globals or hasattr(sys.modules["__main__"], "torch_npu")
    return "torch_npu" in sys.modules or "torch.npu" in sys.modules


def sees(vendor: str, target: Target, frame: FrameType) -> bool:
    """Whether the script is told that it has a device of `vendor`. A real one is never hidden."""
    if vendor != "cuda" or target.device_type == "cuda" or _TRANSFER in sys.modules:
        return True
    return not is_for_ascend(frame)


class TypeName(str):
    """What `x.type()` gives the script. It equals the real name, and either vendor's."""

    __hash__ = str.__hash__
    _spellings: tuple[str, ...]

    @classmethod
    def of(cls, real: str, frame: FrameType) -> TypeName:
        """`real` is torch's name for the type, and `frame` is the script's."""
        cuda, npu = (f"torch.{vendor}.{real.rpartition('.')[2]}" for vendor in ("cuda", "npu"))
        name = cls(npu if is_for_ascend(frame) else cuda)
        name._spellings = (real, cuda, npu)
        return name

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A checkpoint gets a plain string, which loads without this package."""
        return str, (str(self),)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, str) and str(other) in self._spellings

    def __ne__(self, other: Any) -> bool:
        return not self == other
