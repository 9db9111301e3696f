"""The sharded optimizer and FSDP2 in the Trainer and Accelerate, on two ranks."""

import accelerate
import pytest
import torch
import transformers

from apex_adapt import amp, parallel
from apex_adapt.integrations.accelerate import AmpAccelerator
from apex_adapt.integrations.transformers import with_amp
from tests.parallel.training import assert_same_everywhere
from tests.trainers import loops
from tests.trainers.loops import Run, as_launched, assert_close, check_resume, pretend_to_have_gpus

FP16 = {"opt_level": "O2", "dynamic_init_scale": 1024.0}
BF16 = {"opt_level": "O2", "half_dtype": torch.bfloat16}


def test_the_trainer_shards_its_optimizer_with_one_argument(two_ranks, tmp_path):
    two_ranks.run(shard_in_the_trainer, folder=tmp_path)


def shard_in_the_trainer(rank, folder):
    as_launched(rank)
    expected, trainers = loops.in_transformers(Run(None, folder)), []

    def loop(run):
        amp.reset()
        run.options["shard"] = True
        trainers.append(loops.trainer_of(run))
        return loops.in_transformers(run, trainers[-1])

    run = loop(Run(FP16, folder))
    assert_close(run, expected, 1e-3)
    assert_same_everywhere(list(run.weights.values()))
    state = trainers[0].optimizer.optimizer.state
    held = sum(entry["exp_avg"].numel() for entry in state.values() if entry)
    assert held < 0.6 * run.model.num_parameters()
    assert trainers[0].model_wrapped is run.model

    assert_close(loop(Run(BF16, folder, storage="8bit")), expected, 2e-2)
    assert loop(Run(FP16, folder, poison=2)).skipped == [False, True, *[False] * 4]
    check_resume(loop, folder, {"options": FP16})
    check_resume(loop, folder, {"options": BF16, "storage": "8bit", "dtype": torch.bfloat16})
    with pytest.raises(ValueError, match="offload= is for one process"):
        with_amp(loops.trainer_of(Run(None, folder)), offload=True)


def test_accelerate_leaves_ddp_out_for_a_sharded_optimizer(two_ranks, tmp_path):
    two_ranks.run(shard_in_accelerate, folder=tmp_path)


class ShardedRun(Run):
    def optimizer(self):
        storage = self.storage or "fp32"
        return parallel.DistributedFusedAdam(self.model.parameters(), **loops.ADAM, storage=storage)


def shard_in_accelerate(rank, folder):
    as_launched(rank)
    expected = loops.in_accelerate(Run(None, folder))
    assert_close(loops.in_accelerate(ShardedRun(FP16, folder)), expected, 1e-3)
    amp.reset()
    whole = loops.in_accelerate(ShardedRun(BF16, folder, storage="8bit", save_at=4))
    assert_close(whole, expected, 2e-2)
    amp.reset()
    assert (
        loops.in_accelerate(ShardedRun(BF16, folder, storage="8bit", resume=4)).norms
        == (whole.norms[4:])
    )


def test_a_trainer_in_ddp_trains_a_second_time(two_ranks, tmp_path):
    two_ranks.run(train_twice, folder=tmp_path)


def train_twice(rank, folder):
    as_launched(rank)
    trainer = with_amp(loops.trainer_of(Run(None, folder), max_steps=2), **FP16, verbosity=0)
    assert trainer.train().training_loss > trainer.train().training_loss


def fsdp_trainer(run, **arguments):
    args = loops.training_arguments(run, fsdp=True, fsdp_config={"version": 2}, **arguments)
    pretend_to_have_gpus()
    return transformers.Trainer(run.model, args, None, loops.sequences())


def test_fsdp2_in_the_trainer_keeps_masters_of_a_bfloat16_checkpoint(two_ranks, tmp_path):
    two_ranks.run(fsdp_in_the_trainer, folder=tmp_path)


def fsdp_in_the_trainer(rank, folder):
    as_launched(rank)
    expected = loops.in_transformers(Run(None, folder))

    def loop(run, **arguments):
        amp.reset()
        loops.in_transformers(run, fsdp_trainer(run, **arguments))
        run.weights = {name: x.full_tensor() for name, x in run.weights.items()}
        return run

    assert_close(loop(Run(FP16, folder)), expected, 1e-3)
    assert loop(Run(FP16, folder, poison=2)).skipped == [False, True, *[False] * 4]
    for level, bf16 in [("O1", True), ("O2", False)]:
        run = loop(Run({"opt_level": level}, folder, dtype=torch.bfloat16), bf16=bf16)
        assert_close(run, expected, 2e-2)
        assert run.computed_in == {torch.bfloat16}
        assert all((x != x.bfloat16()).any() for x in run.weights.values())
    check_resume(loop, folder, {"options": BF16, "dtype": torch.bfloat16})
    check_resume(loop, folder, {"options": BF16, "storage": "8bit"})

    with pytest.raises(ValueError, match="Leave shard= out"):
        with_amp(fsdp_trainer(Run(None, folder)), shard=True)
    with pytest.raises(ValueError, match="must be 'O1' or 'O2'; got 'O3'"):
        with_amp(fsdp_trainer(Run(None, folder)), opt_level="O3")


def test_fsdp2_in_accelerate_keeps_a_step_that_bfloat16_would_lose(two_ranks):
    two_ranks.run(fsdp_in_accelerate)


def fsdp_in_accelerate(rank):
    as_launched(rank)
    pretend_to_have_gpus()
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = AmpAccelerator(fsdp_plugin=plugin, opt_level="O2", verbosity=0)
    model = torch.nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)
    torch.nn.init.ones_(model.weight)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=2**-12))
    accelerator.backward(model(torch.ones(1, 4)).sum())
    optimizer.step()
    assert model.weight.full_tensor().unique().tolist() == [1 - 2**-12]
