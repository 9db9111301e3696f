"""The type of a master weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from .. import _torch


class MasterWeight(nn.Parameter):
    """A parameter whose `.data` shares its version counter, so that no write goes unseen.

    Autograd never reaches a master, so `grad` is a plain attribute, which is several times cheaper
    to set and to read than torch's.
    """

    __slots__ = ("grad",)

    def __init__(self, *args: Any) -> None:
        self.grad = None
        self.register_hook(unserializable_hook(_refuse_backward))
        # torch's optimizers take their multi-tensor path only for the types on these lists.
        for types in _torch.foreach_supported_types:
            if MasterWeight not in types:
                types.append(MasterWeight)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


def _refuse_backward(grad: Tensor) -> None:
    raise RuntimeError(
        "the loss depends on a master weight, which takes no part in backward. Compute it from "
        "model.parameters(), not from the optimizer's."
    )


def withdraw_from_torch() -> None:
    for types in _torch.foreach_supported_types:
        if MasterWeight in types:
            types.remove(MasterWeight)
