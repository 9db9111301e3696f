"""What the integrations cost. It needs the frameworks, so run it with .venv-trainers/bin/python."""

from __future__ import annotations

import logging
import statistics
import tempfile
import warnings
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

import apex_adapt
from apex_adapt import amp, integrations, optimizers
from apex_adapt._bench.timing import now

from .results import Row

STEPS, WARM_UP = 45, 5
OPTIONS: dict[str, Any] = {"opt_level": "O2", "dynamic_init_scale": 128.0, "verbosity": 0}

AfterStep = Callable[[], None]


def trainers() -> Iterator[Row]:
    """A step in each framework, beside the same loop written by hand.

    The model is a small Llama, at O2 in fp16, with a clip and FusedAdamW. The two loops take turns
    step by step, and the cost is the median ratio of such a pair. It includes all that the
    framework itself does in a step, such as its loader, callbacks and logging.
    """
    loops = {
        "Lightning": _lightning,
        "Fabric": _fabric,
        "Accelerate": _accelerate,
        "transformers": _transformers,
    }
    logging.disable(logging.WARNING)
    for name, loop in loops.items():
        turns = _Turns()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the frameworks' advice
            loop(_model(), turns.batch, turns.after_step)
        by_hand, theirs = turns.by_hand[WARM_UP:], turns.in_framework[WARM_UP:]
        ratio = statistics.median(a / b for a, b in zip(theirs, by_hand))
        figures = {
            "By hand (ms)": statistics.median(by_hand) * 1e3,
            "In the framework (ms)": statistics.median(theirs) * 1e3,
            "Cost (%)": (ratio - 1) * 100,
        }
        yield Row(name, figures)
        amp.reset()
    logging.disable(logging.NOTSET)


class _Turns:
    """Runs a step by hand after each of the framework's, and times both."""

    def __init__(self) -> None:
        device = apex_adapt.device()
        self.batch = torch.randint(4096, (4, 128) if device.type == "cpu" else (64, 512))
        self._model = _model().to(device)
        self._optimizer = optimizers.FusedAdamW(self._model.parameters())
        amp.initialize(self._model, self._optimizer, **OPTIONS)
        self.by_hand: list[float] = []
        self.in_framework: list[float] = []
        self._handed_back = now()

    def after_step(self) -> None:
        start = now()
        self.in_framework.append(start - self._handed_back)
        loss = _loss(self._model, self.batch.to(apex_adapt.device()))
        with amp.scale_loss(loss, self._optimizer) as scaled:
            scaled.backward()
        self._optimizer.clip_optimizer_grad_norm_fused(1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._handed_back = now()
        self.by_hand.append(self._handed_back - start)


def _model() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=4096, num_hidden_layers=4, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def _loss(model: Any, ids: Tensor) -> Tensor:
    return model(ids, labels=ids).loss


def _lightning(model: Any, batch: Tensor, after_step: AfterStep) -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, ids: Tensor) -> Tensor:
            return _loss(self.model, ids)

        def configure_optimizers(self) -> Any:
            return optimizers.FusedAdamW(self.parameters())

        def on_train_batch_end(self, *_: Any) -> None:
            after_step()

    module, plugin = Module(), integrations.lightning.AmpPrecision(**OPTIONS)
    module.model = model
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(
        devices=1,
        max_epochs=1,
        gradient_clip_val=1,
        plugins=plugin,
        enable_model_summary=False,
        **quiet,
    )
    trainer.fit(module, iter([batch] * STEPS))


def _fabric(model: Any, batch: Tensor, after_step: AfterStep) -> None:
    fabric = integrations.lightning.AmpFabric(devices=1, **OPTIONS)
    model, optimizer = fabric.setup(model, optimizers.FusedAdamW(model.parameters()))
    for _ in range(STEPS):
        fabric.backward(_loss(model, fabric.to_device(batch)))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def _accelerate(model: Any, batch: Tensor, after_step: AfterStep) -> None:
    accelerator = integrations.accelerate.AmpAccelerator(**OPTIONS)
    model, optimizer = accelerator.prepare(model, optimizers.FusedAdamW(model.parameters()))
    for _ in range(STEPS):
        accelerator.backward(_loss(model, batch.to(accelerator.device)))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def _transformers(model: Any, batch: Tensor, after_step: AfterStep) -> None:
    import transformers

    class Callback(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    data = [{"input_ids": ids, "labels": ids} for ids in batch] * STEPS
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=len(batch),
            max_steps=STEPS,
            learning_rate=1e-3,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[Callback])
        trainer.remove_callback(transformers.PrinterCallback)
        integrations.transformers.with_amp(trainer, **OPTIONS).train()
