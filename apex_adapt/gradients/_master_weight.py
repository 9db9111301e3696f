"""The type of a master weight."""

from __future__ import annotations

import weakref
from functools import wraps
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .. import _torch


class MasterWeight(nn.Parameter):
    """A parameter that stands in an optimizer for a model's 16-bit weight.

    - Its `.data` shares its version counter, so that no write goes unseen.
    - Before it is written to, it takes up any write to its weight.
    - Autograd never reaches it, so `grad` is a plain attribute, which is several times cheaper to
      set and to read than torch's.
    """

    __slots__ = ("_link", "grad")

    def __init__(self, *args: Any) -> None:
        self.grad = None
        self._link: Callable[[], Any] = _no_link
        self.register_hook(unserializable_hook(_refuse_backward))
        # torch's optimizers take their multi-tensor path only for the types on these lists.
        for types in _torch.foreach_supported_types:
            if MasterWeight not in types:
                types.append(MasterWeight)

    def attach(self, link: Any) -> None:
        self._link = weakref.ref(link)

    def release(self) -> None:
        self._link = _no_link

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)

    @property
    def requires_grad(self) -> bool:
        """That of the weight, which decides whether the pair is trained."""
        return _REQUIRES_GRAD.__get__(self._weight_or_self())

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _REQUIRES_GRAD.__set__(self._weight_or_self(), value)

    def requires_grad_(self, mode: bool = True) -> Any:
        self.requires_grad = mode
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "grad": self.grad}

    def _weight_or_self(self) -> Tensor:
        link = self._link()
        weight = link and link.weight()
        return self if weight is None else weight


def _no_link() -> None:
    return None


def _after_catching_up(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def write(self: MasterWeight, *args: Any, **kwargs: Any) -> Any:
        link = self._link()
        if link is not None:
            link.catch_up()
        return method(self, *args, **kwargs)

    return write


_REQUIRES_GRAD: Any = Tensor.requires_grad
_WRITES = {
    *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")),
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"),
    "detach",  # the result may be written to
}
for _name in _WRITES - set(vars(MasterWeight)):
    setattr(MasterWeight, _name, _after_catching_up(getattr(Tensor, _name)))


def _refuse_backward(grad: Tensor) -> None:
    raise RuntimeError(
        "the loss depends on a master weight, which takes no part in backward. Compute it from "
        "model.parameters(), not from the optimizer's."
    )


def withdraw_from_torch() -> None:
    for types in _torch.foreach_supported_types:
        if MasterWeight in types:
            types.remove(MasterWeight)
