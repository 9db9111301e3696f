"""amp in Hugging Face Accelerate."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import amp
from ..amp._state import _amp_state
from ..optimizers._engine import is_sharded
from . import _clip, _companions, _fsdp
from ._options import AmpOptions, split
from ._require import require

require("accelerate")

from accelerate import Accelerator, DistributedType  # noqa: E402
from accelerate.optimizer import AcceleratedOptimizer  # noqa: E402
from accelerate.utils import extract_model_from_parallel  # noqa: E402

__all__ = ["AmpAccelerator"]

_HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class AmpAccelerator(Accelerator):
    """An `Accelerator` whose mixed precision is amp's.

    Args:
        args, kwargs: those of `Accelerator`, and the options of `amp.initialize` by keyword.
            `mixed_precision` chooses the half dtype. With bfloat16 the loss is not scaled, unless
            an option asks for it.
    """

    _arriving: tuple[Any, ...]  # the arguments of a `prepare` that is running
    _companions: list[nn.Module]  # a trainer's other models, until they have followed its own

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options, kwargs = split(kwargs)
        # Accelerate keeps these two for the whole process, so they are refused before it sees them.
        _follow_setting(options, str(kwargs.get("mixed_precision") or "no"))
        if kwargs.get("deepspeed_plugin") or kwargs.get("deepspeed_plugins"):
            raise _has_its_own_precision("DeepSpeed")
        super().__init__(*args, **kwargs)
        self._take_over(self, options)

    @classmethod
    def _take_over(cls, accelerator: Any, options: AmpOptions) -> None:
        """Makes an `Accelerator` one of these in place, since a Trainer builds its own."""
        kind, is_fsdp2 = accelerator.distributed_type, getattr(accelerator, "is_fsdp2", False)
        engines = (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA)
        is_fsdp1 = kind == DistributedType.FSDP and not is_fsdp2
        if kind in engines or is_fsdp1:
            raise _has_its_own_precision("FSDP version 1" if is_fsdp1 else kind.value)
        options = _follow_setting(options, accelerator.mixed_precision)
        options = options.with_defaults(cast_model_outputs=torch.float32)
        if is_fsdp2:
            options = _fsdp.as_o1(options)

        accelerator.__class__ = cls
        accelerator.native_amp, accelerator.scaler = False, None
        accelerator._amp_options, accelerator._is_fsdp2 = options, is_fsdp2
        accelerator._arriving, accelerator._companions = (), []

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Also puts the models and optimizers under amp, in one call so that they share a scale."""
        models = [each for each in args if isinstance(each, nn.Module)]
        if models and self._is_fsdp2:
            _fsdp.before_sharding(models, self.state.fsdp_plugin, self._amp_options)
        self._arriving = args
        try:
            prepared = super().prepare(*args, **kwargs)
        finally:
            self._arriving = ()
        if models or any(isinstance(each, Optimizer) for each in args):
            self._initialize_amp()
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """A sharded optimizer takes the place of DDP, so its model is not wrapped."""
        unwrapped = evaluation_mode or _is_sharded_by(model, [*self._arriving, *self._optimizers])
        model = super().prepare_model(model, device_placement, unwrapped)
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

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        """At O1 it casts every op in the block, also those of a model that was not prepared."""
        handler, options = autocast_handler or self.autocast_handler, self._amp_options
        enabled = options.opt_level == "O1" and (handler is None or handler.enabled)
        with torch.autocast(self.device.type, options.half_dtype(), enabled, cache_enabled=False):
            yield

    def _inner_optimizers(self) -> list[Optimizer]:
        return [wrapper.optimizer for wrapper in self._optimizers]

    def _initialize_amp(self) -> None:
        if self._arriving or not self._models:
            return
        models = [extract_model_from_parallel(model) for model in self._models]
        if self._companions:
            _companions.follow(models, self._companions, self._amp_options)
            self._companions = []
        self._amp_options.initialize(models, self._inner_optimizers())
        # As in Accelerate's own bf16, a checkpoint has no scaler unless there is a scale to keep.
        self.scaler = _Scaler() if _amp_state.setups and _amp_state.opt_properties.dynamic else None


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
        """amp's state, beside the keys that a `GradScaler` reads."""
        saved, policy = amp.state_dict(), _amp_state.opt_properties.scale_policy
        return {
            "scale": saved["loss_scaler0"]["loss_scale"],
            "_growth_tracker": saved["loss_scaler0"]["unskipped"],
            "growth_factor": policy.growth_factor,
            "backoff_factor": policy.backoff_factor,
            "growth_interval": int(policy.window),
            **saved,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        ours = {key: value for key, value in saved.items() if "loss_scaler" in key}
        if not ours:  # The run began with a GradScaler.
            scaler = {"loss_scale": saved["scale"], "unskipped": saved["_growth_tracker"]}
            ours = {"loss_scaler0": scaler}
        amp.load_state_dict(ours)


def _is_sharded_by(model: nn.Module, candidates: Sequence[Any]) -> bool:
    optimizers = (x.optimizer if isinstance(x, AcceleratedOptimizer) else x for x in candidates)
    sharded = {id(param) for x in optimizers if is_sharded(x) for param in x.parameters()}
    return not sharded.isdisjoint(map(id, model.parameters()))


def _follow_setting(options: AmpOptions, mixed_precision: str) -> AmpOptions:
    if mixed_precision == "no":
        return options
    if mixed_precision not in _HALF_DTYPES:
        raise ValueError(
            f"Accelerate's mixed_precision is '{mixed_precision}', but amp takes 'no', 'fp16' or "
            "'bf16'. For fp8, set it to 'bf16' and convert the model with torchao.float8."
        )
    options = options.with_defaults(half_dtype=_HALF_DTYPES[mixed_precision])
    if options.half_dtype() is not _HALF_DTYPES[mixed_precision]:
        raise ValueError(
            f"half_dtype={options.half_dtype()} contradicts the mixed precision "
            f"'{mixed_precision}', which the trainer's {mixed_precision}=True, the Accelerator's "
            "arguments or `accelerate launch` asked for. Give only one of them."
        )
    return options


def _has_its_own_precision(engine: str) -> ValueError:
    return ValueError(
        f"{engine} manages precision and gradients by itself, so amp cannot run under it. "
        "Use DDP or FSDP2, or keep that engine and leave amp out."
    )
