"""Narrow state on the CUDA kernels."""

import math

import pytest
import torch

import apex_adapt
from apex_adapt._bench.update import gpt2_shapes, parameters
from apex_adapt.optimizers import FusedAdam, Storage, WeightEMA
from tests.backends.cuda.emulator.torch_ops import Costs
from tests.backends.cuda.test_costs import costs_of_an_update
from tests.backends.cuda.training_run import iterate, regression
from tests.storage import narrow
from tests.training import initialize


@pytest.mark.parametrize("dtype", [*narrow.HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("storage", narrow.MIXES, ids=narrow.name_of)
def test_each_mix_follows_fp32(gpu, storage, dtype):
    narrow.assert_follows_fp32("FusedAdam", storage, dtype, gpu.device)


@pytest.mark.parametrize("storage", ["16bit", "8bit"])
@pytest.mark.parametrize("name", narrow.RULES)
def test_each_rule_follows_fp32(gpu, name, storage):
    narrow.assert_follows_fp32(name, storage, torch.bfloat16, gpu.device)


@pytest.mark.parametrize("dtype", narrow.HALVES, ids=str)
@pytest.mark.parametrize("storage", [Storage(24, 8), Storage(16, 16)], ids=narrow.name_of)
def test_it_draws_the_cpus_random_bits(gpu, storage, dtype):
    """SGD with these options is exact in fp32, so only the rounding could differ."""
    options = dict(lr=2**-9, momentum=0.5, nesterov=False, weight_decay=0)
    ours = narrow.trained("FusedSGD", storage, dtype, device=gpu.device, **options)
    apex_adapt.use_profile("reference")
    narrow.assert_same_weights(ours, narrow.trained("FusedSGD", storage, dtype, **options))


@pytest.mark.parametrize("dtype", narrow.HALVES, ids=str)
def test_o2_follows_fp32(gpu, dtype):
    narrow.check_under_amp("8bit", dtype, gpu.device)


@pytest.mark.parametrize("storage", ["16bit", "8bit"])
def test_no_iteration_syncs(gpu, storage):
    model, loss_of = regression(gpu.device)
    optimizer = FusedAdam(model.parameters(), storage=storage)
    initialize(model, optimizer, opt_level="O2")
    with gpu.without_syncs():
        for factor in (1, 1e38, 1):
            iterate(model, optimizer, lambda model, factor=factor: loss_of(model) * factor)


@pytest.mark.parametrize("storage", ["16bit", "8bit"])
def test_gpt2_takes_no_more_launches_than_with_fp32_state(emulated_gpu, storage):
    model = parameters([(64, 64) if len(x) == 2 else (64,) for x in gpt2_shapes(layers=12)])
    optimizer = FusedAdam(model.parameters(), storage=storage)
    initialize(model, optimizer, opt_level="O2")
    costs = costs_of_an_update(emulated_gpu.emulation, model, optimizer)
    assert costs.launches <= 6, costs.torch_launches
    assert costs.host_syncs == 0, costs.syncs


@pytest.mark.parametrize("dtype", narrow.HALVES, ids=str)
def test_it_stores_the_cpus_bits_beside_spikes(gpu, dtype):
    ours = narrow.exact_run_with_spikes("8bit", dtype, gpu.device)
    for runs in zip(ours, narrow.exact_run_with_spikes("8bit", dtype)):
        narrow.assert_same_run(*runs)


@pytest.mark.parametrize("dtype", narrow.HALVES, ids=str)
def test_the_average_of_split_weights_takes_two_launches(emulated_gpu, dtype):
    run = narrow.trained("FusedAdam", "8bit", dtype, 1, device=emulated_gpu.device)
    ema, start = WeightEMA(run[0], 0.5), narrow.masters(*run)
    ema.update()
    narrow.take_steps(run[1], 1, start=1)
    costs = Costs(emulated_gpu.emulation)
    with costs.counted():
        ema.update()
    assert (costs.launches, costs.host_syncs) == (2, 0), costs.torch_launches
    found = torch.cat([x.flatten() for x in ema.state_dict()["averages"].values()])
    torch.testing.assert_close(found, (start + narrow.masters(*run)) / 2)


def test_each_replay_of_a_captured_average_counts(gpu):
    model = narrow.weights(torch.bfloat16, [(300,)], gpu.device)
    ema, start = WeightEMA(model, 0.99, warmup=True), model[0].detach().float()
    ema.update()
    model[0].data.zero_()
    graph = gpu.capture(ema.update)
    for _ in range(3):
        graph.replay()
    saved, kept = ema.state_dict(), math.prod(1 - (1 + t) ** (-2 / 3) for t in (2, 3, 4))
    assert saved["updates"] == 4
    torch.testing.assert_close(saved["averages"]["0"], start * kept)
