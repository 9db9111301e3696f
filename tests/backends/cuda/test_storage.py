"""Narrow state on the CUDA kernels."""

import pytest
import torch

import apex_adapt
from apex_adapt._bench.update import gpt2_shapes, parameters
from apex_adapt.optimizers import FusedAdam, Storage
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
