"""`storage=`, which the NPU decodes and encodes with torch's ops."""

import pytest
import torch

import apex_adapt
from apex_adapt.optimizers import FusedAdam
from tests.backends.npu.on_device.twins import FIRST_GENERATION
from tests.storage import narrow

DTYPES = [torch.float16] if FIRST_GENERATION else narrow.HALVES
each_storage = pytest.mark.parametrize("storage", ["16bit", "8bit"])


@each_storage
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_follows_fp32(storage, dtype):
    narrow.assert_follows_fp32("FusedAdam", storage, dtype, apex_adapt.device())


def test_o2_follows_fp32():
    narrow.check_under_amp("8bit", torch.float16, apex_adapt.device())


@each_storage
def test_launches_go_by_bytes_and_not_by_tensors(simulated, storage):
    def launches(tensors):
        model = narrow.weights(torch.float16, [(320 // tensors, 512)] * tensors, "npu")
        optimizer = narrow.take_steps(FusedAdam(model.parameters(), storage=storage), 2)
        with simulated.recording() as log:
            optimizer.step()
        return len(log.launches)

    assert launches(40) <= 1.2 * launches(4)
