"""Adds up micro-batches whose sum has only 16 bits, with 8 more beside it.

In bf16 alone, 256 + 1 is 256. So during a block the earlier sum is kept out of autograd's reach,
and the new gradient is added by the kernel of SGD, as to a weight with a 24-bit master.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _torch
from ..dispatch import noise
from ..dispatch._column import Column
from ..dispatch._router import RuleRouter
from ..dispatch._runtime import runtime
from ..dispatch._walk import has_plain_storage
from ..dispatch.formats import GROUP, Place
from ..dispatch.rules import RULES, SgdOptions

_ADD = [SgdOptions(-1.0, 0.0, 0.0, 0.0, nesterov=False, decay_after_momentum=False)]


class _LowBits(NamedTuple):
    remainder: Tensor
    additions: Tensor  # Their number decides their random rounding.
    router: RuleRouter


def is_narrow(weight: Tensor) -> bool:
    """Whether its slot has a 16-bit sum that the kernel can add to."""
    total = weight._grad
    if total is None or total.element_size() != 2 or not has_plain_storage(total):
        return False
    return weight.requires_grad and not total.requires_grad and total.numel() > 0


class NarrowSums:
    """The low bits of some weights' sums. They count for less than one unit of a sum's last bit."""

    def __init__(self) -> None:
        self._low_bits: dict[int, _LowBits] = {}  # This and the next two are by the weight's id.
        self._aside: dict[int, tuple[Tensor, Tensor]] = {}
        self._hooks: dict[int, RemovableHandle] = {}
        self._rounds = 0

    def set_aside(self, weights: list[Tensor], is_sent: bool) -> None:
        """Takes the 16-bit sums out of these weights' slots, for the length of a backward pass.

        A gradient is added as it arrives, which frees it. But one that `is_sent` to other ranks
        must first be averaged, in memory that may be the sum's.
        """
        for weight in filter(is_narrow, weights):
            total: Any = weight._grad
            if is_sent:
                self._aside[id(weight)] = weight, total.clone()
                total.zero_()
            else:
                self._aside[id(weight)], weight._grad = (weight, total), None
                if id(weight) not in self._hooks:
                    self._hooks[id(weight)] = weight.register_post_accumulate_grad_hook(self.add)

    def split(self, weight: Tensor, part: Tensor) -> None:
        """Sets only `part` aside. The rest of the sum stays in the slot, to be sent."""
        total: Any = weight._grad
        self._add_precisely(id(weight), total, -part)
        self._aside[id(weight)] = weight, part

    def even_out(self, is_later_round: bool) -> None:
        """The sums are to be averaged. Ranks must then round alike, whatever each added before."""
        self._low_bits, self._rounds = {}, self._rounds + is_later_round

    def is_aside(self, weight: Tensor) -> bool:
        return id(weight) in self._aside

    @_torch.disable_dynamo
    def add(self, weight: Tensor) -> None:
        """Puts the weight's sum back in its slot, with whatever has arrived there since."""
        if id(weight) not in self._aside:
            return
        total, new = self._aside.pop(id(weight))[1], weight._grad
        if new is not None and (new.requires_grad or not has_plain_storage(new)):
            total = total + new
        elif new is not None:
            self._add_precisely(id(weight), total, new)
            total = total if self._hooks else new.copy_(total)
        weight._grad = total

    def finish(self) -> None:
        for weight, _ in list(self._aside.values()):
            self.add(weight)
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def forget(self, weight: Tensor) -> None:
        self._aside.pop(id(weight), None)
        self._low_bits.pop(id(weight), None)

    def clear(self) -> None:
        self._low_bits, self._aside, self._rounds = {}, {}, 0

    def _add_precisely(self, key: int, total: Tensor, new: Tensor) -> None:
        low = self._low_bits.get(key)
        if (
            low is None
            or low.remainder.shape != total.shape
            or low.remainder.device != total.device
        ):
            rule: Any = RULES["sgd"]
            device = runtime().scalar_device(rule.op, total.device)
            low = self._low_bits[key] = _LowBits(
                torch.zeros_like(total, dtype=torch.int8),
                torch.full((), self._rounds << 10, dtype=torch.int32, device=device),
                RuleRouter(rule, places={0: Place(GROUP, noise.stream(0, 0), 0)}),
            )
        low.additions.add_(1)
        row = {"grad": new, "param": total, "remainder": low.remainder, "step": low.additions}
        low.router({role: Column.of([tensor]) for role, tensor in row.items()}, _ADD)
