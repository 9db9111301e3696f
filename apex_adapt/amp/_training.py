"""What a training loop calls."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..gradients._block import Block
from ..gradients._gradients import Gradients
from ..weights._master import unsettled
from ..weights._masters import publish
from . import _casts, _optimizer
from ._scaler import LossScaler
from ._state import Setup, _amp_state


@_torch.disable_dynamo
def scale_loss(
    loss: Tensor,
    optimizers: Optimizer | Sequence[Optimizer],
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> ContextManager[Tensor]:
    """Yields the scaled loss to call `backward` on. After the block, every `.grad` is unscaled.

    If any is inf or NaN, the scale falls and the optimizers skip their next step.

    Args:
        optimizers: one or several. Any other whose parameters the loss reaches takes part too.
        loss_id: which of `initialize`'s `num_losses` scalers to use.
        model: not needed; apex has it too, and never reads it.
        delay_unscale: leave the scale's update, and the averaging of `combine_ddp` or a sharded
            optimizer, to a later block or the step.
        delay_overflow_check: leave only the scale's update to a later block or the step.
    """
    listed = _optimizer.as_list(optimizers)
    if _amp_state.disabled and not any(map(_optimizer.gradients_of, listed)):
        return _Uncompiled(nullcontext(loss))
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss must be a tensor; got {type(loss).__name__}")
    setup = _newest_setup(listed)
    scaler, members = _scaler(setup, loss_id), []
    for optimizer in listed:  # One that `initialize` has not seen joins the setup.
        members.append(_optimizer.gradients_of(optimizer) or _optimizer.join(optimizer, setup))
    _amp_state.loaded = []
    block = Block(members, scaler, setup.options.skips_overflows, delay_unscale)
    loss = loss if loss.dtype is torch.float64 else loss.float()
    return _Uncompiled(_run(block, loss, delay_overflow_check))


class _Uncompiled:
    """A context that `torch.compile` enters and leaves without tracing it."""

    def __init__(self, context: ContextManager[Tensor]) -> None:
        self._context = context

    @_torch.disable_dynamo
    def __enter__(self) -> Tensor:
        return self._context.__enter__()

    @_torch.disable_dynamo
    def __exit__(self, *exception: Any) -> bool | None:
        return self._context.__exit__(*exception)


@contextmanager
def _run(block: Block, loss: Tensor, delay_overflow_check: bool) -> Iterator[Tensor]:
    try:
        with _casts.switched(False):
            scaled = block.open(loss)
            try:
                yield scaled
            except BaseException:
                block.abandon()
                raise
            block.close(delay_overflow_check)
    except BaseException:
        block.give_up()
        raise


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The tensors that the optimizer updates. Each has the same `.grad` as its weight."""
    inner = getattr(optimizer, "optimizer", None)  # as in Accelerate's wrapper
    gradients = _optimizer.gradients_of(optimizer) or _optimizer.gradients_of(inner)
    if gradients is not None:
        _show_masters(gradients)
    for group in optimizer.param_groups:
        yield from group["params"]


@_torch.disable_dynamo
def _show_masters(gradients: Gradients) -> None:
    """Between backward and the step a script is after the gradients, and this would be wasted."""
    masters = gradients.refresh().masters
    # A state dict's entries may have been written to.
    publish(list(unsettled), keeps_watching=True)
    if gradients.is_stepped:
        masters.watch()


@_torch.disable_dynamo
def get_loss_scale(optimizer: Optimizer | None = None, loss_id: int = 0) -> float:
    """The current loss scale of `optimizer`, or of the newest `initialize`. It costs a sync."""
    if _amp_state.disabled and _optimizer.gradients_of(optimizer) is None:
        return 1.0
    setup = _newest_setup([] if optimizer is None else _optimizer.as_list(optimizer))
    if optimizer is None:
        setup = _amp_state.training_setups()[0]
    return _scaler(setup, loss_id).loss_scale()


@_torch.disable_dynamo
def last_step_skipped(optimizer: Optimizer) -> bool:
    """Whether amp skipped the optimizer's latest `step` for an overflow. It costs a sync."""
    (optimizer,) = _optimizer.as_list(optimizer)
    gradients = _optimizer.gradients_of(optimizer)
    if gradients is None:
        return False
    gradients.overflow.report(wait=True)
    return bool(gradients.overflow.last_skip)


def _newest_setup(optimizers: list[Optimizer]) -> Setup:
    if not _amp_state.setups:
        raise RuntimeError("amp is not initialized. Call amp.initialize(model, optimizer) first.")
    theirs = list(map(_optimizer.setup_of, optimizers))
    for setup in _amp_state.setups:
        if setup in theirs:
            return setup
    return _amp_state.setups[0]


def _scaler(setup: Setup, loss_id: int) -> LossScaler:
    if loss_id not in range(len(setup.scalers)):
        raise ValueError(
            f"loss_id is {loss_id!r}, but amp.initialize was called with "
            f"num_losses={len(setup.scalers)}. Raise num_losses above the highest loss_id."
        )
    return setup.scalers[loss_id]
