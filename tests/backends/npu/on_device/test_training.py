import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import apex_adapt
from apex_adapt import amp
from apex_adapt.optimizers import FusedAdam
from tests import training
from tests.backends.npu.on_device.twins import (
    FIRST_GENERATION,
    SATURATES,
    Twins,
    first_generation_only,
    later_generations_only,
    on_host,
)
from tests.training import assert_identical, backward, initialize, snapshot

each_level = pytest.mark.parametrize("opt_level", ["O1", "O2"])
each_optimizer = pytest.mark.parametrize("name", training.OPTIMIZERS)


def mlp_loss(model, step):
    x, y = (tensor.to(next(model.parameters()).device) for tensor in training.batch(step))
    return F.mse_loss(model(x), y)


@each_level
@each_optimizer
@pytest.mark.parametrize("combine_grad", [None, False])
def test_training_matches_torch_with_idle_parameters(opt_level, name, combine_grad):
    twins = Twins(name, opt_level=opt_level, combine_grad=combine_grad)
    for step, idle in enumerate([[1], [], [], [0, 2], [], [4]]):
        twins.zero_grad()
        twins.backward(step, idle)
        twins.clip(2.0, [2, math.inf, 2.5][step % 3])
        twins.step()
        twins.check()


@each_level
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("defer_unscale", [True, False])
def test_micro_batches_accumulate(opt_level, set_to_none, defer_unscale):
    twins = Twins(opt_level=opt_level, defer_unscale=defer_unscale)
    for step in range(3):
        twins.zero_grad(set_to_none)
        twins.backward(step, delay_unscale=True)
        twins.backward(step + 10)
        twins.backward(step + 20, idle=[1])
        twins.clip(2.0)
        twins.step()
    twins.check()


@later_generations_only
@each_level
@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
def test_a_network_trains_as_on_the_cpu(opt_level, half_dtype):
    losses = {}
    for device in ("npu", "cpu"):
        model = training.mlp().to(device)
        optimizer = training.build("FusedAdam", model.parameters())
        initialize(model, optimizer, opt_level=opt_level, half_dtype=half_dtype)
        losses[device] = training.train(model, optimizer, [0, 1] * 8, mlp_loss, max_norm=1.0)
        amp.reset()
    assert losses["npu"] == pytest.approx(losses["cpu"], rel=4 * torch.finfo(half_dtype).eps)
    assert losses["npu"][-2] < 0.7 * losses["npu"][0]


@each_level
@each_optimizer
@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_overflowed_step_changes_nothing(opt_level, name, set_to_none):
    twins = Twins(name, opt_level=opt_level)
    twins.iterate(0, 1)
    before = on_host(snapshot(twins.model, twins.optimizer))

    twins.zero_grad(set_to_none)
    too_large = (twins.model.weights[1].half() * 1e3).float().sum()
    backward(twins.model(2) + too_large, twins.optimizer)
    grad = twins.model.weights[1].grad.cpu()
    assert grad.isfinite().all() == SATURATES
    twins.optimizer.clip_optimizer_grad_norm_fused(1.0)
    twins.optimizer.step()
    assert amp.last_step_skipped(twins.optimizer)
    assert amp.get_loss_scale() == 64
    assert_identical(on_host(snapshot(twins.model, twins.optimizer)), before)

    for step in (3, 4):
        twins.zero_grad(set_to_none)
        twins.backward(step)
        twins.step()
    assert amp.get_loss_scale() == 64
    twins.check()


@pytest.mark.skipif(SATURATES, reason="a chip that saturates has no NaN")
def test_clipping_by_a_nan_norm_leaves_no_nan_between_the_gradients():
    twins = Twins("AdamW", opt_level="O1")
    twins.iterate(0)
    backward(twins.model(1) + math.nan * twins.model.weights[0].sum(), twins.optimizer)
    assert twins.optimizer.clip_optimizer_grad_norm_fused(1.0).cpu().isnan()
    twins.optimizer.step()
    for param in twins.model.parameters():
        param.grad.zero_()
    twins.oracle.zero_grad()
    twins.backward(2)
    twins.step()
    twins.check()


@pytest.mark.skipif(not SATURATES, reason="needs the status register")
def test_the_register_counts_the_forward_pass_but_nothing_before_initialize():
    def overflow():
        return torch.full((1,), 6e4, dtype=torch.float16, device="npu") * 2

    overflow()
    twins = Twins(opt_level="O2")
    twins.iterate(0)
    assert not amp.last_step_skipped(twins.optimizer)
    overflow()
    twins.iterate(1)
    assert amp.last_step_skipped(twins.optimizer)


def test_the_wrong_kind_of_overflow_check_is_refused(use_profile):
    if SATURATES:
        with pytest.raises(apex_adapt.dispatch.ProfileError, match="no overflow would show"):
            use_profile("overflow_check: values")
    else:
        use_profile("overflow_check: status_register")
        with pytest.raises(RuntimeError, match="Set `overflow_check: auto`"):
            Twins()


def test_extreme_options_cause_no_overflow_of_their_own():
    """Both would set the status register: 0 / 0 in the padding, and inf / norm."""
    model = nn.Linear(3, 2).to("npu")
    optimizer = FusedAdam(model.parameters(), eps=0)
    initialize(model, optimizer, opt_level="O1")
    for _ in range(3):
        optimizer.zero_grad()
        backward(model(torch.ones(3).to("npu").view(1, 3)).sum(), optimizer)
        optimizer.clip_optimizer_grad_norm_fused(math.inf)
        optimizer.step()
        assert not amp.last_step_skipped(optimizer)
    assert optimizer.get_optimizer_combined_params()[0].cpu().isfinite().all()


@first_generation_only
def test_bfloat16_is_refused_where_the_chip_lacks_it():
    with pytest.raises(RuntimeError, match=r"has no bfloat16\. Use half_dtype=torch\.float16"):
        Twins(half_dtype=torch.bfloat16)


def test_o1_casts_the_ops_that_it_casts_on_other_devices():
    initialize(nn.Linear(2, 2).to("npu"), opt_level="O1")
    x = torch.ones(4, 4).to("npu").requires_grad_()
    half = x.half()
    assert {(x @ x).dtype, torch.linalg.vecdot(x, x).dtype, half.relu().dtype} == {torch.float16}
    assert {half.softmax(0).dtype, half.sum().dtype, F.rms_norm(half, [4]).dtype} == {torch.float32}
    assert F.gelu(half).dtype is (torch.float32 if FIRST_GENERATION else torch.float16)


def test_a_users_cast_beats_the_built_in_lists():
    amp.register_half_function(torch, "softmax")
    amp.register_float_function(torch, "mm")
    initialize(nn.Linear(2, 2).to("npu"), opt_level="O1", user_cast_preferred=True)
    x = torch.full((2, 2), 1 + 2**-20).to("npu")
    assert torch.softmax(x, 0).dtype is torch.float16
    assert torch.mm(x, x).cpu()[0, 0] > 2  # no detour through fp16


def test_a_card_other_than_the_first_trains():
    if torch.npu.device_count() < 2:
        pytest.skip("needs two cards")
    with torch.npu.device(1):
        assert apex_adapt.device() == torch.device("npu", 1)
        twins = Twins(opt_level="O2")
        twins.iterate(0, 1)
        twins.check()
