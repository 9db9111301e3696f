"""An NPU has no assertion, so a wrong index makes NaN, and reads nothing outside a tensor."""

import pytest
import torch

from apex_adapt import layers
from tests.backends.npu.on_device.twins import SATURATES

pytestmark = [
    pytest.mark.skipif(SATURATES, reason="a NaN sets the status register instead"),
    pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format"),
]


def ints(*values):
    return torch.tensor(values).to("npu")


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("label", [-100, -1, 200])
def test_a_label_out_of_range_makes_its_row_nan(label, smoothing):
    x, weight = torch.randn(2, 200).to("npu").requires_grad_(), torch.eye(200).to("npu")
    options = dict(reduction="none", ignore_index=0, label_smoothing=smoothing)
    for loss in (
        layers.softmax_cross_entropy(x, ints(1, label), smoothing, padding_idx=0),
        layers.linear_cross_entropy(x, weight, ints(1, label), **options),
    ):
        (gradient,) = torch.autograd.grad(loss.sum(), x)
        assert loss.cpu().isnan().tolist() == [False, True]
        assert gradient.cpu().isnan().any(1).tolist() == [False, True]
