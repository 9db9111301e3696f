"""`with_amp` does all that the Trainer's own mixed precision does."""

import optuna
import peft
import pytest
import torch
import transformers

from apex_adapt import amp
from apex_adapt.integrations.transformers import with_amp
from tests.trainers import loops
from tests.trainers.loops import Run, counting, trainer_of, training_arguments
from tests.training import assert_identical

QUIET = {"verbosity": 0}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    ("dtype", "arguments", "half"),
    [
        (torch.float32, {"bf16": True}, torch.bfloat16),
        (torch.bfloat16, {"fp16": True}, torch.float16),
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.float32, {}, torch.float16),
    ],
    ids=["bf16=True", "fp16=True", "a bf16 model", "neither"],
)
def test_the_config_or_else_the_model_chooses_the_dtype(dtype, arguments, half, level, tmp_path):
    run = Run(None, tmp_path, dtype=dtype)
    with_amp(trainer_of(run, max_steps=1, **arguments), opt_level=level, **QUIET).train()
    assert run.computed_in == {half}
    assert (amp.get_loss_scale() == 1) == (half is torch.bfloat16)
    assert run.model(loops.HELD_OUT).logits.dtype is torch.float32


def test_at_o1_a_bfloat16_checkpoint_keeps_steps_below_its_precision(tmp_path):
    def distance(dtype, with_options):
        run = Run(None, tmp_path, dtype=torch.bfloat16)
        norm = run.model.to(dtype).model.norm
        trainer = trainer_of(run, learning_rate=1e-3, adam_epsilon=1e-8, max_steps=16)
        (with_amp(trainer, **QUIET) if with_options else trainer).train()
        return (norm.weight.float() - 1).norm().item()

    assert distance(torch.bfloat16, False) == 0
    expected = distance(torch.float32, False)
    assert distance(torch.bfloat16, True) == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_each_trial_of_a_search_runs_under_amp(level, tmp_path):
    runs = []

    def model_init():
        runs.append(Run(None, tmp_path))
        return runs[-1].model

    args = training_arguments(Run(None, tmp_path), max_steps=1, bf16=True)
    data = {"train_dataset": loops.sequences(), "eval_dataset": loops.sequences()[:1]}
    trainer = transformers.Trainer(model_init=model_init, args=args, **data)
    with counting("clip_factor") as calls:
        with_amp(trainer, opt_level=level, **QUIET).hyperparameter_search(
            lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-3)},
            n_trials=2,
            backend="optuna",
            sampler=optuna.samplers.RandomSampler(0),
        )
    assert [run.computed_in for run in runs[1:]] == [{torch.bfloat16}] * 2
    assert calls == {("CpuBackend", "clip_factor"): 2}


def test_the_best_adapters_come_back_with_their_masters(tmp_path):
    run = Run(None, tmp_path, dtype=torch.bfloat16, save_at=2)  # The highest loss is the first.
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    run.model = peft.get_peft_model(run.model, config)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "eval_steps": 2}
    args = training_arguments(run, eval_strategy="steps", greater_is_better=True, **best)
    trainer = transformers.Trainer(run.model, args, None, loops.sequences(), loops.sequences()[:1])
    with_amp(trainer, opt_level="O2", **QUIET).train()
    saved = peft.load_peft_weights(str(tmp_path / "checkpoint-2"))
    assert_identical(peft.get_peft_model_state_dict(run.model), saved)
    assert {param.dtype for param in run.model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("order", [1, -1], ids=["ours first", "stock first"])
def test_the_stock_trainer_and_ours_carry_on_from_each_other(order, tmp_path):
    first, second = [{"opt_level": "O2", "half_dtype": "bfloat16"}, None][::order]
    whole = loops.in_transformers(Run(None, tmp_path))
    loops.in_transformers(Run(first, tmp_path, save_at=4))
    amp.reset()
    resumed = loops.in_transformers(Run(second, tmp_path, resume=4))
    assert resumed.losses == pytest.approx(whole.losses[4:], rel=1e-2)
    assert resumed.validation_loss == pytest.approx(whole.validation_loss, rel=1e-2)


def test_a_grad_scaler_loads_our_scale_and_a_run_without_one_ignores_it(tmp_path):
    options = {"opt_level": "O2", "dynamic_init_scale": 64.0, "scale_window": 3}
    loops.in_transformers(Run(options, tmp_path, save_at=4))
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(torch.load(tmp_path / "checkpoint-4/scaler.pt"))
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (256, 3)
    amp.reset()
    assert loops.in_transformers(Run({"half_dtype": "bfloat16"}, tmp_path, resume=4)).scale == 1


def test_evaluation_makes_logits_only_if_they_are_wanted(tmp_path):
    run, made = Run(None, tmp_path, fused=True), []
    run.model.register_forward_hook(lambda _, x, output: made.append(output.logits is not None))
    trainer, rows = with_amp(trainer_of(run), opt_level="O2", **QUIET), loops.sequences()[:2]
    loss = trainer.evaluate(rows)["eval_loss"]
    predicted = trainer.predict(rows)
    assert made == [False, True]
    assert loss == pytest.approx(predicted.metrics["test_loss"], rel=1e-3)


def test_a_compute_loss_of_ones_own_can_read_the_logits(tmp_path):
    class Penalizing(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            loss = outputs.loss + outputs.logits.square().mean()
            return (loss, outputs) if return_outputs else loss

    def train(run):
        trainer = Penalizing(run.model, training_arguments(run), None, loops.sequences())
        return loops.in_transformers(run, trainer)

    expected = train(Run(None, tmp_path))
    run = train(Run({"opt_level": "O2", "dynamic_init_scale": 64.0}, tmp_path, fused=True))
    assert run.losses == pytest.approx(expected.losses, rel=2e-3)
    assert run.validation_loss == pytest.approx(expected.validation_loss, rel=2e-3)


@pytest.mark.parametrize("storage", [None, "16bit"])
def test_the_trainers_own_clip_for_mixed_meshes_sees_true_gradients(storage, tmp_path, monkeypatch):
    expected = loops.in_transformers(Run(None, tmp_path))
    options = {"opt_level": "O2", "dynamic_init_scale": 1024.0, "defer_unscale": True}
    run = Run(options, tmp_path, storage=storage)
    trainer = trainer_of(run)
    monkeypatch.setattr(trainer, "_has_mixed_mesh_grads", lambda model: True)
    with counting("clip_factor") as calls:
        loops.assert_close(loops.in_transformers(run, trainer), expected, 5e-3)
    assert not calls


def test_sharding_over_one_process_is_the_plain_run(tmp_path):
    plain = loops.in_transformers(Run({"opt_level": "O2"}, tmp_path))
    alone = loops.in_transformers(Run({"opt_level": "O2", "shard": True}, tmp_path))
    assert_identical(alone.weights, plain.weights)


@pytest.mark.parametrize("storage", [None, "8bit"])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("way", ["offload", "step_in_backward"])
def test_a_way_to_save_memory_follows_fp32_and_resumes(way, level, storage, tmp_path):
    def loop(run):
        accumulated = 2 if way == "offload" else 1
        trainers.append(trainer_of(run, gradient_accumulation_steps=accumulated))
        return loops.in_transformers(run, trainers[-1])

    trainers = []
    options = {"opt_level": level, "half_dtype": torch.bfloat16, way: True}
    run = loop(Run(options, tmp_path, storage=storage))
    optimizer = trainers[0].optimizer.optimizer
    assert optimizer.offload if way == "offload" else optimizer._in_backward
    amp.reset()
    loops.assert_close(run, loop(Run(None, tmp_path)), 2e-2)
    setting = {"options": options, "storage": storage, "dtype": torch.bfloat16}
    loops.check_resume(loop, tmp_path, setting)


def test_ways_that_do_not_fit_are_refused(tmp_path):
    trainer = trainer_of(Run(None, tmp_path))
    with pytest.raises(ValueError, match="shard= does not go with offload="):
        with_amp(trainer, shard=True, offload=True)
    with pytest.raises(ValueError, match="the trainer accumulates 2"):
        with_amp(trainer, step_in_backward=True)
