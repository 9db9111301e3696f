"""amp in the `Trainer` of transformers 5, and in its subclasses such as TRL's."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from ..optimizers import FusedAdamW
from ._options import AmpOptions, trains_in_16_bits
from ._require import require

require("transformers")

from transformers import Trainer  # noqa: E402

from .accelerate import AmpAccelerator  # noqa: E402

__all__ = ["with_amp"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def with_amp(trainer: AnyTrainer, *, storage: Any = None, **options: Any) -> AnyTrainer:
    """Makes a trainer use amp for its mixed precision, in place, and returns it.

    Where the trainer would build torch's AdamW, its default, it builds `FusedAdamW` instead.

    Args:
        trainer: one that has not trained yet, with `fp16` and `bf16` off.
        storage: how that `FusedAdamW` stores its state.
        options: those of `amp.initialize`. With bfloat16 the loss is not scaled, unless an option
            asks for it.
    """
    amp_options = AmpOptions(options)
    _refuse_conflicts(trainer, storage)
    AmpAccelerator._take_over(trainer.accelerator, amp_options)
    _build_fused_adamw(trainer, {} if storage is None else {"storage": storage})
    _make_masters_before_loading(trainer, amp_options)
    return trainer


def _refuse_conflicts(trainer: Any, storage: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"with_amp takes a transformers.Trainer; got {type(trainer).__name__}")
    args = trainer.args
    if isinstance(trainer.accelerator, AmpAccelerator) or trainer.state.global_step:
        raise ValueError("call with_amp once on a trainer, before it trains.")
    for name in ("fp16", "bf16", "fp16_full_eval", "bf16_full_eval"):
        if getattr(args, name):
            raise ValueError(
                f"{type(args).__name__} has {name}=True, but amp does the mixed precision here. "
                f"Pass it {name}=False, and choose with with_amp(half_dtype=)."
            )
    if args.n_gpu > 1:
        raise ValueError(
            f"the trainer would run DataParallel over {args.n_gpu} devices, which bypasses its "
            "accelerator and so amp. Launch with torchrun, or make only one device visible."
        )
    brings_optimizer = trainer.optimizer or trainer.optimizer_cls_and_kwargs
    builds_adamw = args.optim in ("adamw_torch", "adamw_torch_fused") and not brings_optimizer
    if storage is not None and not builds_adamw:
        raise ValueError(
            "storage= applies to the trainer's default AdamW, but this trainer has another "
            "optimizer. Pass storage= to a fused optimizer of your own instead."
        )


def _build_fused_adamw(trainer: Any, extra: dict[str, Any]) -> None:
    """The trainer's own choice still reads the arguments, which a search may change later."""
    choose = trainer.get_optimizer_cls_and_kwargs

    def choose_fused(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        kind, settings = choose(*args, **kwargs)
        if kind is not torch.optim.AdamW:
            return kind, settings
        settings.pop("fused", None)
        return FusedAdamW, {**settings, **extra}

    trainer.get_optimizer_cls_and_kwargs = choose_fused


def _make_masters_before_loading(trainer: Any, options: AmpOptions) -> None:
    """The trainer loads weights before it prepares, so a 16-bit model would round its masters."""
    load = trainer._load_from_checkpoint

    def load_into_masters(*args: Any, **kwargs: Any) -> None:
        if trains_in_16_bits(trainer.model) and not trainer.is_fsdp_enabled:  # FSDP prepares first
            options.initialize([trainer.model], [trainer.create_optimizer()])
        load(*args, **kwargs)

    trainer._load_from_checkpoint = load_into_masters
