"""What the integrations cost and save. Run these with .venv-trainers/bin/python."""

from __future__ import annotations

import logging
import statistics
import tempfile
import warnings
from importlib import import_module
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

import apex_adapt
from apex_adapt import amp, integrations, layers, optimizers
from apex_adapt._bench.timing import now

from .activations import _live_bytes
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


def trl_lora_activations(tokens: int = 256) -> Iterator[Row]:
    """What SFT with LoRA in TRL keeps for backward, per token and layer of SmolLM2-135M.

    Counted at torch's allocator after the trainer's `compute_loss`, as the difference between two
    layers and one. The model is bf16, with adapters of rank 16 on all linear layers, and without
    checkpointing. The stock trainer has its default of `bf16=True`.
    """

    def kib(fuse: bool, level: str | None) -> float:
        two, one = (_kept_by_sft(depth, tokens, fuse, level) for depth in (2, 1))
        return (two - one) / tokens / 1024

    stock = kib(False, None)
    yield Row("Stock", {"KiB": stock, "Share of stock's": 1.0})
    ways = {"fuse_layers": (True, None), "O2": (False, "O2"), "fuse_layers and O2": (True, "O2")}
    for name, way in ways.items():
        ours = kib(*way)
        yield Row(name, {"KiB": ours, "Share of stock's": ours / stock})


def _kept_by_sft(depth: int, tokens: int, fuse: bool, level: str | None) -> int:
    import transformers

    datasets, peft, tokenizers, trl = map(import_module, ("datasets", "peft", "tokenizers", "trl"))
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": depth}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes, **heads))
    if fuse:
        layers.fuse_layers(model)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model.bfloat16(),
            trl.SFTConfig(folder, use_cpu=True, activation_checkpointing=False),
            train_dataset=datasets.Dataset.from_list([{"input_ids": [1] * tokens}]),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="end"
            ),
            peft_config=peft.LoraConfig(r=16, target_modules="all-linear"),
        )
    if level:
        integrations.transformers.with_amp(trainer, opt_level=level, verbosity=0)
    model, _ = trainer.accelerator.prepare(trainer.model.train(), trainer.create_optimizer())
    (batch,) = trainer.get_train_dataloader()
    trainer.compute_loss(model, dict(batch))
    kept = _live_bytes(lambda: trainer.compute_loss(model, dict(batch)))
    amp.reset()
    return kept
