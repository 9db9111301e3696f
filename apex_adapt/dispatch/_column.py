"""A column: the tensors that play one role in an op, with their addresses and layout."""

from __future__ import annotations

from typing import Iterable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ._shards import local_shards
from ._walk import Survey, has_plain_storage, survey

ABSENT = torch.empty(0, dtype=torch.bool, device="cpu")
"""Stands for None in a column, so that a pass needs no branch."""


class Column:
    __slots__ = ("addresses", "layout", "shared_version", "survey", "tensors")

    def __init__(self, tensors: list[Tensor], found: Survey) -> None:
        self.tensors = tensors
        self.survey, self.layout = found, found.layout
        self.addresses = memoryview(found.addresses).cast("Q")
        self.shared_version: SharedVersion | None = None

    @classmethod
    def of(cls, tensors: Iterable[Tensor], shared_version: SharedVersion | None = None) -> Column:
        listed = list(tensors)
        column = cls(listed, survey(listed))
        if shared_version is not None and all(x is ABSENT or x in shared_version for x in listed):
            column.shared_version = shared_version
        return column

    def local(self) -> list[Tensor]:
        """The tensors, with this rank's shard in place of each DTensor."""
        return local_shards(self.tensors) if self.survey.of_shards else self.tensors

    def changed(self) -> bool:
        """Whether some tensor has been given other storage, or another view of its storage."""
        return survey(self.tensors, self.survey) != self.survey

    def moved(self) -> bool:
        """Like `changed` and never slower, but it may miss another view at the same address."""
        return survey(self.tensors, self.survey, quick=True) != self.survey

    def present(self) -> list[int]:
        return [row for row, tensor in enumerate(self.tensors) if tensor is not ABSENT]


class SharedVersion:
    """Tensors that share a version counter, so that one bump covers thousands of them."""

    def __init__(self) -> None:
        self.heads: dict[torch.device, Tensor] = {}  # To bump one is to bump its members.
        self._members: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._members

    def aliases(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Members over the same memory as `tensors`. Made together, they are also quick to walk."""
        result = list(tensors)
        for row, tensor in enumerate(tensors):
            if tensor is not ABSENT and tensor not in self and has_plain_storage(tensor):
                if tensor.device not in self.heads:
                    self.heads[tensor.device] = torch.empty(0, device=tensor.device)
                member = result[row] = self.heads[tensor.device].detach()
                member.data = tensor
                self._members[id(member)] = member
        return result
