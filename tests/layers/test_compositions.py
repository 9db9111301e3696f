"""The transducer's joint, `index_mul_2d` and the bottleneck, against loops and torch's modules."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from apex_adapt import layers
from tests.layers.oracle import assert_matches, assert_near, compiled, each_dtype, randn
from tests.training import backward, initialize

F_LEN, G_LEN = torch.tensor([[5, 0, 2], [1, 3, 2]], dtype=torch.int32)
PACKING = (F_LEN * G_LEN).cumsum(0), 9


def joint_by_cell(f, g, packed, relu):
    cells = []
    for b, t, u in torch.ones(len(f), f.shape[1], g.shape[1]).nonzero().tolist():
        if t < F_LEN[b] and u < G_LEN[b]:
            cells.append((f[b, t] + g[b, u]).relu() if relu else f[b, t] + g[b, u])
        elif not packed:
            cells.append(-torch.ones_like(f[b, t]))
    return torch.stack(cells).view(*([-1] if packed else [len(f), f.shape[1], -1]), f.shape[2])


@each_dtype
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_the_joint_adds_every_pair_within_the_lengths(packed, relu, dtype):
    joint = layers.TransducerJoint(packed, relu, dropout=True, dropout_prob=0.5).eval()
    run = compiled(joint) if relu and dtype is torch.float32 else joint
    f, g = randn(3, 5, 7, dtype=dtype), randn(3, 3, 7, dtype=dtype)
    assert_matches(
        lambda f, g: run(f, g, F_LEN, G_LEN, *PACKING),
        lambda f, g: joint_by_cell(f, g, packed, relu),
        *(f, g),
    )
    assert joint(f[:0], g[:0], F_LEN[:0], G_LEN[:0], PACKING[0][:0], 0).numel() == 0


@pytest.mark.parametrize("relu", [False, True])
def test_the_joints_dropout_is_what_its_probe_says(relu):
    joint = layers.TransducerJoint(True, relu, True, dropout_prob=0.25, probe_mask=True)
    f, g = randn(3, 5, 200), randn(3, 3, 200)
    h = joint(f, g, F_LEN, G_LEN, *PACKING)
    kept = joint.mask_probe[-1]
    assert_near([h], [joint_by_cell(f, g, True, False) * kept / 0.75])
    assert kept.float().mean().item() == pytest.approx(0.375 if relu else 0.75, abs=0.05)


def test_the_joint_names_a_wrong_length_or_offset():
    joint, f, g = layers.TransducerJoint(pack_output=True), randn(3, 5, 7), randn(3, 3, 7)
    for arguments, message in (
        ((F_LEN + 1, G_LEN, *PACKING), r"f_len\[0\] is 6"),
        ((F_LEN, G_LEN[:2], *PACKING), "g_len must have shape"),
        ((F_LEN, G_LEN), "needs batch_offset"),
        ((F_LEN, G_LEN, PACKING[0] + 1, 10), r"batch_offset\[0\] is 6"),
        ((F_LEN, G_LEN, PACKING[0], 8), "is 9, but must be the number of packed cells"),
    ):
        with pytest.raises((IndexError, ValueError), match=message):
            joint(f, g, *arguments)


INDICES = torch.tensor([2, 0, 2, 2, 3])


@each_dtype
def test_index_mul_adds_up_repeated_rows(dtype):
    run = compiled(layers.index_mul_2d) if dtype is torch.float32 else layers.index_mul_2d
    table, rows = randn(4, 3, dtype=dtype), randn(5, 3, dtype=dtype)
    one_hot = F.one_hot(INDICES).double()
    assert_matches(lambda a, b: run(a, b, INDICES), lambda a, b: one_hot @ a * b, table, rows)
    assert layers.index_mul_2d(table, rows[:0], INDICES[:0]).shape == (0, 3)


def test_index_mul_has_a_double_backward_and_names_a_wrong_index():
    table, rows = randn(4, 3, dtype=torch.float64), randn(5, 3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda a, b: layers.index_mul_2d(a, b, INDICES), (table, rows)
    )
    with pytest.raises(IndexError, match=r"idx1\[4\] is 4"):
        layers.index_mul_2d(table, rows, INDICES + 1)
    with pytest.raises(ValueError, match=r"idx1 must have shape \(4,\)"):
        layers.index_mul_2d(table, rows[1:], INDICES)


def trained(block):
    for buffer in block.buffers():
        nn.init.uniform_(buffer, 0.5, 1.5)
    return block


def plain_bottleneck(block, x, *weights):
    """From `F.conv2d` and `F.batch_norm`, with the weights in the order of `w_conv`."""
    state = {name: x.double() for name, x in block.state_dict().items()}
    if block.explicit_nhwc:
        x, *weights = (tensor.permute(0, 3, 1, 2) for tensor in (x, *weights))

    def stage(x, index, norm, stride=1):
        tensors = (
            state[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        )
        y = F.conv2d(x, weights[index], None, stride, weights[index].shape[-1] // 2)
        return F.batch_norm(y, *tensors, eps=1e-30)

    y = stage(stage(stage(x, 0, "bn1", block.stride).relu(), 1, "bn2").relu(), 2, "bn3")
    y = (y + (stage(x, 3, "downsample.1", block.stride) if len(weights) == 4 else x)).relu()
    return y.permute(0, 2, 3, 1) if block.explicit_nhwc else y


@pytest.mark.parametrize("nhwc", [False, True])
@pytest.mark.parametrize(("outputs", "stride"), [(5, 1), (6, 2)])
def test_the_bottleneck_matches_convolutions_and_batch_norms(outputs, stride, nhwc):
    block = trained(layers.Bottleneck(5, 3, outputs, stride, use_cudnn=nhwc, explicit_nhwc=nhwc))
    run, x = compiled(block) if nhwc and stride == 2 else block, randn(2, 5, 7, 5)
    assert_matches(lambda x, *_: run(x), lambda *x: plain_bottleneck(block, *x), x, *block.w_conv)
    assert block(x[:0]).shape == (0, *block(x).shape[1:])
    assert block.state_dict()["conv1.weight"].shape == ((3, 1, 1, 5) if nhwc else (3, 5, 1, 1))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_bottleneck_trains_under_amp(level, half):
    block, x = trained(layers.Bottleneck(5, 3, 6)), torch.randn(2, 5, 7, 5)
    weights = [weight.detach().double().requires_grad_() for weight in block.w_conv]
    plain_bottleneck(block, x.double(), *weights).square().mean().backward()
    optimizer = torch.optim.SGD(block.parameters(), 0.1)
    initialize(block, optimizer, opt_level=level, half_dtype=half, loss_scale=128)
    backward(block(x).float().square().mean(), optimizer)
    optimizer.step()
    assert_near(block.w_conv, [weight - 0.1 * weight.grad for weight in weights], half)


def test_the_cached_scales_hold_until_they_are_refreshed():
    block, x = trained(layers.Bottleneck(5, 3, 6, use_cudnn=True)), torch.randn(2, 5, 7, 5)
    before, refresh = block(x), block.get_scale_bias_callable()
    assert trained(block)(x).equal(before)
    refresh()
    assert_near(
        [block(x)], [plain_bottleneck(block, x.double(), *(w.double() for w in block.w_conv))]
    )


def test_a_frozen_norm_is_a_batch_norm_in_evaluation():
    norm, x = trained(layers.FrozenBatchNorm2d(5)), torch.randn(2, 5, 3, 3)
    tensors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    assert_near([norm(x)], [F.batch_norm(x, *tensors, eps=1e-30)])


def test_the_bottleneck_refuses_what_it_cannot_do():
    with pytest.raises(RuntimeError, match="groups=2"):
        layers.Bottleneck(4, 4, 4, groups=2)
    with pytest.raises(ValueError, match=r"x must be \[N, H, W, 4\]"):
        layers.Bottleneck(4, 4, 4, explicit_nhwc=True)(torch.zeros(1, 4, 3, 3))
    with pytest.raises(ValueError, match="needs a halo exchanger"):
        layers.SpatialBottleneck(4, 4, 4, spatial_parallel_args=(2, 0, None, None, 1, False))
