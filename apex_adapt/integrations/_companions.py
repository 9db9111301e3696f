"""The models that a trainer holds beside the one it trains: references, teachers, reward models.

They must compute as that one does, or a policy differs from its reference before any update.
"""

from __future__ import annotations

from types import MethodType
from typing import Any, Sequence

from torch import nn

from ..layers import fuse_layers
from ..layers._fuse._swap import Fused
from ._options import AmpOptions


def take_from(accelerator: Any) -> list[nn.Module]:
    """The models that a trainer's constructor prepared, freed of Accelerate's own casts."""
    models, accelerator._models = accelerator._models, []
    for model in models:
        # Accelerate's own unwrapping would also strip the `forward` that TRL has put there.
        forward = vars(model).pop("_original_forward", None)
        if forward == MethodType(type(model).forward, model):
            del model.forward
        elif forward is not None:
            model.forward = forward
    return list(models)


def follow(
    models: Sequence[nn.Module], companions: Sequence[nn.Module], options: AmpOptions
) -> None:
    """Gives the companions the precision of `models`, and their fusion."""
    if any(isinstance(module, Fused) for model in models for module in model.modules()):
        for companion in companions:
            fuse_layers(companion)
    options.settle(models)
    # Without optimizers, none gets masters on the device. `keep_fp32` may name only the models.
    options.replace(verbosity=0).initialize([*models, *companions], [])
