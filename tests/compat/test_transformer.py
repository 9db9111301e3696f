"""The parts of apex.transformer that need no second rank, by apex's names."""

import itertools
import logging
from importlib import import_module

import pytest
import torch
from torch import nn

from apex_adapt.compat._transformer.timetable import Pipeline, timetable

pytestmark = pytest.mark.usefixtures("apex")


@pytest.fixture
def utils():
    module = import_module("apex.transformer.pipeline_parallel.utils")
    module._GLOBAL_NUM_MICROBATCHES_CALCULATOR = None
    return module


def test_a_ramp_grows_the_batch_in_equal_steps(utils):
    utils.setup_microbatch_calculator(0, ["16", "16", "300"], 64, 4, 2)
    seen = []
    for consumed in (0, 99, 100, 200, 299, 300, 1000):
        utils.update_num_microbatches(consumed)
        seen.append((utils.get_current_global_batch_size(), utils.get_num_microbatches()))
    assert seen == [(16, 2), (16, 2), (32, 4), (48, 6), (48, 6), (64, 8), (64, 8)]
    for ramp in ([64, 16, 300], [16, 16, 0]):
        utils._reconfigure_microbatch_calculator(0, ramp, 64, 4, 2)
        assert utils.get_num_microbatches() == 8


@pytest.mark.parametrize("ramp", [None, [0, 2, 9], [4, 5, 9], [40, 2, 9], [2, 2, -1], [2, 2]])
def test_sizes_that_do_not_fit_are_refused(utils, ramp):
    with pytest.raises(AssertionError, match=r"multiple|ramp|do not lead"):
        utils.setup_microbatch_calculator(0, ramp, 30, 4, 2)
    assert utils._GLOBAL_NUM_MICROBATCHES_CALCULATOR is None


def test_a_caller_may_read_assign_and_clear_the_calculator(utils):
    from apex.transformer.microbatches import ConstantNumMicroBatches

    with pytest.raises(AttributeError, match="setup_microbatch_calculator"):
        utils.get_num_microbatches()
    utils.setup_microbatch_calculator(0, None, 8, 2, 1)
    from apex.transformer.pipeline_parallel.utils import _GLOBAL_NUM_MICROBATCHES_CALCULATOR

    assert _GLOBAL_NUM_MICROBATCHES_CALCULATOR.num_micro_batches == 4
    with pytest.raises(AssertionError, match="set up already"):
        utils.setup_microbatch_calculator(0, None, 8, 2, 1)
    utils._GLOBAL_NUM_MICROBATCHES_CALCULATOR = ConstantNumMicroBatches(6, 3, 1)
    assert utils.get_kth_microbatch((torch.arange(6),), 1)[0].tolist() == [3, 4, 5]


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_masks_and_positions_follow_the_documents(utils, flags):
    data = torch.tensor([[5, 0, 6, 7, 0], [0, 0, 5, 6, 7]])
    documents = torch.tensor([[0, 0, 1, 1, 1], [0, 1, 2, 2, 2]])
    hidden, counted, positions = utils.get_ltor_masks_and_position_ids(data, 0, *flags)
    restarted = [[0, 1, 0, 1, 2], [0, 0, 0, 1, 2]]
    assert positions.tolist() == (restarted if flags[0] else [list(range(5))] * 2)
    expected = torch.ones(1, 1, 5, 5).triu(1).bool()
    others = documents[:, None, :, None] != documents[:, None, None, :]
    assert hidden.equal(expected | others if flags[1] else expected)
    assert counted.equal((data != 0).float() if flags[2] else torch.ones(2, 5))


def test_ranks_set_by_hand_build_a_shard_without_any_group(apex):
    state, tensor_parallel = apex.transformer.parallel_state, apex.transformer.tensor_parallel
    with pytest.raises(AssertionError, match="initialize_model_parallel"):
        state.get_tensor_model_parallel_rank()
    state.set_tensor_model_parallel_world_size(4)
    state.set_tensor_model_parallel_rank(3)
    try:
        embedding = tensor_parallel.VocabParallelEmbedding(8, 3, use_cpu_initialization=True)
    finally:
        state.destroy_model_parallel()
    assert (embedding.vocab_start_index, embedding.vocab_end_index) == (6, 8)


def test_norms_and_biases_are_spared_the_decay():
    from apex.transformer.layers.layer_norm import FastLayerNorm, MixedFusedLayerNorm
    from apex.transformer.pipeline_parallel.schedules import common

    norms = FastLayerNorm(2, sequence_parallel_enabled=True), MixedFusedLayerNorm(2)
    assert [norm.bias.sequence_parallel_enabled for norm in norms] == [True, False]
    model = nn.Sequential(nn.Linear(2, 2), *norms)
    decayed, spared = common._get_params_for_weight_decay_optimization([model, model[0]])
    assert decayed == {"params": [model[0].weight]}
    assert (len(spared["params"]), spared["weight_decay"]) == (5, 0)


def test_the_logging_level_reaches_apexs_loggers():
    from apex.transformer.log_util import get_transformer_logger, set_logging_level

    set_logging_level(logging.DEBUG)
    assert get_transformer_logger("apex.x").isEnabledFor(logging.DEBUG)
    set_logging_level(logging.NOTSET)


def test_one_stage_needs_no_group_and_names_a_keyword_that_it_cannot_use(utils, apex):
    utils.setup_microbatch_calculator(0, None, 4, 2, 1)
    model, x = nn.Linear(1, 1, bias=False), torch.arange(4.0)[:, None]
    schedule = apex.transformer.pipeline_parallel.get_forward_backward_func(None, 1)

    def step(batch, model):
        return model(*batch), lambda y: (y.mean(), len(y))

    with pytest.warns(UserWarning, match="no use for grad_scalar$"):
        assert schedule(step, [x], model, forward_only=False, async_comm=1, grad_scalar=1) == [2, 2]
    assert model.weight.grad.item() == 1.5
    with pytest.raises(RuntimeError, match="multiple of the 4 stages"):
        apex.transformer.pipeline_parallel.get_forward_backward_func(2, 4)


def test_the_scaler_lets_an_optimizer_unscale_its_own_gradients(apex):
    class KeepsItsGradient(torch.optim.SGD):
        _custom_amp_unscale_grads = True

        def unscale_grads(self, inv_scale, found_inf, allow_fp16):
            weight.grad = kept * inv_scale
            return {kept.device: (~kept.isfinite()).float()}

    weight, scaler = nn.Parameter(torch.zeros(())), apex.transformer.amp.GradScaler(8)
    optimizer = KeepsItsGradient([weight], lr=1)
    for gradient in (3.0, torch.inf):
        kept = scaler.scale(torch.tensor(gradient))
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (-3, 4)


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_a_timetable_has_the_least_idle_time_and_pairs_every_send(stages):
    plain = [(1, count) for count in (1, 2, 7)]
    for chunks, count in [*plain, (2, stages), (3, 2 * stages)]:
        pipeline = Pipeline(stages, chunks, count, False)
        tables = [timetable(pipeline, stage) for stage in range(stages)]
        assert len(tables[0]) == 2 * (chunks * count + stages - 1)
        for ticks in zip(*tables):
            sends = {(s, tick.send_to) for s, tick in enumerate(ticks) if tick.send_to is not None}
            assert sends == {(s, to) for to, tick in enumerate(ticks) for s, _ in tick.arrivals}
        for stage, table in enumerate(tables) if chunks == 1 else ():
            steps = [1 if tick.work.is_forward else -1 for tick in table if tick.work]
            assert max(itertools.accumulate(steps)) == min(stages - stage, count)  # graphs held
