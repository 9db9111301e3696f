"""amp's handle, its lists, and the private names that training code uses."""

import pytest
import torch
import torch.nn.functional as F

from apex_adapt import amp
from tests.training import Dot, Twins, assert_identical, backward, build, initialize, mlp, snapshot

pytestmark = pytest.mark.usefixtures("apex_amp")


@pytest.fixture
def apex_amp(apex):
    return apex.amp


def matmul_dtype():
    return (torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)).dtype


def test_a_handle_casts_until_it_is_deactivated(apex_amp):
    handle = apex_amp.init()
    assert (handle.is_active(), matmul_dtype()) == (True, torch.float16)
    with handle._disable_casts():
        assert (handle.is_active(), matmul_dtype()) == (False, torch.float32)
    apex_amp._amp_state.handle._deactivate()
    assert (handle.is_active(), matmul_dtype()) == (False, torch.float32)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("wrapped", [True, False])
def test_training_through_a_handle_matches_fp32(wrapped, enabled, apex_amp):
    handle = apex_amp.init(enabled, loss_scale=32)
    model, plain = Dot(), Dot()
    optimizer, oracle = build("AdamW", model.parameters()), build("AdamW", plain.parameters())
    optimizer = handle.wrap_optimizer(optimizer, num_loss=2) if wrapped else optimizer
    for step in range(2):
        optimizer.zero_grad()
        oracle.zero_grad()
        for seed in (step, step + 5):
            loss = model(seed)
            block = optimizer.scale_loss(loss) if wrapped else handle.scale_loss(loss, optimizer)
            with block as scaled:
                assert scaled == loss * (32 if enabled else 1)
                scaled.backward()
            plain(seed).backward()
        optimizer.step()
        oracle.step()
    torch.testing.assert_close(snapshot(model), snapshot(plain))


def test_a_wrapped_optimizer_has_a_scale_per_loss(apex_amp):
    model = Dot()
    optimizer = apex_amp.init().wrap_optimizer(build("FusedSGD", model.parameters()), 2)
    for factor in (1, torch.inf):
        with optimizer.scale_loss(model(0) * factor) as scaled:
            scaled.backward()
    optimizer.step()
    assert [amp.get_loss_scale(loss_id=i) for i in (0, 1)] == [2**16, 2**15]
    assert_identical(snapshot(model), snapshot(Dot()))


def test_edits_of_the_lists_apply_from_initialize_to_reset(apex_amp):
    lists, x = apex_amp.lists.functional_overrides, torch.ones(2, 2)
    lists.FP32_FUNCS = [name for name in lists.FP32_FUNCS if name not in ("softmax", "softplus")]
    lists.FP16_FUNCS = [*lists.FP16_FUNCS, "softmax"]
    softmax = F.softmax
    initialize(mlp(), opt_level="O1")
    results = [F.softmax(x, 0), F.softplus(x.half()), F.softplus(x), F.log_softmax(x.half(), 0)]
    assert [result.element_size() for result in results] == [2, 2, 4, 4]
    amp.reset()
    assert F.softmax is softmax


def test_the_options_are_readable_as_apexs(apex_amp):
    assert not hasattr(apex_amp._amp_state, "opt_properties")
    initialize(mlp(), opt_level="O2", min_loss_scale=2, max_loss_scale=512)
    state = apex_amp._amp_state
    assert state.opt_properties.options["cast_model_type"] is torch.float16
    assert state.opt_properties.options.get("cast_model_outputs") is None
    assert (state.opt_properties.enabled, state.min_loss_scale, state.max_loss_scale) == (1, 2, 512)
    assert not hasattr(state, "handle")


def test_the_stash_lists_pair_weights_with_masters():
    model = mlp()
    groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters()}]
    optimizer = build("FusedAdam", groups)
    initialize(model, optimizer, opt_level="O2")
    stash, names = optimizer._amp_stash, {p: name for name, p in model.named_parameters()}
    names.update(
        {
            m: "of " + names[w]
            for w, m in zip(stash.all_fp16_params, stash.all_fp32_from_fp16_params)
        }
    )

    def named(groups):
        return [[names[x] for x in group] for group in groups]

    assert named(stash.fp16_groups) == [["0.weight", "0.bias"], ["3.weight", "3.bias"]]
    assert named(stash.fp32_from_fp32_groups) == [["1.weight", "1.bias"], []]
    assert named(stash.fp32_from_fp16_groups)[1] == ["of 3.weight", "of 3.bias"]
    assert (
        named(group["params"] for group in optimizer.param_groups)[0][:2]
        == named(stash.fp32_from_fp16_groups)[0]
    )


def test_the_flags_follow_an_overflow(apex_amp):
    twins = Twins(opt_level="O2")
    stash, (scaler,) = twins.optimizer._amp_stash, apex_amp._amp_state.loss_scalers
    flags = []
    for factor, options in [(1, {"delay_unscale": True}), (torch.inf, {}), (None, {}), (1, {})]:
        if factor is None:
            twins.optimizer.step()
            twins.optimizer.zero_grad()
        else:
            backward(twins.model(0) * factor, twins.optimizer, **options)
        flags.append(
            (stash.params_have_scaled_gradients, stash.already_patched, scaler._has_overflow)
        )
    assert flags == [(0, 0, 0), (0, 1, 1), (0, 0, 1), (0, 0, 0)]


def test_the_scalers_limits_and_mode_can_be_assigned(apex_amp):
    twins = Twins(opt_level="O2", loss_scale=64)
    (scaler,) = apex_amp._amp_state.loss_scalers

    def scales(*factors):
        for factor in factors:
            twins.optimizer.zero_grad()
            backward(twins.model(0) * factor, twins.optimizer)
            yield scaler.loss_scale()

    scaler.dynamic = True
    scaler._scale_seq_len, scaler._min_loss_scale, scaler._max_loss_scale = 1, 32, 128
    assert list(scales(1, 1, 1e9, 1e9, 1e9)) == [128, 128, 64, 32, 32]
    scaler.dynamic = False
    assert list(scales(1, 1e9)) == [32, 32]


def test_a_scaler_of_ones_own_unscales_and_backs_off(apex_amp):
    scaler = apex_amp.scaler.LossScaler("dynamic", 64, scale_factor=4, min_loss_scale=8)
    master, outcomes = torch.zeros(2), []
    for value in (32, torch.inf, torch.nan):
        scaler.clear_overflow_state()
        scaler.unscale([torch.tensor([16, value]).half()], [master], None)
        outcomes.append((master[0].item(), scaler.update_scale(), scaler.loss_scale()))
    assert outcomes == [(0.25, False, 64), (0.25, True, 16), (1, True, 8)]


def test_a_scaler_of_ones_own_can_take_the_place_of_amps(apex_amp):
    twins = Twins(opt_level="O2", loss_scale=64)
    apex_amp._amp_state.loss_scalers[0] = apex_amp.scaler.LossScaler(8)
    with amp.scale_loss(torch.ones((), requires_grad=True), twins.optimizer) as scaled:
        assert scaled.item() == 8


def test_apexs_names_leave_amps_own_scaler_as_it_is(apex_amp):
    Twins(opt_level="O2")
    (theirs,), (ours,) = apex_amp._amp_state.loss_scalers, amp._amp_state.loss_scalers
    theirs._overflow_buf.fill_(1)
    assert not hasattr(ours, "_overflow_buf")
    assert not ours.update_scale()
    assert apex_amp._amp_state.loss_scalers[0].update_scale()


def test_amp_state_is_both_an_object_and_a_module(apex, capsys):
    from apex.amp import _amp_state as attribute
    from apex.amp._amp_state import _amp_state, maybe_print, warn_or_err

    assert attribute is _amp_state is apex.amp._amp_state
    for _amp_state.verbosity in (0, 1):
        maybe_print(_amp_state.verbosity, rank0=True)
    assert capsys.readouterr().out == "1\n"
    with pytest.raises(RuntimeError, match="soft"):
        warn_or_err("soft")
    _amp_state.hard_override = True
    with pytest.warns(UserWarning, match="soft"):
        warn_or_err("soft")


def test_a_handle_scales_for_an_optimizer_that_it_has_wrapped(apex_amp):
    handle, weight = apex_amp.init(loss_scale=8), torch.ones(1, requires_grad=True)
    wrapped = handle.wrap_optimizer(torch.optim.SGD([weight], 1))
    with handle.scale_loss(3 * weight.sum(), wrapped) as scaled:
        scaled.backward()
    assert (scaled.item(), weight.grad.item()) == (24, 3)
