"""`overflow_group`, for ranks that share no wrapper and so no gradient."""

import math

import pytest
import torch.distributed as dist

from apex_adapt import amp
from tests.parallel.training import Net, assert_same_everywhere, needs_peers
from tests.training import assert_identical, backward, build, initialize, snapshot

pytestmark = needs_peers


def step_with_an_overflow_on_rank_0(rank, name, level, **options):
    model = Net(rank)
    optimizer = build(name, model.parameters())
    initialize(model, optimizer, opt_level=level, **options)
    before = snapshot(model)
    backward(model(rank) * (math.inf if rank == 0 else 1), optimizer)
    optimizer.step()
    if amp.last_step_skipped(optimizer):
        assert_identical(snapshot(model), before)
    return amp.last_step_skipped(optimizer)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ["FusedAdam", "AdamW"])
def test_all_its_ranks_skip_together_and_keep_one_scale(rank, name, level):
    assert step_with_an_overflow_on_rank_0(rank, name, level, overflow_group=dist.group.WORLD)
    assert amp.get_loss_scale() == 64
    assert_same_everywhere(amp.state_dict())


@pytest.mark.parametrize("size", [3])
def test_a_rank_outside_it_steps(rank):
    groups = dist.new_group([0, 1]), dist.new_group([dist.get_world_size() - 1])
    options = {"overflow_group": groups[rank >= 2]}
    assert step_with_an_overflow_on_rank_0(rank, "FusedAdam", "O2", **options) == (rank < 2)
