"""For torch_npu's fused optimizers, which read only the gradients that they first saw.

Such an optimizer moves those tensors into a buffer of its own, and counts on backward to add to
them in place. Under amp a backward pass makes new tensors, whose values must be copied over.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterator

import torch
from torch import Tensor


def captures_grads(optimizer: Any) -> bool:
    return getattr(optimizer, "is_fused_optimizer", False)


class CaptiveGrads:
    """With any other optimizer it does nothing."""

    def __init__(self) -> None:
        self._grads: dict[Tensor, Tensor] = {}

    @contextmanager
    def watching(self, optimizer: Any) -> Iterator[None]:
        """Goes round the optimizer's own methods. Any of them may be the one that captures."""
        yield
        if not self._grads and getattr(optimizer, "is_params_grads_combined", False):
            params = (param for group in optimizer.param_groups for param in group["params"])
            self._grads = {param: param.grad for param in params if param.grad is not None}

    def filling_after(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def evaluate() -> Any:
            loss = closure()
            self.fill()
            return loss

        return evaluate

    @torch.no_grad()
    def fill(self) -> None:
        for param, captive in self._grads.items():
            if param.grad is None:
                captive.zero_()
            elif param.grad is not captive:
                param.grad = captive.copy_(param.grad)
