"""amp under Accelerate's FSDP2. The shards are the fp32 masters, and are gathered in 16 bits."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import nn

from ..dispatch._shards import any_distributed
from ._options import AmpOptions


def as_o1(options: AmpOptions) -> AmpOptions:
    """FSDP2 itself does what O2 would, so both levels leave amp the ops and the scale."""
    if options.opt_level not in ("O1", "O2"):
        raise ValueError(f"under FSDP2, opt_level must be 'O1' or 'O2'; got {options.opt_level!r}")
    return options.replace(opt_level="O1")


def before_sharding(models: Sequence[nn.Module], plugin: Any, options: AmpOptions) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy  # public from torch 2.6

    half = options.settle(models)
    if plugin.mixed_precision_policy is None:
        plugin.mixed_precision_policy = MixedPrecisionPolicy(half, reduce_dtype=torch.float32)
    for model in models:
        for param in model.parameters():
            if param.requires_grad and param.element_size() < 4 and not any_distributed([param]):
                param.data = param.data.float()


def sharded_companions(trainer: Any) -> list[nn.Module]:
    """TRL shards a reference or a teacher by itself, so the accelerator has no record of it."""
    if not trainer.is_fsdp_enabled:
        return []
    held: list[Any] = []
    for value in vars(trainer).values():
        held += value.values() if isinstance(value, dict) else [value]
    others = (x for x in held if isinstance(x, nn.Module) and x is not trainer.model)
    found = [model for model in others if any_distributed(list(model.parameters()))]
    if found and trainer.accelerator.state.fsdp_plugin.mixed_precision_policy is None:
        raise ValueError(
            f"the trainer has sharded a {type(found[0]).__name__} without mixed precision, so that "
            "model would compute differently from the one it trains. Give the trainer's arguments "
            "bf16=True or fp16=True."
        )
    return found
