"""What `.grad` gives from a sharded step until the script clears it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

SPENT = (
    "a sharded optimizer's step has used up the gradients, so they cannot be read, added to or "
    "stepped with again. Call zero_grad() on the optimizer or the model first, and take "
    "optimizer.grad_norm() before the step."
)

_VIEWS_AND_MOVES = ("detach", "alias", "clone", "_to_copy")
_CLEARS = ("zero_", "_foreach_zero_")


class SpentGrad(Tensor):
    """A gradient without values. It can be cleared, or moved with its model, and nothing else.

    A read of `.grad` cannot simply raise, since most ways to clear it begin with one.
    """

    weight: Tensor

    def __new__(cls, weight: Tensor) -> SpentGrad:
        kind: Any = {"dtype": weight.dtype, "device": weight.device}
        self = Tensor._make_wrapper_subclass(cls, weight.shape, **kind)
        self.weight = weight
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SpentGrad(size={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = op.overloadpacket.__name__
        if name in _VIEWS_AND_MOVES:
            return cls(args[0].weight)
        if name not in _CLEARS:
            raise RuntimeError(SPENT)
        is_one = isinstance(args[0], Tensor)
        for grad in args if is_one else args[0]:
            if isinstance(grad, cls):
                grad.weight.grad = torch.zeros_like(grad.weight)
            else:
                grad.zero_()
        return args[0] if is_one else None
