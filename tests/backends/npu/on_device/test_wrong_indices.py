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


def plain_cross_entropy(x, label):
    return layers.softmax_cross_entropy(x[:1], label)


def rotary(x, offsets):
    return layers.fused_apply_rotary_pos_emb_thd(x[:, None], offsets, x.detach()[:, None, None])


def focal_loss(x, label):
    return layers.focal_loss(x[:1], label, 1.0, 100, 0.25, 2.0)


def index_mul(x, index):
    return layers.index_mul_2d(x, x[:1], index)


def packed_attention(x, offsets):
    return layers.packed_attention(x[:, :96].reshape(6, 3, 1, 32), offsets, 4)


def joint(x, numbers):
    f_len, g_len, offsets = numbers.split(1)
    return layers.TransducerJoint(pack_output=True)(x[None], x[None, :3], f_len, g_len, offsets, 6)


def transducer_loss(x, numbers):
    label, f_len, y_len, offsets = numbers.split(1)
    return layers.transducer_loss(x, label[None], f_len, y_len, 0, offsets, 3)


@pytest.mark.parametrize(
    ("layer", "right", "wrong"),
    [
        (plain_cross_entropy, [127], [[128], [-1]]),
        (rotary, [0, 4, 6], [[2, 4], [0, 4], [0, 4, 2, 6]]),
        (focal_loss, [99], [[100], [-3]]),
        (index_mul, [5], [[6], [-1]]),
        (packed_attention, [0, 2, 6], [[0, 1, 6], [0, 4, 8], [-2, 2, 6], [0, 4, 3]]),
        (joint, [2, 3, 6], [[7, 3, 21], [2, 4, 8], [2, 3, 2], [6, 3, 6], [2, 0, 6]]),
        (transducer_loss, [5, 3, 1, 6], [[128, 3, 1, 6], [5, 4, 1, 8], [5, 3, 2, 9], [5, 3, 1, 1]]),
    ],
)
def test_a_wrong_index_makes_the_result_and_the_gradient_nan(layer, right, wrong, use_profile):
    use_profile("strict: false\nops: {cross_entropy: reference}")
    x = torch.randn(6, 128).to("npu").requires_grad_()
    for values in (right, *wrong):
        y = layer(x, ints(*values))
        (gradient,) = torch.autograd.grad(y.sum(), x)
        assert y.cpu().isnan().any() == gradient.cpu().isnan().any() == (values is not right)


def test_the_checks_take_no_sync(simulated, use_profile):
    use_profile("strict: false")
    x, label = torch.randn(6, 128).to("npu"), ints(500)
    with simulated.recording() as log:
        for layer in (plain_cross_entropy, focal_loss, index_mul):
            layer(x, label)
    assert not log.syncs
