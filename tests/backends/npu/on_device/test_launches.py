from functools import partial

import pytest

from apex_adapt import amp
from apex_adapt.optimizers import FusedAdamW
from tests.backends.npu import launches
from tests.backends.npu.on_device.twins import FACTS, FIRST_GENERATION, SATURATES, Twins
from tests.training import backward

pytestmark = pytest.mark.usefixtures("simulated")
a2_and_a3 = pytest.mark.skipif(
    FIRST_GENERATION or SATURATES or "950" in FACTS.get("chip", ""), reason="a target for A2 and A3"
)


@a2_and_a3
@pytest.mark.parametrize(("opt_level", "batch_norm"), [("O1", False), ("O2", False), ("O2", True)])
def test_a_step_takes_at_most_20_launches_for_any_number_of_tensors(opt_level, batch_norm):
    few, many = (launches.ours(tensors, opt_level, batch_norm)[0] for tensors in (10, 1000))
    assert few.launches == many.launches
    assert len(many.launches) <= 20
    assert few.syncs == many.syncs == 1


@a2_and_a3
@pytest.mark.parametrize("peer", launches.PEERS)
@pytest.mark.filterwarnings("ignore::UserWarning:torch_npu")
def test_a_step_takes_fewer_launches_than_the_peers(peer):
    """Theirs can only grow with the number of tensors, and with master weights."""
    ours, theirs = launches.ours(10, "O2", batch_norm=True)[0], launches.PEERS[peer](10)[0]
    assert len(ours.launches) < len(theirs.launches)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize("options", [{}, {"set_to_none": False}, {"defer_unscale": True}], ids=str)
def test_no_way_of_stepping_launches_per_tensor_or_syncs_twice(opt_level, options):
    few, many = (launches.ours(tensors, opt_level, **options)[0] for tensors in (10, 100))
    assert few.launches == many.launches
    assert many.syncs == 1


def test_an_overflowed_step_syncs_once(simulated):
    twins = Twins(opt_level="O2", dynamic_init_scale=2.0**24)
    loss = twins.model(0)
    with simulated.recording() as log:
        backward(loss, twins.optimizer)
        twins.optimizer.clip_optimizer_grad_norm_fused(1.0)
        twins.optimizer.step()
    assert log.syncs == 1
    assert amp.last_step_skipped(twins.optimizer)


def test_idle_parameters_cost_one_update_per_run():
    log, _ = launches.ours(100, "O2", idle=[20, 21, 70])
    assert sum("ApplyAdamW" in name for name in log.launches) == 3


def test_unequal_step_counts_cost_one_update_per_run(simulated):
    twins = Twins(opt_level="O2")
    twins.iterate(0, idle=[1])
    twins.zero_grad()
    twins.backward(1)
    with simulated.recording() as log:
        twins.step()
    assert sum("ApplyAdamW" in name for name in log.launches) == 3
    twins.check()


@a2_and_a3
def test_amsgrad_takes_the_launches_of_adam():
    amsgrad = launches.ours(10, "O1", build=partial(FusedAdamW, amsgrad=True))[0]
    assert amsgrad.launches == launches.ours(10, "O1")[0].launches
