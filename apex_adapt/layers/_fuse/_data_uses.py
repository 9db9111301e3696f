"""Counts the uses of `.data`, through which a tensor can be changed without autograd's knowledge.

Straight-through quantizers do that to a layer's input, as in `x.data = x.data.sign()`.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...dispatch._patches import watched_data


class _WatchedData:
    """In the place of torch's descriptor, which a lookup of `Tensor.data` still finds."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.uses = 0

    def __get__(self, tensor: Tensor | None, cls: type | None = None) -> Any:
        if tensor is not None and not isinstance(tensor, nn.Parameter):
            self.uses += 1
        return self._original.__get__(tensor, cls)

    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        if not isinstance(tensor, nn.Parameter):
            self.uses += 1
        self._original.__set__(tensor, value)


def data_uses() -> object:
    """Two answers are equal only if no `.data` but a parameter's was used between them."""
    if not isinstance(vars(Tensor).get("data"), _WatchedData):
        watched_data.apply(_WatchedData)
    watch = vars(Tensor)["data"]
    return watch, watch.uses
