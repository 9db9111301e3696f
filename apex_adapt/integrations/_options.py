"""The options of `amp.initialize`, kept until a framework has the models and optimizers."""

from __future__ import annotations

import inspect
from typing import Any, Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from .. import amp
from ..amp._options import half_dtype
from ..dispatch._runtime import prepare, runtime

_NAMES = set(inspect.signature(amp.initialize).parameters) - {"models", "optimizers"}

_ASK_FOR_A_SCALE = {
    "loss_scale",
    "dynamic_init_scale",
    "scale_growth_factor",
    "scale_backoff_factor",
    "scale_window",
    "min_loss_scale",
    "max_loss_scale",
}


class AmpOptions:
    """The first models settle the half dtype, so that all later ones and the scale agree."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if unknown := sorted(set(given) - _NAMES):
            raise TypeError(
                f"{unknown[0]!r} is not an option of amp.initialize, which takes "
                f"{', '.join(sorted(_NAMES))}."
            )
        self._options = {name: value for name, value in given.items() if value is not None}
        if self._options.get("combine_ddp"):
            raise ValueError(
                "the framework averages the gradients by itself. Leave combine_ddp out."
            )
        if self._options.get("num_losses", 1) != 1:
            raise ValueError("the framework's backward has no loss_id. Leave num_losses out.")
        self.half_dtype()  # A bad one is refused now.

    @property
    def opt_level(self) -> str:
        level: str = self._options.get("opt_level", "O1")
        return level

    def replace(self, **changes: Any) -> AmpOptions:
        return AmpOptions({**self._options, **changes})

    def with_defaults(self, **defaults: Any) -> AmpOptions:
        return AmpOptions({**defaults, **self._options})

    def half_dtype(self, models: Sequence[nn.Module] = ()) -> torch.dtype:
        """The 16-bit dtype that these models would get."""
        profile = self._options.get("profile")
        chosen = runtime() if profile is None else prepare(profile, "amp.initialize")
        dtypes = {param.dtype for model in models for param in model.parameters()}
        return half_dtype(self._options, chosen.profile, dtypes)

    def settle(self, models: Sequence[nn.Module]) -> torch.dtype:
        half = self._options["half_dtype"] = self.half_dtype(models)
        if half is torch.bfloat16 and _ASK_FOR_A_SCALE.isdisjoint(self._options):
            self._options["loss_scale"] = 1.0  # bfloat16 has fp32's range.
        return half

    def initialize(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        """Puts them under amp. It can be called again as more arrive."""
        if not models:  # An optimizer must not come under amp before its weights are cast.
            return
        self.settle(models)
        amp.initialize(list(models), list(optimizers), **self._options)


def split(arguments: Mapping[str, Any]) -> tuple[AmpOptions, dict[str, Any]]:
    """Separates amp's options from the arguments of a framework's constructor."""
    ours = {name: value for name, value in arguments.items() if name in _NAMES}
    theirs = {name: value for name, value in arguments.items() if name not in _NAMES}
    return AmpOptions(ours), theirs


def trains_in_16_bits(model: nn.Module) -> bool:
    """If so, loading fp32 masters into the model rounds them, until it is under amp."""
    return any(param.requires_grad and param.element_size() < 4 for param in model.parameters())
