"""What is particular to one framework, and what each refuses."""

import copy
import json
import math
import pickle
import re
from unittest import mock

import accelerate
import lightning
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from apex_adapt import amp, optimizers
from apex_adapt.integrations.accelerate import AmpAccelerator
from apex_adapt.integrations.lightning import AmpFabric, AmpPrecision
from apex_adapt.integrations.transformers import with_amp
from tests.trainers import loops
from tests.trainers.loops import Run, counting, lightning_trainer, trainer_of
from tests.training import ROOT, Dot, assert_identical, batch, mlp

O2 = {"opt_level": "O2", "dynamic_init_scale": 128.0, "verbosity": 0}


SETUP, *EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trainers.md").read_text(), re.S)


@pytest.mark.parametrize(
    "example", EXAMPLES, ids=["transformers", "lightning", "fabric", "accelerate"]
)
def test_each_example_of_the_manual_learns(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(SETUP, names)
    model, tokens = names["model"], names["tokens"]
    before = model(tokens, labels=tokens).loss
    with counting("update") as calls:
        exec(example, names)
    assert calls["CpuBackend", "update"] >= 4
    assert model(tokens, labels=tokens).loss < 0.9 * before


# transformers


@pytest.mark.parametrize(("storage", "dtype"), [(None, "float32"), ("16bit", "bfloat16")])
def test_a_saved_config_names_the_dtype_of_its_tensors(storage, dtype, tmp_path):
    run = Run(
        {"opt_level": "O2", "half_dtype": torch.bfloat16}, tmp_path, storage=storage, save_at=6
    )
    loops.in_transformers(run)
    run.model.save_pretrained(tmp_path / "direct")
    for folder in (tmp_path / "checkpoint-6", tmp_path / "direct"):
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        assert {tensor.dtype for tensor in tensors.values()} == {getattr(torch, dtype)}
        assert json.loads((folder / "config.json").read_text())["dtype"] == dtype
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_identical(loaded.state_dict(), run.weights)


def test_a_copy_of_the_model_saves_itself(tmp_path):
    run = Run(O2, tmp_path)
    AmpAccelerator(cpu=True, **O2).prepare(run.model, run.optimizer())
    twin = copy.deepcopy(run.model)
    nn.init.zeros_(twin.lm_head.weight)
    twin.save_pretrained(tmp_path)
    assert not safetensors.torch.load_file(tmp_path / "model.safetensors")["lm_head.weight"].any()


def test_without_a_clip_the_true_norm_is_still_logged(tmp_path):
    runs = Run(None, tmp_path), Run(O2, tmp_path)
    for run in runs:
        loops.in_transformers(run, trainer_of(run, max_grad_norm=0, max_steps=2))
    assert runs[1].norms == pytest.approx(runs[0].norms, rel=5e-3)


def test_another_optimizer_is_kept_and_evaluating_first_loses_no_bits(tmp_path):
    run = Run(O2, tmp_path)
    start = copy.deepcopy(run.model.state_dict())
    trainer = with_amp(trainer_of(run, optim="sgd", learning_rate=0.0, max_steps=1), **O2)
    trainer.evaluate(loops.sequences()[:1])
    assert run.computed_in == {torch.float16}
    trainer.train()
    assert type(trainer.optimizer.optimizer) is torch.optim.SGD
    assert_identical(run.model.state_dict(), start)


def test_a_trainers_conflicts_are_refused_before_anything_changes(tmp_path):
    run = Run(None, tmp_path)
    with pytest.raises(ValueError, match="Pass it bf16_full_eval=False"):
        with_amp(trainer_of(run, bf16_full_eval=True))
    trainer = trainer_of(run, bf16=True)
    with pytest.raises(ValueError, match="float16 contradicts the mixed precision 'bf16'"):
        with_amp(trainer, half_dtype=torch.float16)
    assert (type(trainer), trainer.accelerator.native_amp) == (transformers.Trainer, True)
    trainer = trainer_of(run, optim="sgd")
    with pytest.raises(ValueError, match="storage= applies to the trainer's default AdamW"):
        with_amp(trainer, storage="8bit")
    with pytest.raises(ValueError, match="shard= applies to the trainer's default AdamW"):
        with_amp(trainer, shard=True)
    with pytest.raises(TypeError, match="'optlevel' is not an option"):
        with_amp(trainer, optlevel="O2")
    with mock.patch.object(type(trainer.args), "n_gpu", 2), pytest.raises(
        ValueError, match="torchrun"
    ):
        with_amp(trainer)
    deepspeed = mock.patch.object(
        accelerate.Accelerator, "distributed_type", accelerate.DistributedType.DEEPSPEED
    )
    with deepspeed, pytest.raises(ValueError, match="DEEPSPEED manages precision"):
        with_amp(trainer)
    assert type(trainer.accelerator) is accelerate.Accelerator
    with pytest.raises(ValueError, match="call with_amp once"):
        with_amp(with_amp(trainer))
    with pytest.raises(TypeError, match=r"takes a transformers\.Trainer; got LlamaForCausalLM"):
        with_amp(run.model)


# Accelerate and Fabric


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (AmpAccelerator, {"mixed_precision": "fp8"}, "convert the model with torchao"),
        (AmpAccelerator, {"mixed_precision": "bf16", "half_dtype": "float16"}, "contradicts"),
        (AmpAccelerator, {"deepspeed_plugin": object()}, "DeepSpeed manages precision"),
        (AmpAccelerator, {"combine_ddp": True}, "Leave combine_ddp out"),
        (AmpFabric, {"precision": "bf16-mixed"}, "Leave it out"),
        (AmpFabric, {"strategy": "deepspeed_stage_2"}, "DeepSpeed manages precision"),
        (AmpPrecision, {"num_losses": 2}, "Leave num_losses out"),
    ],
)
def test_a_conflicting_setting_is_refused(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(**arguments)


def test_the_launchers_mixed_precision_chooses_the_dtype(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    model = AmpAccelerator(cpu=True, opt_level="O2", verbosity=0).prepare(nn.Linear(2, 2))
    assert model.weight.dtype is torch.bfloat16


@pytest.mark.parametrize("kind", [AmpAccelerator, AmpFabric])
def test_o1_casts_a_prepared_model_and_not_its_outputs_or_a_frozen_one(kind):
    student, teacher, x = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 4), torch.randn(2, 4)
    inside = []
    student[0].register_forward_hook(lambda _, x, y: inside.append(y.dtype))
    owner = kind(half_dtype=torch.bfloat16, verbosity=0)
    student = owner.prepare(student) if kind is AmpAccelerator else owner.setup(student)
    assert (student(x).dtype, inside) == (torch.float32, [torch.bfloat16])
    assert teacher.requires_grad_(False)(x).dtype is torch.float32
    if kind is AmpAccelerator:
        with owner.autocast():
            assert teacher(x).dtype is torch.bfloat16


def test_a_profile_that_chooses_bfloat16_gets_no_loss_scale(profile_keys):
    profile_keys(half_dtype="bfloat16")
    model = Dot()
    AmpAccelerator(cpu=True, verbosity=0).prepare(model, optimizers.FusedSGD(model.parameters(), 1))
    assert amp.get_loss_scale() == 1


def dot_and_twin(make=optimizers.FusedSGD):
    model, plain = Dot(), Dot()
    return model, make(model.parameters(), lr=1), plain, torch.optim.SGD(plain.parameters(), lr=1)


@pytest.mark.parametrize("make", [optimizers.FusedSGD, torch.optim.SGD])
@pytest.mark.parametrize("order", ["model first", "optimizer first"])
@pytest.mark.parametrize("clip", ["value", "some by norm"])
def test_accelerate_prepares_in_any_order_and_clips_the_masters(make, order, clip):
    accelerator = AmpAccelerator(cpu=True, **O2)
    model, optimizer, plain, oracle = dot_and_twin(make)
    if order == "model first":
        model, optimizer = accelerator.prepare(model), accelerator.prepare(optimizer)
    else:
        optimizer, model = accelerator.prepare(optimizer), accelerator.prepare(model)
    accelerator.backward(model(0))
    plain(0).backward()
    if clip == "value":
        accelerator.clip_grad_value_(model.parameters(), 0.3)
        nn.utils.clip_grad_value_(plain.parameters(), 0.3)
    else:
        norm = accelerator.clip_grad_norm_(model.weights[:2].parameters(), 0.3, 1)
        expected = nn.utils.clip_grad_norm_(plain.weights[:2].parameters(), 0.3, 1)
        torch.testing.assert_close(norm, expected)
    optimizer.step()
    oracle.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_accelerate_resumes_from_the_state_of_a_grad_scaler(tmp_path):
    accelerator = AmpAccelerator(cpu=True, **O2)
    accelerator.prepare(*dot_and_twin()[:2])
    accelerator.save_state(tmp_path)
    torch.save(torch.amp.GradScaler("cpu", init_scale=4.0).state_dict(), tmp_path / "scaler.pt")
    accelerator.load_state(tmp_path)
    assert accelerator.scaler.get_scale() == 4


def test_a_backward_before_the_optimizer_is_known_is_refused():
    accelerator, fabric = AmpAccelerator(cpu=True, **O2), AmpFabric(accelerator="cpu", **O2)
    with pytest.raises(RuntimeError, match=r"Pass both to accelerator\.prepare"):
        accelerator.backward(accelerator.prepare(Dot())(0))
    with pytest.raises(RuntimeError, match=r"Pass both to fabric\.setup"):
        fabric.backward(fabric.setup(Dot())(0))


def test_fabric_sets_up_in_two_calls_and_clips_by_value():
    fabric = AmpFabric(accelerator="cpu", **O2)
    model, optimizer, plain, oracle = dot_and_twin()
    model, optimizer = fabric.setup_module(model), fabric.setup_optimizers(optimizer)
    fabric.backward(model(0))
    fabric.clip_gradients(model, optimizer, clip_val=0.3)
    optimizer.step()
    plain(0).backward()
    nn.utils.clip_grad_value_(plain.parameters(), 0.3)
    oracle.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())

    with pytest.raises(RuntimeError, match=r"fabric\.backward\(loss\)"):
        model(1).backward()
    fabric.backward(model(1) * math.inf)
    with pytest.raises(RuntimeError, match="non-finite"):
        fabric.clip_gradients(model, optimizer, max_norm=1, error_if_nonfinite=True)


def test_fabric_keeps_its_scale_when_it_loads_only_weights(tmp_path):
    fabric = AmpFabric(accelerator="cpu", **O2)
    model, optimizer = fabric.setup(*dot_and_twin()[:2])
    fabric.save(tmp_path / "saved", {"model": model, "optimizer": optimizer})
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}})
    fabric.load(tmp_path / "saved", {"model": model})
    assert amp.get_loss_scale() == 2


# Lightning's Trainer


class Regression(lightning.LightningModule):
    """It has fp32 inputs, no `forward`, a container and a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.body, self.heads = mlp(), nn.ModuleList([nn.Linear(3, 3)])
        self.mixer = nn.Parameter(torch.eye(3))
        self.losses = []

    def loss(self, x, y):
        loss = nn.functional.mse_loss(self.heads[0](self.body(x)) @ self.mixer, y)
        self.losses.append(loss.item())
        return loss

    def training_step(self, data):
        loss = self.loss(*data)
        return None if len(self.losses) == 3 else loss  # None leaves that batch out

    def validation_step(self, data):
        self.loss(*data)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, data):
        for optimizer, clip in zip(self.optimizers(), ("norm", "value")):
            optimizer.zero_grad()
            self.manual_backward(self.loss(*data))
            self.clip_gradients(optimizer, 0.05, clip)
            optimizer.step()

    def configure_optimizers(self):
        return [optimizers.FusedSGD(part.parameters(), lr=0.5) for part in (self.body, self.heads)]


def regression_data():
    return DataLoader([batch(0)] * 6, batch_size=None)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Regression, {"gradient_clip_val": 0.1}), (Manual, {})],
)
def test_a_lightning_module_of_several_parts_follows_fp32(kind, settings, level):
    plain, module = kind(), kind()
    lightning_trainer(None, **settings).fit(plain, regression_data())
    lightning_trainer({**O2, "opt_level": level}, **settings).fit(module, regression_data())
    assert plain.losses[-1] < 0.95 * plain.losses[0]
    assert module.losses == pytest.approx(plain.losses, rel=5e-3)
    assert module.losses != plain.losses


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_run_of_lightning_leaves_the_model_and_the_process_as_it_found_them(level):
    module = Regression()
    start = copy.deepcopy(dict(module.named_parameters()))
    lightning_trainer({**O2, "opt_level": level}).validate(module, regression_data())
    assert_identical(dict(module.named_parameters()), start)
    assert not torch.is_autocast_enabled("cpu")


def test_lightning_keeps_the_scale_from_one_run_to_the_next(tmp_path):
    module, trainer = Regression(), lightning_trainer({**O2, "scale_window": 4})
    trainer.fit(module, regression_data())
    trainer.validate(module, regression_data())
    trainer.save_checkpoint(tmp_path / "saved")
    saved = torch.load(tmp_path / "saved")["AmpPrecision"]
    assert saved == {"loss_scaler0": {"loss_scale": 256, "unskipped": 1}}
    assert pickle.loads(pickle.dumps(trainer.precision_plugin)).state_dict() == saved


def test_lightning_refuses_its_own_precision_and_deepspeed():
    with pytest.raises(ValueError, match="Choose one"):
        lightning_trainer(O2, precision="bf16-mixed")
    module = mock.Mock()
    module.trainer.strategy = mock.Mock(spec=lightning.pytorch.strategies.DeepSpeedStrategy)
    with pytest.raises(ValueError, match="DeepSpeed manages precision"):
        AmpPrecision().convert_module(module)


class Finetuned(lightning.LightningModule):
    def __init__(self, kind, lists_frozen):
        super().__init__()
        self.backbone, self.head = mlp(), nn.Linear(3, 3)
        self.kind, self.lists_frozen = kind, lists_frozen

    def on_train_epoch_start(self):
        if self.current_epoch > 1:  # Lightning itself forgets this on a resume.
            self.backbone.requires_grad_(True)

    def training_step(self, data):
        return nn.functional.mse_loss(self.head(self.backbone(data[0])), data[1])

    def configure_optimizers(self):
        params = [x for x in self.parameters() if x.requires_grad or self.lists_frozen]
        return self.kind(params, lr=0.01, eps=1e-3)


@pytest.mark.parametrize("lists_frozen", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, optimizers.FusedAdamW])
def test_the_finetuning_callback_unfreezes_and_resumes(kind, lists_frozen, tmp_path):
    def fit(options, epochs, resume=None, kind=kind):
        torch.manual_seed(0)
        module = Finetuned(kind, lists_frozen)
        callback = lightning.pytorch.callbacks.BackboneFinetuning(1)
        trainer = lightning_trainer(options, max_epochs=epochs, callbacks=[callback])
        trainer.fit(module, regression_data(), ckpt_path=resume, weights_only=False)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return nn.utils.parameters_to_vector(module.parameters())

    start, expected = fit(None, 0), fit(None, 4, kind=torch.optim.AdamW)
    whole = fit(O2, 4)
    assert (whole - expected).norm() < 0.02 * (expected - start).norm()
    fit(O2, 3)
    assert torch.equal(fit(O2, 4, tmp_path / "3.ckpt"), whole)
