"""A mixture of experts on the NPU, whose numbers the conformance suite checks."""

import torch

from apex_adapt import layers
from tests.backends.npu.on_device.twins import later_generations_only

pytestmark = later_generations_only


def mixture(count, index):
    shapes = [(len(index), 32), index.shape, (count, 32, 32), (count, 32, 16)]
    x, *others = (torch.randn(shape).bfloat16().to("npu").requires_grad_() for shape in shapes)
    return x, index.to("npu"), *others


def test_128_experts_take_the_launches_of_8_and_no_sync(simulated):
    def launches(count):
        inputs = mixture(count, torch.randint(count, (64, 2)))
        with simulated.recording() as log:
            layers.experts(*inputs).sum().backward()
        assert not log.syncs
        return log.launches

    few = launches(8)
    assert launches(128) == few
    assert sum("GroupedMatmul" in name for name in few) == 6


def test_a_wrong_index_spoils_the_result():
    result = layers.experts(*mixture(4, torch.tensor([[0, 4], [1, 2]])))
    assert not (result.cpu().abs() < 1e30).all()
