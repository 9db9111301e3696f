"""amp in Lightning 2: a precision plugin for the `Trainer`, and a subclass of `Fabric`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import amp
from ._options import AmpOptions, split, trains_in_16_bits
from ._require import require

require("lightning")

from lightning import fabric, pytorch  # noqa: E402

from ._finetuning import showing_weights  # noqa: E402
from ._placement import fabric_placement, placement  # noqa: E402

__all__ = ["AmpFabric", "AmpPrecision", "placement"]

_CHECKPOINT_KEY = "apex_adapt.amp"


class AmpPrecision(pytorch.plugins.Precision):
    """For `Trainer(plugins=[...])`. Each run of the trainer ends with `amp.reset()`.

    The `LightningModule`'s submodules are amp's models: at O2 each casts its inputs and returns
    fp32, so the code of `training_step` and the module's own parameters stay fp32.

    Args:
        options: those of `amp.initialize`. With bfloat16 the loss is not scaled, unless an option
            asks for it.
    """

    def __init__(self, **options: Any) -> None:
        self._options = AmpOptions(options)
        self.precision = _precision_name(self._options)
        self._module: Any = None  # only during a run
        self._scalers: dict[str, Any] = {}  # amp's state, from one run to the next
        self._patches = ExitStack()

    def convert_module(self, module: Any) -> Any:
        _refuse_deepspeed(module.trainer.strategy)
        self._module, self.precision = module, _precision_name(self._options, [module])
        self._came_in_16_bits = trains_in_16_bits(module)
        return module

    def connect(self, model: Any, optimizers: Any, lr_schedulers: Any) -> tuple[Any, Any, Any]:
        trainer = self._module.trainer
        trained = optimizers if trainer.state.fn == "fit" else []  # or they are an earlier fit's
        # Each run has a copy of the options, since the next model may settle another dtype.
        self._options.replace().initialize(_outermost_models(self._module), trained)
        for callback in trainer.callbacks:
            if isinstance(callback, pytorch.callbacks.BaseFinetuning):
                self._patches.enter_context(showing_weights(callback))
        amp.load_state_dict(self._scalers)
        return model, optimizers, lr_schedulers

    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Under manual optimization, Lightning does not say which optimizer a loss is for.
        with amp.scale_loss(tensor, model.trainer.optimizers) as scaled:
            model.backward(scaled, *args, **kwargs)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        norm = optimizer.clip_optimizer_grad_norm_fused(clip_val)
        self._module.log("grad_norm", norm, on_step=True, on_epoch=False)

    def state_dict(self) -> dict[str, Any]:
        return self._scalers if self._module is None else amp.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        amp.load_state_dict(state_dict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning loaded the weights before `connect`, when 16-bit ones had no masters yet."""
        if self._came_in_16_bits:
            self._module.load_state_dict(checkpoint["state_dict"], strict=False)

    def teardown(self) -> None:
        if self._module is not None:
            self._scalers, self._module = amp.state_dict(), None
            self._patches.close()
            amp.reset()


class AmpFabric(fabric.Fabric):
    """A `Fabric` whose mixed precision is amp's.

    It is not a plugin, because Fabric shows a plugin neither its optimizers nor its clip.

    Args:
        kwargs: those of `Fabric`, and the options of `amp.initialize`. With bfloat16 the loss is
            not scaled, unless an option asks for it.
    """

    def __init__(self, *, plugins: Any = None, **kwargs: Any) -> None:
        options, kwargs = split(kwargs)
        if (precision := kwargs.get("precision")) is not None:
            raise ValueError(
                f"precision={precision!r} was given, but amp does that job here. Leave it out, and "
                "choose with opt_level= and half_dtype=."
            )
        _refuse_deepspeed(kwargs.get("strategy"))
        self._amp = _FabricPrecision(options.with_defaults(cast_model_outputs=torch.float32))
        others = plugins if isinstance(plugins, list) else [plugins] if plugins else []
        super().__init__(plugins=[*others, self._amp], **fabric_placement(kwargs))

    def setup(self, module: nn.Module, *optimizers: Optimizer, **kwargs: Any) -> Any:
        result = super().setup(module, *optimizers, **kwargs)
        self._amp.add(optimizers)
        return result

    def setup_module(self, *args: Any, **kwargs: Any) -> Any:
        result = super().setup_module(*args, **kwargs)
        self._amp.add([])
        return result

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        result = super().setup_optimizers(*optimizers)
        self._amp.add(optimizers)
        return result

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Any,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor | None:
        """As Fabric's, but by default an overflow is no error, since it only skips the step."""
        if max_norm is None or clip_val is not None:
            return super().clip_gradients(module, optimizer, clip_val, max_norm)
        norm = optimizer.clip_optimizer_grad_norm_fused(max_norm, norm_type)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                "the gradients' norm is non-finite. To skip such a step instead, leave "
                "error_if_nonfinite off."
            )
        return norm

    def save(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """As Fabric's. The loss scale is saved beside any optimizer."""
        if _has_optimizer(state):
            state = {**state, _CHECKPOINT_KEY: amp.state_dict()}
        super().save(path, state, *args, **kwargs)

    def load(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """As Fabric's. The loss scale is restored, unless `state` leaves the optimizers out."""
        rest = super().load(path, state, *args, **kwargs)
        if _CHECKPOINT_KEY in rest and (state is None or _has_optimizer(state)):
            amp.load_state_dict(rest.pop(_CHECKPOINT_KEY))
        return rest


class _FabricPrecision(fabric.plugins.Precision):
    """Because this overrides `backward`, Fabric refuses a bare `loss.backward()`."""

    def __init__(self, options: AmpOptions) -> None:
        self._options = options
        self.precision = _precision_name(options)
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Only notes the module, which is not on its device yet."""
        is_lightning = isinstance(module, pytorch.LightningModule)
        self._models += _outermost_models(module) if is_lightning else [module]
        self.precision = _precision_name(self._options, self._models)
        return module

    def add(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers += optimizers
        self._options.initialize(self._models, self._optimizers)

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        if not (self._models and self._optimizers):
            raise RuntimeError(
                "backward needs the model and its optimizer, to unscale their gradients. Pass both "
                "to fabric.setup first."
            )
        with amp.scale_loss(tensor, self._optimizers) as scaled:
            scaled.backward(*args, **kwargs)


def _outermost_models(module: nn.Module) -> list[nn.Module]:
    """The outermost submodules that have weights and a `forward`, as a `ModuleList` has not."""
    found = dict.fromkeys(_callable_children(module))
    inner = {part for model in found for part in model.modules() if part is not model}
    models = [model for model in found if model not in inner and list(model.parameters())]
    return models or [module]


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _callable_children(child)
        else:
            yield child


def _precision_name(options: AmpOptions, models: Sequence[nn.Module] = ()) -> Any:
    return "bf16-mixed" if options.half_dtype(models) is torch.bfloat16 else "16-mixed"


def _has_optimizer(state: Any) -> bool:
    return isinstance(state, dict) and any(isinstance(x, Optimizer) for x in state.values())


def _refuse_deepspeed(strategy: Any) -> None:
    """`strategy` is one of the Trainer's or of Fabric's, or the name of one."""
    kinds = (pytorch.strategies.DeepSpeedStrategy, fabric.strategies.DeepSpeedStrategy)
    if isinstance(strategy, kinds) or (isinstance(strategy, str) and "deepspeed" in strategy):
        raise ValueError(
            "DeepSpeed manages precision and gradients by itself, so amp cannot run under it. "
            "Use strategy='ddp', or keep DeepSpeed and leave amp out."
        )
