"""What a benchmark yields."""

from __future__ import annotations

from typing import Mapping, NamedTuple


class Row(NamedTuple):
    """One case, with a figure per column. A column's name has its unit, as in "Ours (ms)"."""

    case: str
    figures: Mapping[str, float | str]

    def __str__(self) -> str:
        cells = (f"{column} {formatted(value)}" for column, value in self.figures.items())
        return f"{self.case}: {', '.join(cells)}"


def formatted(figure: float | str) -> str:
    """A whole number as it is, and any other to three significant digits."""
    if isinstance(figure, str):
        return figure
    if isinstance(figure, int) or abs(figure) >= 100:
        return f"{figure:,.0f}"
    return f"{figure:#.3g}".rstrip(".")
