"""The ways in which ranks come to have the same gradients. It has no public names."""

from __future__ import annotations

__all__: list[str] = []
