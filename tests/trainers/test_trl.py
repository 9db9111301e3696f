"""TRL's trainers under `with_amp`, against their own runs, and the recipes of the manual."""

import re

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

from apex_adapt import amp, layers
from apex_adapt.integrations.transformers import with_amp
from tests.trainers.loops import as_launched, counting, forget_accelerate, pretend_to_have_gpus
from tests.training import ROOT, assert_identical

FP16 = {"opt_level": "O2", "dynamic_init_scale": 128.0, "verbosity": 0}
STEPS, WORDS = 4, 32


def counting_from(start, length, step=1):
    return " ".join(f"w{1 + (start + step * i) % (WORDS - 1)}" for i in range(length))


def dataset(row):
    return datasets.Dataset.from_list([row(start) for start in range(16)])


DATA = {
    "texts": dataset(lambda i: {"text": counting_from(i, 10)}),
    "prompts": dataset(lambda i: {"prompt": counting_from(i, 3)}),
    "pairs": dataset(
        lambda i: {
            "prompt": counting_from(i, 3),
            "chosen": " " + counting_from(i + 3, 4),
            "rejected": " " + counting_from(i, 5, step=-3),
        }
    ),
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A folder for each dtype, from which TRL loads the tokenizer and the reference."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=1, eos_token_id=0, initializer_range=0.1, **sizes
    )
    folders = {}
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        folders[dtype] = str(tmp_path_factory.mktemp("checkpoint"))
        transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folders[dtype])
        tokenizer.save_pretrained(folders[dtype])
    return folders


def settings_for(folder, **more):
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "logging_steps": 1,
        "save_steps": 2,
        "disable_tqdm": True,
        "report_to": "none",
        **more,
    }


def sft(model, settings, **more):
    return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=DATA["texts"], **more)


def lora(model, settings):
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"])
    return sft(model, settings, peft_config=config)


def dpo(model, settings):
    return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=DATA["pairs"])


def high_words(completion_ids, **_):
    return [sum(ids) / WORDS for ids in completion_ids]


def grpo(model, settings, reward=high_words):
    config = trl.GRPOConfig(num_generations=4, max_completion_length=4, beta=0.1, **settings)
    return trl.GRPOTrainer(model, reward, config, train_dataset=DATA["prompts"])


def build(make, checkpoint, folder, fused=False, **settings):
    amp.reset()
    forget_accelerate()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    if fused:
        layers.fuse_layers(model, loss=True)
    trainer = make(model, settings_for(folder, **settings))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def weights(trainer):
    return {name: x.clone() for name, x in trainer.model.state_dict().items()}


@pytest.mark.parametrize("make", [sft, lora, dpo, grpo])
def test_a_trainer_follows_its_stock_run_in_fp32(make, checkpoints, tmp_path):
    stock = build(make, checkpoints[torch.float32], tmp_path, bf16=False)
    start = weights(stock)
    stock.train()
    ours = build(make, checkpoints[torch.float32], tmp_path, fused=True, bf16=False)
    with counting("update") as calls:
        with_amp(ours, **FP16).train()
    assert calls == {("CpuBackend", "update"): STEPS}
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=5e-3, abs=1e-3)
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=2e-2)
    start, expected, got = (
        torch.cat([x.flatten() for x in each.values()])
        for each in (start, weights(stock), weights(ours))
    )
    assert (got - expected).norm() < 0.02 * (expected - start).norm()


@pytest.mark.parametrize("make", [sft, lora, dpo, grpo])
def test_a_bfloat16_checkpoint_resumes_exactly(make, checkpoints, tmp_path):
    def train(resume=None):
        trainer = build(make, checkpoints[torch.bfloat16], tmp_path, fused=True)
        with_amp(trainer, opt_level="O2", verbosity=0).train(resume)
        return weights(trainer)

    whole = train()
    assert_identical(train(str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.parametrize(
    ("level", "dtype"), [("O1", torch.float32), ("O2", torch.float32), ("O2", torch.bfloat16)]
)
@pytest.mark.parametrize(("make", "key"), [(dpo, "rewards/chosen"), (grpo, "kl")])
def test_the_reference_is_the_policy_until_the_first_update(
    make, key, level, dtype, checkpoints, tmp_path
):
    trainer = build(make, checkpoints[dtype], tmp_path, fused=True, max_steps=2)
    with_amp(trainer, opt_level=level, verbosity=0).train()
    first, second = logged(trainer, key)
    assert first == 0 != second


def test_evaluating_first_also_finds_the_reference_equal(checkpoints, tmp_path):
    trainer = build(dpo, checkpoints[torch.float32], tmp_path, fused=True)
    metrics = with_amp(trainer, opt_level="O2", verbosity=0).evaluate(DATA["pairs"])
    assert trainer.model.dtype is torch.bfloat16
    assert metrics["eval_rewards/chosen"] == 0


def test_the_reference_is_the_policy_on_two_ranks(two_ranks, checkpoints, tmp_path):
    two_ranks.run(dpo_on_each_rank, checkpoint=checkpoints[torch.bfloat16], folder=tmp_path)


def dpo_on_each_rank(rank, checkpoint, folder):
    def with_fsdp(model, settings):
        args = trl.DPOConfig(**settings, fsdp=True, fsdp_config={"version": 2})
        pretend_to_have_gpus()
        return trl.DPOTrainer(model, args=args, train_dataset=DATA["pairs"])

    as_launched(rank)
    for make, shard in [(dpo, True), (with_fsdp, False)]:
        trainer = build(make, checkpoint, folder, fused=True, max_steps=2)
        with_amp(trainer, opt_level="O2", shard=shard, verbosity=0).train()
        first, second = logged(trainer, "rewards/chosen")
        assert first == 0 != second
    with pytest.raises(ValueError, match=r"sharded a .* without mixed precision"):
        with_amp(build(with_fsdp, checkpoint, folder, bf16=False))


def test_a_reward_model_gets_the_policys_precision_and_fusion(checkpoints, tmp_path):
    checkpoint = checkpoints[torch.float32]
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(
        checkpoint, num_labels=1
    )
    trainer = build(lambda *x: grpo(*x, judge), checkpoint, tmp_path, fused=True, max_steps=1)
    with_amp(trainer, opt_level="O2", keep_fp32="lm_head", verbosity=0).train()
    assert judge.dtype is torch.bfloat16
    assert "FusedLlamaRMSNorm" in repr(judge)
    assert all(amp.master_of(weight) is weight for weight in judge.parameters())


def test_log_probabilities_from_before_amp_are_refused(checkpoints, tmp_path):
    trainer = build(dpo, checkpoints[torch.float32], tmp_path)
    trainer.args.precompute_ref_log_probs = True
    with pytest.raises(ValueError, match="precompute_ref_log_probs=False"):
        with_amp(trainer)


SETUP, *RECIPES = re.findall(r"```py\n(.*?)```", (ROOT / "docs/trl.md").read_text(), re.S)


@pytest.mark.parametrize("recipe", RECIPES, ids=["LoRA", "QLoRA", "DPO", "GRPO"])
def test_each_recipe_of_the_manual_learns(recipe, checkpoints, tmp_path):
    settings = settings_for(tmp_path, max_steps=8, per_device_train_batch_size=64, save_steps=8)
    names = {**DATA, "checkpoint": checkpoints[torch.bfloat16], "settings": settings}
    with counting("update") as calls:
        exec(SETUP + recipe, names)
    assert calls["CpuBackend", "update"] == 8
    trainer = names["trainer"]
    if isinstance(trainer, trl.GRPOTrainer):
        assert sum(logged(trainer, "reward")[4:]) > sum(logged(trainer, "reward")[:4])
    else:
        assert logged(trainer, "loss")[-1] < 0.9 * logged(trainer, "loss")[0]
