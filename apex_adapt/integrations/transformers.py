"""amp in the `Trainer` of transformers 5, and in its subclasses such as TRL's."""

from __future__ import annotations

import functools
from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterator, TypeVar

import torch
from torch import nn

from ..dispatch._shards import any_distributed
from ..layers._fuse._loss import skipping_logits
from ..optimizers import FusedAdamW
from ..optimizers._engine import is_sharded
from ..parallel import sharded
from . import _companions, _fsdp
from ._options import AmpOptions, trains_in_16_bits
from ._require import require

require("transformers")

from transformers import Trainer  # noqa: E402

from .accelerate import AmpAccelerator  # noqa: E402

__all__ = ["with_amp"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def with_amp(
    trainer: AnyTrainer,
    *,
    storage: Any = None,
    shard: bool = False,
    offload: bool = False,
    step_in_backward: bool = False,
    **options: Any,
) -> AnyTrainer:
    """Makes a trainer use amp for its mixed precision, in place, and returns it.

    Where the trainer would build torch's AdamW, its default, it builds `FusedAdamW` instead. Its
    reference, teacher and reward models get the precision and the fusion of the one it trains.

    Args:
        trainer: one that has not trained yet. Its `bf16` or `fp16` chooses the half dtype.
        storage: how that `FusedAdamW` stores its state.
        shard: whether its state and the gradients are split over the ranks, in place of DDP.
        offload: whether its state lies in the host's memory.
        step_in_backward: whether it updates the weights during backward, and frees the gradients.
        options: those of `amp.initialize`. With bfloat16 the loss is not scaled, unless an option
            asks for it.
    """
    amp_options = AmpOptions(options)
    asked = dict(storage=storage, shard=shard, offload=offload, step_in_backward=step_in_backward)
    adamw = {name: value for name, value in asked.items() if value}
    _refuse_conflicts(trainer)
    _refuse_for_adamw(trainer, adamw)
    if step_in_backward:  # Some profiles choose flat buffers, which keep every gradient.
        amp_options = amp_options.with_defaults(combine_grad=False)
    accelerator, companions = trainer.accelerator, _fsdp.sharded_companions(trainer)
    AmpAccelerator._take_over(accelerator, amp_options)
    companions += [x for x in _companions.take_from(accelerator) if x is not trainer.model]
    accelerator._companions = companions
    vars(trainer).update(_adamw_options=adamw)
    trainer.__class__ = _with_mixin(type(trainer))
    return trainer


def _with_mixin(kind: type) -> Any:
    """It keeps the name, which goes into model cards."""
    return type(kind.__name__, (_UnderAmp, kind), {"__module__": kind.__module__})


class _UnderAmp(Trainer):
    """Comes before the trainer's own class."""

    _adamw_options: dict[str, Any]

    def create_accelerator_and_postprocess(self) -> None:
        """Each trial of a hyperparameter search makes a new accelerator."""
        before = self.accelerator
        super().create_accelerator_and_postprocess()
        AmpAccelerator._take_over(self.accelerator, before._amp_options)
        self.accelerator._companions = before._companions

    def get_optimizer_cls_and_kwargs(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        kind, settings = super().get_optimizer_cls_and_kwargs(*args, **kwargs)
        if kind is not torch.optim.AdamW:
            return kind, settings
        settings = {**settings, **self._adamw_options}
        for name in ("fused", "step_in_backward"):
            settings.pop(name, None)
        shards = settings.pop("shard", False) and self.args.world_size > 1
        return sharded(FusedAdamW) if shards else FusedAdamW, settings

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and "step_in_backward" in self._adamw_options:
            limit = self.args.max_grad_norm
            optimizer.step_in_backward(limit if limit > 0 else None)
        return optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._logits(unwanted=False):
            return super().training_step(*args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with self._logits(unwanted=prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def _logits(self, unwanted: bool) -> ContextManager[None]:
        """A `compute_loss` of the user's or of TRL's may read the logits beside the loss."""
        if getattr(self.compute_loss, "__func__", None) is not Trainer.compute_loss:
            return skipping_logits(self.model, False)
        return skipping_logits(self.model, True) if unwanted else nullcontext()

    def _wrap_model(self, model: nn.Module, training: bool = True, *args: Any, **kw: Any) -> Any:
        """A second `train` finds the model in DDP, and so prepares only the optimizer."""
        wrapped = super()._wrap_model(model, training, *args, **kw)
        if training and wrapped is not self.model and wrapped not in self.accelerator._models:
            self.accelerator._models.append(wrapped)
        return wrapped

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """The trainer's own test reads every `.grad`, which a sharded optimizer has taken away."""
        return any_distributed(list(model.parameters())) and super()._has_mixed_mesh_grads(model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        if is_sharded(optimizer) and not self.args.should_save:
            optimizer.state_dict(gather_on_root=True)  # Every rank must take part.
        super()._save_optimizer_and_scheduler(output_dir)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # A static scale has nothing to load.
            super()._load_scaler(checkpoint)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """The trainer loads weights before it prepares, so a 16-bit model would round masters."""
        if trains_in_16_bits(self.model) and not self.is_fsdp_enabled:  # FSDP prepares first.
            self.accelerator._amp_options.initialize([self.model], [self.create_optimizer()])
        with _keeping_adapter_dtypes(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with _keeping_adapter_dtypes(self.model):
            super()._load_best_model()


@contextmanager
def _keeping_adapter_dtypes(model: Any) -> Iterator[None]:
    """PEFT widens the adapters that it loads, which would part them from their masters."""
    if not any(kind.__module__.startswith("peft.") for kind in type(model).__mro__):
        yield
        return
    model.load_adapter = functools.partial(model.load_adapter, autocast_adapter_dtype=False)
    try:
        yield
    finally:
        del model.load_adapter


def _refuse_conflicts(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"with_amp takes a transformers.Trainer; got {type(trainer).__name__}")
    args = trainer.args
    if isinstance(trainer.accelerator, AmpAccelerator) or trainer.state.global_step:
        raise ValueError("call with_amp once on a trainer, before it trains.")
    for name in ("fp16_full_eval", "bf16_full_eval"):
        if getattr(args, name):
            raise ValueError(
                f"{type(args).__name__} has {name}=True, which would round the trained weights. "
                f"Pass it {name}=False: amp evaluates in 16 bits anyway."
            )
    if getattr(args, "precompute_ref_log_probs", False):
        raise ValueError(
            "the trainer computed the reference's log-probabilities as it was built, in another "
            "precision than amp gives the policy. Pass its config precompute_ref_log_probs=False."
        )
    if args.n_gpu > 1:
        raise ValueError(
            f"the trainer would run DataParallel over {args.n_gpu} devices, which bypasses its "
            "accelerator and so amp. Launch with torchrun, or make only one device visible."
        )


def _refuse_for_adamw(trainer: Any, options: dict[str, Any]) -> None:
    brings_optimizer = trainer.optimizer or trainer.optimizer_cls_and_kwargs
    is_adamw = trainer.args.optim in ("adamw_torch", "adamw_torch_fused") and not brings_optimizer
    if options and not is_adamw:
        raise ValueError(
            f"{next(iter(options))}= applies to the trainer's default AdamW, but this trainer has "
            "another optimizer. Leave it out, and give the trainer a fused optimizer of your own."
        )
    ways = [name for name in ("shard", "offload", "step_in_backward") if name in options]
    if len(ways) > 1:
        raise ValueError(f"{ways[0]}= does not go with {ways[1]}=. Choose one of them.")
    if ways and trainer.is_fsdp_enabled:
        raise ValueError(
            f"FSDP places the gradients and the state by itself. Leave {ways[0]}= out."
        )
    if ways not in ([], ["shard"]) and trainer.args.world_size > 1:
        raise ValueError(f"{ways[0]}= is for one process. With several, use shard=True.")
    if ways == ["step_in_backward"] and trainer.args.gradient_accumulation_steps > 1:
        raise ValueError(
            "step_in_backward= updates the weights from one batch, but the trainer accumulates "
            f"{trainer.args.gradient_accumulation_steps}. Use offload=True in its place."
        )
