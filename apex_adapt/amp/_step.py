"""A stock optimizer's `step` under amp: no casts, no step after an overflow, and closures."""

from __future__ import annotations

import copy
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.optim import LBFGS

from ..dispatch._walk import versions
from ..gradients._gradients import Gradients
from . import _casts

Closure = Callable[[], Any]


def stock_step(
    inner: Callable[..., Any], closure: Closure | None, optimizer: Any, gradients: Gradients
) -> Any:
    guarded = closure and _GuardedClosure(closure, optimizer, gradients)
    result = None
    with _casts.disable_casts():
        if guarded or not gradients.begin_step().skip:
            with _on_masters(optimizer, gradients), suppress(_Abandoned):
                result = inner(guarded.start()) if guarded else inner()
        gradients.end_step()
    return guarded.loss if guarded and guarded.abandoned else result


@contextmanager
def _on_masters(optimizer: Any, gradients: Gradients) -> Iterator[None]:
    """Adopts the weights before the update and writes them after, inside the user's hooks."""
    masters, written = gradients.rows.masters, False

    def write(*_: Any) -> None:
        nonlocal written
        written = True
        masters.write_weights()

    masters.adopt_weights()
    with ExitStack() as hooks:
        hooks.enter_context(masters.stepping())
        if optimizer._optimizer_step_pre_hooks:
            hooks.enter_context(
                optimizer.register_step_pre_hook(lambda *_: masters.adopt_weights())
            )
        first = hooks.enter_context(optimizer.register_step_post_hook(write))
        optimizer._optimizer_step_post_hooks.move_to_end(first.id, last=False)
        yield
    if written:
        masters.values()  # A subclass may have written to them after its parent's step.
    else:
        write()


class _Abandoned(Exception):
    """Unwinds a stock optimizer's step when its closure has overflowed."""


class _GuardedClosure:
    """Never lets a stock optimizer see the gradients of an overflow.

    An overflow in the first evaluation skips the step. A later one comes when the optimizer is
    under way, so it is repeated at the lower scale for as long as the scale falls.
    """

    def __init__(self, closure: Closure, optimizer: Any, gradients: Gradients) -> None:
        self._closure, self._optimizer, self._gradients = closure, optimizer, gradients
        self._casts_on = _casts.active() is not None
        self._evaluations = 0
        self.abandoned, self.loss = False, None
        gradients.refresh()

    def start(self) -> Closure:
        self._versions = versions(self._gradients.rows.params)
        self._undo = _snapshot(self._optimizer) if isinstance(self._optimizer, LBFGS) else None
        return self._evaluate

    def _evaluate(self) -> Any:
        gradients = self._gradients
        under_way = self._evaluations > 0 or versions(gradients.rows.params) != self._versions
        self._evaluations += 1
        if under_way:
            gradients.rows.masters.write_weights()
        while True:
            with _casts.switched(self._casts_on), torch.enable_grad():
                loss = self._closure()
            if not gradients.begin_step().skip:
                gradients.rows.masters.adopt_weights()  # The closure may write.
                return loss
            if not (under_way and gradients.overflow.scale_fell()):
                break
            gradients.zero(set_to_none=True)
        if self._undo is not None:
            self._undo()
        elif under_way:
            raise RuntimeError(
                f"the closure's gradients are inf or NaN in the middle of a step of "
                f"{self._optimizer.__class__.__name__}, and the loss scale cannot fall. Check the "
                "loss, or use loss_scale='dynamic'."
            )
        self.abandoned, self.loss = True, loss
        raise _Abandoned


def _snapshot(optimizer: LBFGS) -> Callable[[], None]:
    """LBFGS edits its lists of history in place, but not the tensors in them."""
    params: list[Tensor] = optimizer.param_groups[0]["params"]
    values = [param.detach().clone() for param in params]
    state = {
        param: {k: v.clone() if isinstance(v, Tensor) else copy.copy(v) for k, v in entry.items()}
        for param, entry in optimizer.state.items()
    }

    def undo() -> None:
        for param, value in zip(params, values):
            param.detach().copy_(value)
        optimizer.state.clear()
        optimizer.state.update(state)

    return undo
