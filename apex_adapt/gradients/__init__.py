"""The life of an optimizer's gradients, from backward to the step. It has no public names."""

from __future__ import annotations

__all__: list[str] = []
