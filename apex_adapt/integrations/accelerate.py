"""amp in Hugging Face Accelerate."""

from __future__ import annotations

import os
from typing import Any, Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import amp
from . import _clip
from ._options import AmpOptions, split
from ._require import require

require("accelerate")

from accelerate import Accelerator, DistributedType  # noqa: E402
from accelerate.optimizer import AcceleratedOptimizer  # noqa: E402
from accelerate.utils import extract_model_from_parallel  # noqa: E402

__all__ = ["AmpAccelerator"]


class AmpAccelerator(Accelerator):
    """An `Accelerator` whose mixed precision is amp's.

    Args:
        args, kwargs: those of `Accelerator`, and the options of `amp.initialize` by keyword.
            With bfloat16 the loss is not scaled, unless an option asks for it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options, kwargs = split(kwargs)
        # Accelerate keeps these two for the whole process, so they are refused before it sees them.
        named = kwargs.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        _refuse_mixed_precision(named)
        if kwargs.get("deepspeed_plugin") or kwargs.get("deepspeed_plugins"):
            raise _has_its_own_precision("DeepSpeed")
        super().__init__(*args, **kwargs)
        self._take_over(self, options)

    @classmethod
    def _take_over(cls, accelerator: Any, options: AmpOptions) -> None:
        """Makes an `Accelerator` one of these in place, since a Trainer builds its own."""
        _refuse_mixed_precision(accelerator.mixed_precision)
        kind = accelerator.distributed_type
        engines = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)
        is_fsdp1 = kind == DistributedType.FSDP and not getattr(accelerator, "is_fsdp2", False)
        if kind in engines or is_fsdp1:
            raise _has_its_own_precision("FSDP version 1" if is_fsdp1 else kind.value)
        accelerator.__class__ = cls
        accelerator._amp_options, accelerator._in_prepare = options, False
        accelerator.scaler = _Scaler()

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Also puts the models and optimizers under amp, in one call so that they share a scale."""
        self._in_prepare = True
        try:
            prepared = super().prepare(*args, **kwargs)
        finally:
            self._in_prepare = False
        if any(isinstance(each, (nn.Module, Optimizer)) for each in args):
            self._initialize_amp()
        return prepared

    def prepare_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().prepare_model(*args, **kwargs)
        self._initialize_amp()
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, AcceleratedOptimizer):
            moves = self.device_placement if device_placement is None else device_placement
            optimizer = _Optimizer(optimizer, device_placement=moves)
        optimizer = super().prepare_optimizer(optimizer)
        self._initialize_amp()
        return optimizer

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)`, in an `amp.scale_loss` block of every prepared optimizer."""
        if not (self._models and self._optimizers):
            raise RuntimeError(
                "backward needs the model and its optimizer, to unscale their gradients. Pass both "
                "to accelerator.prepare first."
            )
        loss = loss / self.gradient_accumulation_steps
        with amp.scale_loss(loss, self._inner_optimizers()) as scaled:
            scaled.backward(**kwargs)

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Clips the unscaled gradients of the model's `parameters`, and returns their norm."""
        return _clip.clip_by_norm(parameters, self._inner_optimizers(), max_norm, norm_type)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """`.grad` is always unscaled."""

    def _inner_optimizers(self) -> list[Optimizer]:
        return [wrapper.optimizer for wrapper in self._optimizers]

    def _initialize_amp(self) -> None:
        if not self._in_prepare:
            models = [extract_model_from_parallel(model) for model in self._models]
            self._amp_options.initialize(models, self._inner_optimizers())


class _Optimizer(AcceleratedOptimizer):
    _is_accelerate_prepared = True

    @property
    def step_was_skipped(self) -> bool:
        """Holds a prepared scheduler back, and sets `accelerator.optimizer_step_was_skipped`."""
        return amp.last_step_skipped(self.optimizer)


class _Scaler:
    """Stands where Accelerate and the Trainer look for a `GradScaler` to save and to load."""

    def get_scale(self) -> float:
        return amp.get_loss_scale()

    def state_dict(self) -> dict[str, Any]:
        return amp.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if "scale" in saved:  # a GradScaler's, from a run that began without amp
            scaler = {"loss_scale": saved["scale"], "unskipped": saved["_growth_tracker"]}
            saved = {"loss_scaler0": scaler}
        amp.load_state_dict(saved)


def _refuse_mixed_precision(setting: str) -> None:
    if setting != "no":
        raise ValueError(
            f"Accelerate's mixed_precision is '{setting}', but amp does that job here. Set it to "
            "'no', also in `accelerate launch` and its config, and choose with half_dtype=."
        )


def _has_its_own_precision(engine: str) -> ValueError:
    return ValueError(
        f"{engine} manages precision and gradients by itself, so amp cannot run under it. "
        "Use DDP or FSDP2, or keep that engine and leave amp out."
    )
