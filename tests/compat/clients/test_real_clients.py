"""The real packages, unmodified, beside what they compute in fp32 when there is no apex."""

import json

import pytest
import torch
from apex import amp, normalization, optimizers

from tests.compat.clients import runs
from tests.training import assert_identical, run_python

# isort: split
import amp_C
from megatron.core.fusions import fused_softmax
from megatron.core.optimizer import clip_grads
from pytorch_lightning.plugins import ApexMixedPrecisionPlugin

HALF = {"rel": 0.02, "abs": 0.005}


@pytest.fixture(scope="module")
def without_apex():
    return json.loads(run_python("-m", "tests.compat.clients.runs").splitlines()[-1])


def falls(losses):
    return losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("name", runs.BYSTANDERS)
def test_a_client_that_does_not_ask_for_apex_gives_the_same_results(name, without_apex):
    tolerance = 1e-3 if "reduced" in name else 2e-4
    assert runs.BYSTANDERS[name]() == pytest.approx(without_apex[name], rel=tolerance, abs=1e-5)


@pytest.fixture
def low_first_scale(profile_keys):
    """These clients cannot set it, and steps skipped at 2^16 would leave the fp32 run behind."""
    profile_keys(loss_scale={"init": 256})


@pytest.mark.usefixtures("low_first_scale")
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_lightning_clips_saves_and_restores(level, without_apex, kernels, tmp_path):
    def trainer(**options):
        return runs.lightning_trainer(plugins=[ApexMixedPrecisionPlugin(level)], **options)

    module, first = runs.Lit(optimizers.FusedAdam), trainer()
    first.fit(module, runs.lightning_batches())
    assert falls(module.losses)
    assert module.losses == pytest.approx(without_apex["lightning"], **HALF)
    assert (module.dtypes, kernels["adam"]) == ({torch.float16}, runs.STEPS)

    first.save_checkpoint(path := tmp_path / "last.ckpt")
    saved = torch.load(path, weights_only=False)
    scaler = {"loss_scale": 256, "unskipped": runs.STEPS}
    assert saved["ApexMixedPrecisionPlugin"] == {"loss_scaler0": scaler}
    restored = runs.Lit.load_from_checkpoint(path, optimizer=optimizers.FusedAdam)
    assert_identical(restored.state_dict(), module.state_dict())

    second = trainer(limit_val_batches=1, num_sanity_val_steps=0)
    second.validate(restored, runs.lightning_batches(), verbose=False)
    second.fit(restored, runs.lightning_batches())
    assert restored.losses[-1] < restored.losses[0] < module.losses[-1]
    with pytest.raises(RuntimeError, match="Resuming training with APEX is currently not"):
        trainer(max_epochs=2).fit(
            runs.Lit(optimizers.FusedAdam), runs.lightning_batches(), ckpt_path=path
        )


@pytest.mark.usefixtures("low_first_scale")
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_trainer_trains_t5_and_resumes(level, without_apex, kernels, tmp_path):
    options = {"fp16": True, "half_precision_backend": "apex", "fp16_opt_level": level}
    options.update(optim="adamw_apex_fused", save_strategy="steps", save_steps=runs.STEPS // 2)
    trainer = runs.transformers_trainer(tmp_path, **options)
    assert type(trainer.model.encoder.final_layer_norm) is normalization.FusedRMSNorm
    trainer.train()
    losses = runs.logged_losses(trainer)
    assert falls(losses)
    assert losses == pytest.approx(without_apex["trainer"], **HALF)
    assert kernels["adam"] == runs.STEPS
    assert min(kernels["grad_stats"], kernels["norm"], kernels["norm_backward"]) >= runs.STEPS

    resumed = runs.transformers_trainer(tmp_path, **options)
    resumed.train(resume_from_checkpoint=tmp_path / f"checkpoint-{runs.STEPS // 2}")
    assert_identical(resumed.model.state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize(
    ("fused", "own", "rule", "options"),
    [
        ("fusedadamw", "adamw", "adam", {}),
        ("fusedadam", "adam", "adam", {}),
        ("fusedsgd", "sgd", "sgd", {"lr": 0.03}),
        ("fusedlamb", "lamb", "lamb", {"lr": 0.01}),
        ("fusednovograd", None, "novograd", {"lr": 0.01}),
    ],
)
def test_timm_trains_with_its_apex_scaler(fused, own, rule, options, kernels):
    expected = own and runs.timm_training(own, **options)
    losses = runs.timm_training(fused, amp, **options)
    assert falls(losses)
    if own:
        assert losses[:6] == pytest.approx(expected[:6], **HALF)
    assert kernels[rule] == runs.STEPS
    assert min(kernels["grad_stats"], kernels["norm"], kernels["norm_backward"]) >= runs.STEPS
    assert runs.timm.utils.ApexScaler().state_dict()["loss_scaler0"]["loss_scale"] == 256


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_mmengine_accumulates_clips_and_resumes(
    level, without_apex, kernels, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    wrapper = {"type": "ApexOptimWrapper", "opt_level": level, "max_loss_scale": 256}
    model = runs.mmengine_runner(tmp_path, wrapper).train()
    assert falls(model.losses)
    assert model.losses == pytest.approx(without_apex["mmengine"], **HALF)
    assert kernels["scale"] >= len(model.losses)

    checkpoint = {"resume": True, "load_from": str(tmp_path / "epoch_1.pth")}
    resumed = runs.mmengine_runner(tmp_path / "again", wrapper, **checkpoint).train()
    assert resumed.losses == model.losses[runs.STEPS :]
    assert amp.state_dict()["loss_scaler0"]["unskipped"] == 2 * runs.STEPS


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("efficient", [False, True])
def test_megatron_trains_on_our_norm_and_adam(persistent, efficient, without_apex, kernels):
    losses = runs.megatron(
        1024, persist_layer_norm=persistent, memory_efficient_layer_norm=efficient
    )
    assert falls(losses)
    assert losses == pytest.approx(without_apex["wide megatron"], rel=1e-3, abs=1e-5)
    assert [kernels[name] for name in ("adam", "norm", "norm_backward")] == [runs.STEPS] * 3


def test_megatron_reaches_amp_c_and_the_softmax_extension(kernels):
    """Its clip itself asks for a CUDA tensor, so this makes the clip's two calls."""
    grads, flag = [torch.full((3,), 2.0), torch.full((1,), 2.0)], torch.zeros(1, dtype=torch.int)
    assert clip_grads.l2_norm_impl is amp_C.multi_tensor_l2norm
    norm, _ = clip_grads.multi_tensor_applier(clip_grads.l2_norm_impl, flag, [grads], False)
    scale = clip_grads.multi_tensor_scale_impl
    clip_grads.multi_tensor_applier(scale, flag, [grads, grads], 1 / norm.item())
    copies = [torch.empty_like(grad).half() for grad in grads]
    runs.megatron_optimizer.optimizer._multi_tensor_copy_this_to_that(grads, copies, flag)
    assert torch.cat(copies).tolist() == [0.5] * 4

    x, dy = torch.randn(4, 8, 8, requires_grad=True), torch.randn(4, 8, 8)
    y = fused_softmax.ScaledUpperTriangMaskedSoftmax.apply(x, 0.5)
    expected = (x / 2).masked_fill(torch.ones(8, 8).triu(1).bool(), -torch.inf).softmax(-1)
    torch.testing.assert_close(*([z, torch.autograd.grad(z, x, dy)] for z in (y, expected)))
    assert [kernels[name] for name in ("grad_stats", "scale", "softmax_backward")] == [1, 2, 1]


def test_megatron_refuses_a_final_rms_norm_once_any_apex_imports():
    """docs/migration.md warns of this."""
    with pytest.raises(AssertionError, match=r"RMSNorm.* is not supported in FusedLayerNorm"):
        runs.megatron(normalization="RMSNorm")
