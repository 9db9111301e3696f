"""What narrow state, Muon and the weight average cost in torch's ops, and private formats."""

import copy

import pytest
import torch
from torch import nn

from apex_adapt.optimizers import FusedAdamW, FusedMuon, WeightEMA
from apex_adapt_backends.reference import _narrow
from tests.backends.npu.on_device.twins import first_generation_only, later_generations_only
from tests.storage import narrow

pytestmark = pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")

# CANN's ops-math leaves these to the AI CPU.
ON_THE_AI_CPU = ("shift", "searchsorted", "bucketize")


@pytest.fixture(autouse=True)
def without_triton(use_profile, without_fallbacks):
    use_profile("triton: false")


def recorded(simulated, call):
    with simulated.recording() as log:
        call()
    return log


@later_generations_only
@pytest.mark.parametrize("dtype", narrow.HALVES, ids=str)
def test_an_8_bit_step_on_17m_parameters_is_one_piece_with_no_sync(simulated, dtype):
    """A piece's launches do not depend on its size, so the model and the limit are both 1/256."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_narrow, "_ACCELERATOR_PIECE", _narrow._ACCELERATOR_PIECE // 256)
        shapes = [(33, 512)] * 4
        _, optimizer = narrow.trained("FusedAdam", "8bit", dtype, 1, shapes, "npu", weight_decay=0)
        log = recorded(simulated, optimizer.step)
    assert (log.syncs, len(log.launches) <= 150) == (0, True), len(log.launches)
    assert not [x for x in log.launches if any(op in x.lower() for op in ON_THE_AI_CPU)]


@later_generations_only
@pytest.mark.parametrize("dtype", narrow.HALVES, ids=str)
def test_it_stores_the_cpus_bits_beside_spikes(dtype):
    ours = narrow.exact_run_with_spikes("8bit", dtype, "npu")
    for runs in zip(ours, narrow.exact_run_with_spikes("8bit", dtype)):
        narrow.assert_same_run(*runs)


@later_generations_only
@pytest.mark.parametrize("storage", ["fp32", "8bit"])
def test_muon_never_waits_for_its_rate_or_its_random_bits(simulated, storage):
    def run(lr):
        options = dict(lr=lr, ns_dtype=torch.float32)
        return narrow.trained(
            "FusedMuon", storage, torch.float32, 2, [(65, 70)] * 3, "npu", **options
        )

    ours = run(torch.tensor(0.02).npu())
    torch.testing.assert_close(narrow.masters(*ours), narrow.masters(*run(0.02)), rtol=0, atol=1e-3)
    assert recorded(simulated, ours[1].step).syncs == 0


@later_generations_only
def test_the_average_of_split_weights_takes_launches_by_pieces(simulated):
    shapes = [(16, 256)] * 40
    model, _ = run = narrow.trained("FusedAdam", "8bit", torch.bfloat16, 1, shapes, "npu")
    ema = WeightEMA(model, 0.5)
    start = narrow.masters(*run)
    narrow.take_steps(run[1], 1, start=1)
    log = recorded(simulated, ema.update)
    assert log.syncs == 0
    assert len(log.launches) <= 16
    found = torch.cat([x.cpu().flatten() for x in ema.state_dict()["averages"].values()])
    torch.testing.assert_close(found, (start + narrow.masters(*run)) / 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_average_on_the_host_follows_one_on_the_device(dtype):
    model = narrow.weights(dtype, [(40, 8), (3,)], "npu")
    optimizer = FusedAdamW(model.parameters(), lr=0.1, master_weights=True)
    beside, on_host = WeightEMA(model, 0.5), WeightEMA(model, 0.5, device="cpu")
    for step in range(2):
        narrow.take_steps(optimizer, 1, start=step)
        beside.update(), on_host.update()
    averages = [x.state_dict()["averages"] for x in (on_host, beside)]
    assert all(x.is_cpu for x in averages[0].values())
    torch.testing.assert_close(*averages, check_device=False)
    with on_host.applied():
        torch.testing.assert_close(model[0].detach().cpu(), averages[0]["0"].to(dtype))


@first_generation_only
def test_muon_and_the_average_take_weights_in_a_private_format():
    import torch_npu

    def run(model):
        optimizer, ema = (
            FusedMuon(model.parameters(), ns_dtype=torch.float32),
            WeightEMA(model, 0.5),
        )
        for step in range(2):
            narrow.take_steps(optimizer, 1, start=step)
            ema.update()
        return [
            x.detach().cpu() for x in (*model.parameters(), *ema.state_dict()["averages"].values())
        ]

    host = nn.Sequential(*(nn.Conv2d(16, 16, 3, bias=False) for _ in range(2)))
    model = copy.deepcopy(host).npu()
    for weight in model.parameters():
        weight.data = torch_npu.npu_format_cast(weight.data, 4)
        assert torch_npu.get_npu_format(weight) == 4
    torch.testing.assert_close(run(model), run(host))
