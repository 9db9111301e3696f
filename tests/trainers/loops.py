"""One small training run in each framework, with amp's options or, for None, in its own fp32.

Each accumulates two batches, clips, follows a schedule and evaluates. A rank reads the same data in
each, so that the runs can be compared.
"""

import math
import os
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

from apex_adapt import amp, layers, optimizers
from apex_adapt.dispatch._intercept import intercepted
from apex_adapt.integrations.accelerate import AmpAccelerator
from apex_adapt.integrations.lightning import AmpFabric, AmpPrecision
from apex_adapt.integrations.transformers import with_amp
from tests.training import assert_identical

STEPS, ACCUMULATED, BATCH, MAX_NORM = 6, 2, 2, 0.5

# With this eps, Adam's step depends on the size of the gradients, and so on the clip.
ADAM = {"lr": 0.03, "eps": 0.003, "weight_decay": 0.0}


@dataclass
class Run:
    """What to train, and afterwards what happened.

    Attributes:
        poison: on the last rank, the gradient of this backward pass is inf.
        save_at, resume: the step after which the run saves in `folder`, or that it goes on from.
    """

    options: dict | None
    folder: object
    dtype: torch.dtype = torch.float32
    storage: str | None = None
    fused: bool = False
    poison: int | None = None
    save_at: int | None = None
    resume: int | None = None
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    skipped: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    computed_in: set = field(default_factory=set)

    def __post_init__(self):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
        self.model = transformers.LlamaForCausalLM(config).to(self.dtype)
        projection = next(x for name, x in self.model.named_modules() if name.endswith("o_proj"))
        projection.register_forward_hook(lambda _, x, y: self.computed_in.add(y.dtype))
        self.model.model.embed_tokens.register_forward_hook(self._poison)
        if self.fused:
            layers.fuse_layers(self.model, loss=True)
        if self.options is not None:
            self.options = {"verbosity": 0, **self.options}
        self._passes = 0

    def _poison(self, module, inputs, output):
        if module.training:
            if self._passes == self.poison and rank() == ranks() - 1:
                output.register_hook(lambda grad: grad * math.inf)
            self._passes += 1

    def optimizer(self):
        if self.options is None:
            return torch.optim.AdamW(self.model.parameters(), **ADAM)
        storage = {"storage": self.storage} if self.storage else {}
        return optimizers.FusedAdamW(self.model.parameters(), **ADAM, **storage)

    def batches(self):
        """This rank's."""
        batches = torch.stack([each["labels"] for each in sequences()]).split(BATCH)
        return batches[rank() :: ranks()]

    def remaining_batches(self):
        return self.batches()[(self.resume or 0) * ACCUMULATED :]

    def loss(self, model, ids):
        return model(ids, labels=ids).loss

    def note_step(self, norm, skipped, optimizer):
        self.norms.append(float(norm))
        self.skipped.append(skipped)
        self.rates.append(optimizer.param_groups[0]["lr"])

    def note_end(self, validation_loss):
        self.validation_loss = float(validation_loss)
        self.weights = {name: x.clone() for name, x in self.model.state_dict().items()}
        self.scale = None if self.options is None else amp.get_loss_scale()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def as_launched(rank):
    """Gives one of two ranks what `torchrun` would, and none of an earlier test's state."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # the group exists already
    forget_accelerate()


def pretend_to_have_gpus():
    """Accelerate runs FSDP only on accelerators, though torch's FSDP2 works on a CPU."""
    accelerate.state.AcceleratorState._reset_state()
    accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU


def forget_accelerate():
    accelerate.state.GradientState._reset_state()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def sequences():
    """Each counts upwards, which a model learns in a few steps."""
    starts = torch.arange(STEPS * ACCUMULATED * BATCH * ranks()) * 7
    return [dict.fromkeys(["input_ids", "labels"], (i + torch.arange(12)) % 32) for i in starts]


HELD_OUT = (torch.arange(12) + 3)[None]


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


@contextmanager
def counting(*ops):
    """Counts the calls of these ops by backend, as in `calls["CpuBackend", "clip_factor"]`."""
    calls = Counter()

    def count(name, method, *args, **kwargs):
        calls[type(method.__self__).__name__, name] += 1
        return method(*args, **kwargs)

    with intercepted(count, ops):
        yield calls


class Lit(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, run.model

    def training_step(self, _, index):
        # On resuming, Lightning carries on with the index but starts its loader again.
        loss = self.run.loss(self.model, self.run.batches()[index])
        self.run.losses.append(loss.item())
        return loss

    def validation_step(self, ids, index):
        self.run.note_end(self.run.loss(self.model, ids))

    def configure_optimizers(self):
        optimizer = self.run.optimizer()
        return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        if self.run.options is None:  # Lightning logs no norm of its own
            self.log("grad_norm", torch.nn.utils.get_total_norm(p.grad for p in self.parameters()))

    def on_train_batch_end(self, outputs, ids, index):
        if (index + 1) % ACCUMULATED == 0:
            optimizer, norm = self.optimizers(), self.trainer.callback_metrics["grad_norm"]
            self.run.note_step(norm, amp.last_step_skipped(optimizer), optimizer)


def lightning_setup():
    if ranks() == 1:
        return {"accelerator": "cpu", "plugins": []}
    return {"accelerator": "cpu", "strategy": "ddp", "devices": 2, "plugins": [_Launched()]}


class _Launched(LightningEnvironment):
    creates_processes_externally = True

    def teardown(self):
        pass


def lightning_trainer(options, **settings):
    setup = lightning_setup()
    setup["plugins"] += [] if options is None else [AmpPrecision(**options)]
    quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
    settings = {**setup, **dict.fromkeys(quiet, False), "max_epochs": 1, **settings}
    return lightning.Trainer(num_sanity_val_steps=0, use_distributed_sampler=False, **settings)


def in_lightning(run):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        run.folder, "{step}", every_n_train_steps=run.save_at or 0, save_top_k=-1
    )
    trainer = lightning_trainer(
        run.options,
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=MAX_NORM,
        callbacks=[saver],
        enable_checkpointing=True,
    )
    checkpoint = run.resume and run.folder / f"step={run.resume}.ckpt"
    loaders = (DataLoader(each, batch_size=None) for each in (run.batches(), [HELD_OUT]))
    trainer.fit(Lit(run), *loaders, ckpt_path=checkpoint)
    return run


def in_fabric(run):
    make = lightning.Fabric if run.options is None else AmpFabric
    fabric = make(**lightning_setup(), **run.options or {})
    fabric.launch()
    optimizer = run.optimizer()
    scheduler = schedule(optimizer)
    model, optimizer = fabric.setup(run.model, optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if run.resume:
        fabric.load(run.folder / "fabric.ckpt", state)
    for index, ids in enumerate(run.remaining_batches(), 1):
        with fabric.no_backward_sync(model, enabled=index % ACCUMULATED != 0):
            loss = run.loss(model, ids)
            fabric.backward(loss / ACCUMULATED)
        run.losses.append(loss.item())
        if index % ACCUMULATED == 0:
            norm = fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            run.note_step(norm, amp.last_step_skipped(optimizer), optimizer)
            if len(run.norms) == run.save_at:
                fabric.save(run.folder / "fabric.ckpt", state)
    with torch.no_grad():
        run.note_end(run.loss(model.eval(), HELD_OUT))
    return run


def in_accelerate(run):
    accelerate.state.GradientState._reset_state()  # which a Trainer leaves at its loader's end
    make = accelerate.Accelerator if run.options is None else AmpAccelerator
    accelerator = make(cpu=True, gradient_accumulation_steps=ACCUMULATED, **run.options or {})
    optimizer = run.optimizer()
    model, optimizer, scheduler = accelerator.prepare(run.model, optimizer, schedule(optimizer))
    if run.resume:
        accelerator.load_state(run.folder)
    for ids in run.remaining_batches():
        with accelerator.accumulate(model):
            loss = run.loss(model, ids)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        run.losses.append(loss.item())
        if accelerator.sync_gradients:
            run.note_step(norm, accelerator.optimizer_step_was_skipped, optimizer)
            if len(run.norms) == run.save_at:
                accelerator.save_state(run.folder)
                accelerator.wait_for_everyone()
    with torch.no_grad():
        run.note_end(run.loss(model.eval(), HELD_OUT))
    return run


def training_arguments(run, make=transformers.TrainingArguments, **more):
    settings = {
        "use_cpu": True,
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATED,
        "max_grad_norm": MAX_NORM,
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "logging_steps": 1,
        "save_steps": run.save_at or 100,
        "save_strategy": "steps" if run.save_at else "no",
        "disable_tqdm": True,
        "report_to": "none",
        "bf16": False,
    }
    return make(str(run.folder), **{**settings, **more})


def trainer_of(run, optimizers=(None, None), **arguments):
    args = training_arguments(run, **arguments)
    return transformers.Trainer(run.model, args, None, sequences(), optimizers=optimizers)


def in_transformers(run, trainer=None):
    trainer = trainer or trainer_of(run)

    class Recorder(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "grad_norm" in logs:
                run.losses.append(logs["loss"])
                skipped = trainer.accelerator.optimizer_step_was_skipped
                run.note_step(logs["grad_norm"], skipped, trainer.optimizer)

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Recorder)
    if run.options is not None:
        assert with_amp(trainer, storage=run.storage, **run.options) is trainer
    trainer.train(run.resume and str(run.folder / f"checkpoint-{run.resume}"))
    held_out = [dict.fromkeys(["input_ids", "labels"], HELD_OUT[0])]
    run.note_end(trainer.evaluate(trainer.eval_dataset or held_out)["eval_loss"])
    return run


def assert_close(run, expected, tolerance):
    assert min(expected.norms) > MAX_NORM  # so each step was clipped
    assert expected.losses[-1] < 0.85 * expected.losses[0]
    assert run.losses == pytest.approx(expected.losses, rel=tolerance)
    assert run.norms == pytest.approx(expected.norms, rel=5 * tolerance)
    assert run.validation_loss == pytest.approx(expected.validation_loss, rel=tolerance)
    assert run.rates == expected.rates
    assert not any(run.skipped)


def check_resume(loop, folder, setting):
    whole = loop(Run(folder=folder, save_at=4, **setting))
    amp.reset()
    resumed = loop(Run(folder=folder, resume=4, **setting))
    assert resumed.norms == whole.norms[4:]
    assert resumed.scale == whole.scale
    assert_identical(resumed.weights, whole.weights)


LOOPS = {
    "lightning": in_lightning,
    "fabric": in_fabric,
    "accelerate": in_accelerate,
    "transformers": in_transformers,
}
