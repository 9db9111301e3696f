"""Lightning's fine-tuning callbacks, which look for the model's weights in `param_groups`.

At O2 an optimizer holds their masters there.
"""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import Any, Callable, Iterator

from ..amp._optimizer import gradients_of
from ..weights._master import weights_of


@contextmanager
def showing_weights(callback: Any) -> Iterator[None]:
    """Within the block, the hooks of a `BaseFinetuning` find weights in place of masters."""
    patches = {
        "on_fit_start": functools.partial(_run_on_weights, callback.on_fit_start),
        "on_train_epoch_start": functools.partial(_run_on_weights, callback.on_train_epoch_start),
        "_store": functools.partial(_store_weights, callback._store),
    }
    vars(callback).update(patches)
    try:
        yield
    finally:
        for name in patches:
            del vars(callback)[name]


def _run_on_weights(hook: Callable[..., None], trainer: Any, module: Any) -> None:
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = weights_of(group["params"])
    try:
        hook(trainer, module)
    finally:
        # The masters must be back before a resume, which casts the state to their dtype.
        for gradients in filter(None, map(gradients_of, trainer.optimizers)):
            gradients.refresh()


def _store_weights(
    store: Callable[..., None], module: Any, index: int, count: int, groups: list[dict[str, Any]]
) -> None:
    """A group that the hook has just added got its masters at once."""
    store(module, index, count, [{**x, "params": weights_of(x["params"])} for x in groups])
