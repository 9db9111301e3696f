"""No tensor is marked as precise any more: see `_mixed`."""

from __future__ import annotations

from typing import Any


def is_precise(value: Any) -> bool:
    return False


def plain(value: Any) -> Any:
    return value


precise = plain
