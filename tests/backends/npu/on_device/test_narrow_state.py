"""`storage=`, which the NPU decodes and encodes with torch's ops."""

import pytest
import torch

import apex_adapt
from apex_adapt.optimizers import FusedAdam, Storage
from tests.backends.npu.on_device.twins import first_generation_only, later_generations_only
from tests.storage import narrow

pytestmark = pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")

each_storage = pytest.mark.parametrize("storage", ["16bit", "8bit"])


@later_generations_only
@each_storage
@pytest.mark.parametrize("dtype", narrow.HALVES, ids=str)
def test_it_follows_fp32(storage, dtype):
    narrow.assert_follows_fp32("FusedAdam", storage, dtype, apex_adapt.device())


@later_generations_only
def test_o2_follows_fp32():
    narrow.check_under_amp("8bit", torch.float16, apex_adapt.device())


@first_generation_only
def test_without_bfloat16_only_the_masters_can_be_narrow():
    with pytest.raises(ValueError, match="narrow moments need bfloat16"):
        FusedAdam(narrow.weights(torch.float16, device="npu"), storage="8bit")
    narrow.check_under_amp(Storage(master_bits=32, moment_bits=32), torch.float16, "npu")


@later_generations_only
@each_storage
def test_launches_go_by_bytes_and_not_by_tensors(simulated, storage):
    def launches(tensors):
        model = narrow.weights(torch.float16, [(320 // tensors, 512)] * tensors, "npu")
        optimizer = narrow.take_steps(FusedAdam(model.parameters(), storage=storage), 2)
        with simulated.recording() as log:
            optimizer.step()
        return len(log.launches)

    assert launches(40) <= 1.2 * launches(4)
