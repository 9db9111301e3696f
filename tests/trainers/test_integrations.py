"""What every integration promises, against the same framework's own run in fp32."""

import pytest
import torch

from apex_adapt import amp
from tests.parallel.training import assert_same_everywhere
from tests.trainers.loops import (
    LOOPS,
    STEPS,
    Run,
    as_launched,
    assert_close,
    check_resume,
    counting,
)

FP16 = {"opt_level": "O2", "dynamic_init_scale": 1024.0}
BF16 = {"opt_level": "O2", "half_dtype": torch.bfloat16}


@pytest.fixture(params=LOOPS)
def loop(request):
    return LOOPS[request.param]


@pytest.fixture(scope="module")
def in_fp32(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp32")
    return {loop: loop(Run(None, folder)) for loop in LOOPS.values()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_training_follows_fp32_on_our_kernels(loop, level, dtype, in_fp32, tmp_path):
    with counting("clip_factor", "update") as calls:
        run = loop(Run({"opt_level": level, "half_dtype": dtype}, tmp_path))
    assert_close(run, in_fp32[loop], 1e-3 if dtype is torch.float16 else 1e-2)
    assert run.computed_in == {dtype}
    assert run.scale == (2**16 if dtype is torch.float16 else 1)
    assert calls == {("CpuBackend", "clip_factor"): STEPS, ("CpuBackend", "update"): STEPS}


@pytest.mark.parametrize(
    "options", [{"combine_grad": True}, {"defer_unscale": True}], ids=lambda x: next(iter(x))
)
def test_the_fast_paths_follow_fp32(loop, options, in_fp32, tmp_path):
    assert_close(loop(Run({**FP16, **options}, tmp_path)), in_fp32[loop], 1e-3)


def test_a_model_with_fused_layers_and_loss_follows_fp32(loop, in_fp32, tmp_path):
    assert_close(loop(Run(FP16, tmp_path, fused=True)), in_fp32[loop], 1e-3)


@pytest.mark.parametrize("storage", ["16bit", "8bit"])
def test_narrow_storage_follows_fp32(loop, storage, in_fp32, tmp_path):
    run = loop(Run(BF16, tmp_path, storage=storage))
    assert_close(run, in_fp32[loop], 2e-2)
    assert {weight.dtype for weight in run.weights.values()} == {torch.bfloat16}


@pytest.mark.parametrize("poison", [2, 3], ids=["first batch", "last batch"])
def test_an_overflow_skips_its_step_and_says_so(loop, poison, tmp_path, capsys):
    run = loop(Run({**FP16, "verbosity": 1}, tmp_path, poison=poison))
    assert run.skipped == [False, True, False, False, False, False]
    assert capsys.readouterr().out.count("Gradient overflow") == 1
    assert run.scale == 512
    assert all(weight.isfinite().all() for weight in run.weights.values())
    if loop.__name__ in ("in_accelerate", "in_transformers"):  # they hold the schedule back
        assert run.rates[0] == run.rates[1] > run.rates[2]


def test_bfloat16_scales_the_loss_when_asked(loop, tmp_path):
    assert loop(Run({**BF16, "dynamic_init_scale": 8.0}, tmp_path)).scale == 8


@pytest.mark.parametrize(
    "setting",
    [
        {"options": {**FP16, "scale_window": 5}},
        {"options": {**FP16, "opt_level": "O1", "scale_window": 5}},
        {"options": BF16, "dtype": torch.bfloat16},
        {"options": BF16, "storage": "8bit"},
    ],
    ids=["O2", "O1", "a bfloat16 model", "narrow storage"],
)
def test_a_resumed_run_is_exact(loop, setting, tmp_path):
    check_resume(loop, tmp_path, setting)


def test_two_ranks_follow_fp32_skip_together_and_resume(loop, two_ranks, tmp_path):
    two_ranks.run(on_each_rank, loop=loop.__name__[3:], folder=tmp_path)


def on_each_rank(rank, loop, folder):
    as_launched(rank)
    loop = LOOPS[loop]
    expected = loop(Run(None, folder))
    for level in ("O1", "O2"):
        run = loop(Run({**FP16, "opt_level": level}, folder))
        assert_close(run, expected, 1e-3)
        assert_same_everywhere(list(run.weights.values()))
        amp.reset()

    run = loop(Run(FP16, folder, poison=2))
    assert (run.skipped.index(True), sum(run.skipped), run.scale) == (1, 1, 512)
    assert_same_everywhere(list(run.weights.values()))
    amp.reset()
    check_resume(loop, folder, {"options": {**FP16, "scale_window": 5}})
