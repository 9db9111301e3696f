"""What the conformance suite leaves out for the transducer loss, focal loss and group norm."""

import copy
import math

import pytest
import torch
from torch import nn

from apex_adapt import layers
from apex_adapt.layers import _transducer_loss
from tests.layers.oracle import assert_matches, assert_near, each_dtype, randn
from tests.training import backward, initialize

LABEL = torch.tensor([[3, 1, 2], [2, -1, 9]], dtype=torch.int32)
F_LEN, Y_LEN = torch.tensor([[4, 2], [3, 1]], dtype=torch.int32)
OFFSETS = torch.tensor([16, 20])


def recursion(x, label):
    """The textbook's alpha and beta of one sequence, whose blank is 0."""
    log_p, (frames, states, _) = x.log_softmax(2), x.shape
    never, alpha, beta = x.new_tensor(-1e30), {}, {}
    cells = [(t, u) for t in range(frames) for u in range(states)]
    for t, u in cells:
        by_blank = alpha[t - 1, u] + log_p[t - 1, u, 0] if t else never if u else never * 0
        by_label = alpha[t, u - 1] + log_p[t, u - 1, label[u - 1]] if u else never
        alpha[t, u] = by_blank.logaddexp(by_label)
    for t, u in cells[::-1]:
        by_label = beta[t, u + 1] + log_p[t, u, label[u]] if u < states - 1 else never
        after = beta.get((t + 1, u), 0 if u == states - 1 else never)
        beta[t, u] = (after + log_p[t, u, 0]).logaddexp(by_label)
    return [torch.stack([x[cell] for cell in cells]).view(frames, states) for x in (alpha, beta)]


@pytest.mark.usefixtures("each_backend")
@each_dtype
@pytest.mark.parametrize("packed", [False, True])
def test_the_module_answers_in_the_logits_dtype_and_shows_its_lattices(packed, dtype):
    x, lattices = torch.randn(2, 4, 4, 5).to(dtype), []
    given = torch.cat([x[0].flatten(0, 1), x[1, :2, :2].flatten(0, 1)]) if packed else x
    module = layers.TransducerLoss(packed_input=packed)
    loss = module(given, LABEL, F_LEN, Y_LEN, 0, OFFSETS, F_LEN.max(), lattices)
    first, second = recursion(x[0].double(), LABEL[0]), recursion(x[1, :2, :2].double(), LABEL[1])
    assert_near([x[0] for x in lattices] + [x[1, :2, :2] for x in lattices], first + second)
    assert loss.dtype is dtype
    assert_near([loss], [-torch.stack([first[1][0, 0], second[1][0, 0]])], dtype)


def test_a_long_sequence_keeps_its_precision():
    x, label = randn(1, 60, 21, 50), torch.randint(1, 50, (1, 20))
    loss = layers.transducer_loss(x, label, torch.tensor([60]), torch.tensor([20]), 0)
    wide = x.detach().double().requires_grad_()
    expected = -recursion(wide[0], label[0])[1][0, :1]
    assert_near([loss], [expected])
    gradients = torch.autograd.grad(loss, x)[0].double(), torch.autograd.grad(expected, wide)[0]
    torch.testing.assert_close(*gradients, rtol=0, atol=3e-4)


def test_the_transducer_keeps_only_its_logits_and_two_lattices():
    x, kept = randn(2, 4, 4, 5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layers.transducer_loss(x, LABEL, F_LEN, Y_LEN, 0)
    floats = [t for t in kept if t.is_floating_point() and t.data_ptr() != x.data_ptr()]
    assert [t.shape for t in floats] == [(2, 4, 4)] * 2


def test_one_compiled_transducer_takes_any_number_of_frames():
    def loss(x):
        return layers.transducer_loss(x, LABEL, F_LEN, Y_LEN, 0)

    graphs = []
    run = torch.compile(
        loss, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for frames in (6, 7, 8):
        assert_matches(run, loss, randn(2, frames, 4, 5))
    assert len(graphs) == 2  # for the first size, and then for all


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"f_len": F_LEN + 1}, r"f_len\[0\] is 5"),
        ({"f_len": F_LEN - 2}, r"f_len\[1\] is 0"),
        ({"y_len": Y_LEN + 1}, r"y_len\[0\] is 4"),
        ({"y_len": torch.tensor([3, 2])}, r"label\[1, 1\] is -1"),
        ({"label": LABEL + 2}, r"label\[0, 0\] is 5"),
        ({"label": LABEL[:, 1:]}, r"label must have shape \(2, 3\)"),
        ({"label": LABEL.float()}, "label must be an int32 or int64"),
        ({"blank_idx": 5}, "blank_idx is 5"),
        ({"x": torch.zeros(20, 5)}, r"x must be \[batch"),
        ({"x": torch.zeros(20, 5), "batch_offset": OFFSETS}, "need max_f_len"),
        ({"x": torch.zeros(19, 5), "batch_offset": OFFSETS, "max_f_len": 4}, "packed cells"),
        ({"x": torch.zeros(20, 5), "batch_offset": OFFSETS - 1, "max_f_len": 4}, "batch_offset"),
        ({"x": torch.zeros(20, 5), "batch_offset": OFFSETS, "max_f_len": 3}, r"f_len\[0\] is 4"),
    ],
)
def test_the_transducer_names_what_is_wrong(change, message):
    arguments = dict(x=torch.zeros(2, 4, 4, 5), label=LABEL, f_len=F_LEN, y_len=Y_LEN, blank_idx=0)
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        layers.transducer_loss(**{**arguments, **change})


@pytest.mark.parametrize("wrong", [-(2**31), -1, 99, 2**31 - 1])
@pytest.mark.parametrize("which", [0, 1, 2, 3], ids=["labels", "f_len", "y_len", "offsets"])
def test_the_kernel_reads_through_no_wrong_value_that_an_assertion_has_yet_to_stop(which, wrong):
    integers = [x.clone() for x in (LABEL, F_LEN, Y_LEN, OFFSETS)]
    integers[which][0] = wrong
    x = randn(20, 5)
    loss, _, _ = _transducer_loss.lattices(x, *integers, 4, 0)
    loss.sum().backward()
    assert (loss.isnan().tolist(), bool(x.grad[16:].isfinite().all())) == ([True, False], True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cls_targets_at_level": torch.tensor([0, 3])}, r"cls_targets_at_level\[1\] is 3"),
        ({"cls_targets_at_level": torch.tensor([-3, 0])}, r"cls_targets_at_level\[0\] is -3"),
        ({"cls_targets_at_level": torch.tensor([0])}, r"must have shape \(2,\)"),
        ({"num_real_classes": 5}, "num_real_classes is 5"),
        ({"num_positive_sum": torch.ones(2)}, "must be one number"),
        ({"alpha": -1}, "alpha must be from 0 to 1"),
        ({"gamma": math.nan}, "gamma must not be negative"),
    ],
)
def test_the_focal_loss_names_what_is_wrong(change, message):
    arguments = dict(cls_output=torch.zeros(2, 4), cls_targets_at_level=torch.tensor([0, 2]))
    arguments.update(num_positive_sum=1, num_real_classes=3, alpha=0.25, gamma=2)
    with pytest.raises((IndexError, ValueError), match=message):
        layers.focal_loss(**{**arguments, **change})


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_group_norm_loads_torchs_state_and_keeps_the_layout(layout, affine):
    plain, ours = nn.GroupNorm(2, 6, 0.1, affine), layers.GroupNorm(2, 6, 0.1, affine, act="SiLU")
    for param in plain.parameters():
        nn.init.normal_(param)
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(3, 6, 5, 7).contiguous(memory_format=layout).requires_grad_()
    assert_matches(ours, nn.Sequential(plain, nn.SiLU()).double(), x)
    assert ours(x).stride() == x.stride()
    empty = ours(x[:0])
    assert empty.shape == (0, 6, 5, 7)
    assert not any(x.any() for x in torch.autograd.grad(empty.sum(), [x, *ours.parameters()]))


def test_the_group_norm_names_what_is_wrong():
    for call, message in (
        (lambda: layers.GroupNorm(4, 6), "num_groups=4 must divide the 6 channels"),
        (lambda: layers.GroupNorm(2, 6, act="relu"), "act is 'relu'"),
        (lambda: layers.GroupNorm(2, 6)(torch.zeros(1, 4, 3)), r"weight has shape \(6,\)"),
        (lambda: layers.GroupNorm(2, 6)(torch.zeros(6)), r"must be \[batch, channels"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_no_result_depends_on_the_number_of_threads():
    x, weight = randn(3, 20, 700, 2), randn(20)
    label, lengths = torch.ones(3, 699, dtype=torch.int32), torch.tensor([[20, 9, 1], [699, 0, 5]])

    def results(threads):
        torch.set_num_threads(threads)
        layouts = x, x.contiguous(memory_format=torch.channels_last)
        ys = [layers.fused_group_norm(each, 4, weight, weight, act="silu") for each in layouts]
        ys.append(layers.transducer_loss(x, label, *lengths, 0))
        return [*ys, *torch.autograd.grad(ys, [x, weight], [y.detach() for y in ys])]

    before = torch.get_num_threads()
    try:
        torch.testing.assert_close(results(1), results(3), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_kernels_and_the_joint_train_under_amp(level):
    def loss(model, x):
        h = model(x)
        joined = layers.TransducerJoint(relu=True)(h, h, F_LEN, Y_LEN + 1)
        focal = layers.focal_loss(h, torch.tensor([[0, -1, 4, -2]] * 2), 4.0, 5, 0.25, 2.0)
        return focal + layers.transducer_loss(joined, LABEL, F_LEN, Y_LEN, 0).mean()

    model = nn.Sequential(nn.Conv1d(3, 4, 1), layers.GroupNorm(2, 4, act="silu"))
    twin, x = copy.deepcopy(model).double(), torch.randn(2, 3, 5)
    loss(twin, x.double()).backward()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    initialize(model, optimizer, opt_level=level, loss_scale=128, cast_model_outputs=torch.half)
    backward(loss(model, x), optimizer)
    optimizer.step()
    assert_near(list(model.parameters()), [p - p.grad for p in twin.parameters()], torch.float16)
