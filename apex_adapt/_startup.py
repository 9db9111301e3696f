"""Imports torch, which fails outright if a device extension that it loads is broken."""

from __future__ import annotations

import importlib
import os
import re
from importlib import metadata

_SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _import_torch() -> None:
    try:
        importlib.import_module("torch")
    except RuntimeError as error:
        failed = re.search(r"Failed to load the backend extension: (\w+)", str(error))
        if failed is None:
            raise
        os.environ.pop(_SWITCH, None)  # it was on; torch_npu turns it off and dies halfway
        problem = f"torch cannot load {failed[1]} ({_first_line(error.__cause__)}). "
        problem += _diagnose(failed[1]) or ""
        raise ImportError(f"{problem} To go on without it, set {_SWITCH}=0.") from error


def _first_line(cause: BaseException | None) -> str:
    return str(cause).strip().partition("\n")[0]


def _diagnose(extension: str) -> str | None:
    entries = (entry for package in metadata.distributions() for entry in package.entry_points)
    for entry in entries:
        if (entry.group, entry.name) == ("apex_adapt.diagnoses", extension):
            return entry.load()()
    return None


_import_torch()
